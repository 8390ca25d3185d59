//! The keys under an architecture's prefix, checked so that sizes made from them cannot overflow.

use anyhow::{Context, Result, ensure};

use crate::gguf::{Metadata, Value};

const MAX_SIZE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub prefix: &'a str,
}

impl<'a> Keys<'a> {
    pub fn full(self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.metadata.get(&self.full(key))
    }

    /// A count of tokens, which may be any size.
    pub fn tokens(self, key: &str) -> Result<Option<usize>> {
        self.metadata.usize(&self.full(key))
    }

    pub fn count(self, key: &str) -> Result<Option<usize>> {
        self.tokens(key)?
            .map(|count| self.bounded(key, count, 0))
            .transpose()
    }

    /// A positive size that must be there, unless it has a default.
    pub fn size(self, key: &str, default: Option<usize>) -> Result<usize> {
        let size = self
            .tokens(key)?
            .or(default)
            .with_context(|| self.missing(key))?;
        self.bounded(key, size, 1)
    }

    /// The same, from one number or from one per layer.
    pub fn size_in_layer(self, key: &str, layer: usize, default: Option<usize>) -> Result<usize> {
        match self.in_layer(key, layer, Value::as_usize)? {
            Some(size) => self.bounded(key, size, 1),
            None => self.size(key, default),
        }
    }

    /// A layer's element, if the key holds an array.
    pub fn in_layer<T>(
        self,
        key: &str,
        layer: usize,
        read: fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(array) = self.get(key).and_then(Value::as_array) else {
            return Ok(None);
        };
        let element = array.values().nth(layer).as_ref().and_then(read);
        element.map(Some).with_context(|| {
            format!(
                "key {} has no usable value for layer {layer}",
                self.full(key)
            )
        })
    }

    pub fn flag_in_layer(self, key: &str, layer: usize) -> Result<Option<bool>> {
        self.in_layer(key, layer, |value| {
            value
                .as_bool()
                .or(value.as_usize().map(|number| number != 0))
        })
    }

    pub fn number(self, key: &str) -> Result<Option<f32>> {
        self.metadata.f32(&self.full(key))
    }

    /// A number for which 0 means the same as no key.
    pub fn nonzero(self, key: &str) -> Result<Option<f32>> {
        Ok(self.number(key)?.filter(|&number| number != 0.0))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.metadata.bool(&self.full(key))
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.metadata.str(&self.full(key))
    }

    /// Refuses a key that we do not follow, unless it has the value that is `used` anyway.
    pub fn check_agrees(self, key: &str, used: usize) -> Result<()> {
        let stored = self.count(key)?.unwrap_or(used);
        let name = self.full(key);
        ensure!(
            stored == used,
            "key {name} is {stored}, but this architecture can only be run with {used}"
        );
        Ok(())
    }

    pub fn missing(self, key: &str) -> String {
        format!("key {} is missing", self.full(key))
    }

    fn bounded(self, key: &str, size: usize, least: usize) -> Result<usize> {
        let name = self.full(key);
        ensure!(
            (least..=MAX_SIZE).contains(&size),
            "key {name} is {size}, not between {least} and {MAX_SIZE}"
        );
        Ok(size)
    }
}
