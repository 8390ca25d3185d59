//! A file's keys, with lookups that name the key when its value is unusable.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::value::{Array, Value};

/// Lookups give `Ok(None)` for an absent key and an error for a value of the wrong kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    /// Sets a key and returns the value it had.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key)
    }

    /// Copies all keys but those that start with one of `prefixes`.
    pub fn without(&self, prefixes: &[&str]) -> Self {
        let mut keys = self.0.clone();
        keys.retain(|key, _| !prefixes.iter().any(|prefix| key.starts_with(prefix)));
        Self(keys)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Yields the keys and values, sorted by key.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn usize(&self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "a whole number of at least 0", Value::as_usize)
    }

    pub fn f32(&self, key: &str) -> Result<Option<f32>> {
        self.typed(key, "a finite number", |value| {
            value.as_f32().filter(|number| number.is_finite())
        })
    }

    pub fn bool(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn str(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a UTF-8 string", Value::as_str)
    }

    pub fn array(&self, key: &str) -> Result<Option<&Array>> {
        self.typed(key, "an array", Value::as_array)
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        convert: fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let convert = |value| convert(value).with_context(|| format!("key {key} is not {kind}"));
        self.get(key).map(convert).transpose()
    }
}
