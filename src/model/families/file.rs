//! A GGUF file as a family reads it: its common hyperparameters, and checked access to its other keys.

use anyhow::{Context, Result, ensure};

use super::RopeOverrides;
use crate::gguf::{Gguf, Metadata, Value, name_in_layer};
use crate::model::spec::{NormKind, NormSpec, NormTensors};

/// The user's settings that change how a model is bound.
#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    /// Tokens in the longest sequence.
    pub context: usize,
    pub rope: RopeOverrides,
    /// Whether the output matrix gets an imatrix entry. That of tied embeddings is named after them.
    pub records_output: bool,
    /// Whether the multi-token prediction (MTP) layers are run too.
    pub runs_prediction_layers: bool,
}

pub struct ModelFile<'a> {
    pub gguf: &'a Gguf,
    pub keys: Keys<'a>,
    pub options: &'a ModelOptions,
    /// Channels of the residual stream.
    pub width: usize,
    /// Number of layers, without the prediction layers.
    pub layers: usize,
    /// Number of layers, with the prediction layers.
    pub stored_layers: usize,
    pub norm_kind: NormKind,
    pub norm_tensors: NormTensors,
    pub epsilon: f32,
    pub is_causal: bool,
}

impl ModelFile<'_> {
    /// Whether a layer has the tensor `name`, such as `attn_v.weight`.
    pub fn has(&self, layer: usize, name: &str) -> bool {
        self.gguf.index_of(&name_in_layer(layer, name)).is_some()
    }

    pub fn has_global(&self, name: &str) -> bool {
        self.gguf.index_of(name).is_some()
    }

    /// Whether a hybrid model has a recurrent mixer in this layer, which it marks by 0 KV heads.
    pub fn is_recurrent(&self, layer: usize) -> Result<bool> {
        self.keys.is_zero_in_layer("attention.head_count_kv", layer)
    }

    /// Describes a norm of the model's usual kind.
    pub fn norm(&self, tensor: &'static str) -> NormSpec {
        NormSpec {
            tensor,
            kind: self.norm_kind,
            tensors: self.norm_tensors,
            epsilon: self.epsilon,
        }
    }
}

/// The largest size that a key may give, so that products of sizes cannot overflow.
pub const MAX_SIZE: usize = 1 << 20;

/// The keys under an architecture's prefix.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub prefix: &'a str,
}

impl<'a> Keys<'a> {
    pub fn full(self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    pub fn missing(self, key: &str) -> String {
        format!("key {} is missing", self.full(key))
    }

    /// Reads a number of tokens, which is not bounded by [`MAX_SIZE`].
    pub fn tokens(self, key: &str) -> Result<Option<usize>> {
        self.metadata.usize(&self.full(key))
    }

    /// Reads a count from 0 to [`MAX_SIZE`].
    pub fn count(self, key: &str) -> Result<Option<usize>> {
        let count = self.tokens(key)?;
        count.map(|count| self.bounded(key, count, 0)).transpose()
    }

    /// Whether a count is present and above 0.
    pub fn is_positive(self, key: &str) -> Result<bool> {
        Ok(self.count(key)?.is_some_and(|count| count > 0))
    }

    /// Reads a required size from 1 to [`MAX_SIZE`].
    pub fn size(self, key: &str) -> Result<usize> {
        let size = self.tokens(key)?.with_context(|| self.missing(key))?;
        self.bounded(key, size, 1)
    }

    pub fn size_or(self, key: &str, default: usize) -> Result<usize> {
        self.bounded(key, self.tokens(key)?.unwrap_or(default), 1)
    }

    /// Reads a positive size from a key that holds one number, or one for each layer.
    pub fn size_in_layer(self, key: &str, layer: usize, default: Option<usize>) -> Result<usize> {
        match (self.element(key, layer, Value::as_usize)?, default) {
            (Some(size), _) => self.bounded(key, size, 1),
            (None, Some(default)) => self.size_or(key, default),
            (None, None) => self.size(key),
        }
    }

    /// Whether a key that holds one number, or one for each layer, has 0 for this layer.
    pub fn is_zero_in_layer(self, key: &str, layer: usize) -> Result<bool> {
        match self.element(key, layer, Value::as_usize)? {
            Some(count) => Ok(count == 0),
            None => Ok(self.count(key)? == Some(0)),
        }
    }

    /// Reads a layer's flag, if the key holds an array of flags or of numbers.
    pub fn flag_in_layer(self, key: &str, layer: usize) -> Result<Option<bool>> {
        self.element(key, layer, |value| {
            value
                .as_bool()
                .or(value.as_usize().map(|number| number != 0))
        })
    }

    /// The same, but the key may also hold one number for all layers.
    pub fn flag_or_flags(self, key: &str, layer: usize) -> Result<Option<bool>> {
        match self.flag_in_layer(key, layer)? {
            Some(flag) => Ok(Some(flag)),
            None => Ok(self.count(key)?.map(|for_all| for_all != 0)),
        }
    }

    /// Reads one element, if the key holds an array.
    pub fn element<T>(
        self,
        key: &str,
        index: usize,
        read: fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let name = self.full(key);
        let Some(array) = self.metadata.get(&name).and_then(Value::as_array) else {
            return Ok(None);
        };
        let element = array.values().nth(index).as_ref().and_then(read);
        let unusable = || format!("key {name} has no usable value for layer {index}");
        element.with_context(unusable).map(Some)
    }

    /// Reads an array of numbers of any size, none of them negative.
    pub fn integers(self, key: &str) -> Result<Option<Vec<u64>>> {
        let name = self.full(key);
        let Some(array) = self.metadata.array(&name)? else {
            return Ok(None);
        };
        let read = |value: Value| u64::try_from(value.as_integer()?).ok();
        let integers: Option<Vec<_>> = array.values().map(read).collect();
        ensure!(
            integers.is_some(),
            "key {name} holds something other than whole numbers from 0 up"
        );
        Ok(integers)
    }

    pub fn number(self, key: &str) -> Result<Option<f32>> {
        self.metadata.f32(&self.full(key))
    }

    pub fn required_number(self, key: &str) -> Result<f32> {
        self.number(key)?.with_context(|| self.missing(key))
    }

    /// Reads a number for which 0 means the same as no key.
    pub fn nonzero(self, key: &str) -> Result<Option<f32>> {
        Ok(self.number(key)?.filter(|&number| number != 0.0))
    }

    /// Reads a number for which 0 or less means the same as no key.
    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        Ok(self.number(key)?.filter(|&number| number > 0.0))
    }

    /// Reads from a key that holds one number, or one for each layer.
    pub fn number_in_layer(self, key: &str, layer: usize) -> Result<Option<f32>> {
        match self.element(key, layer, Value::as_f32)? {
            Some(number) => Ok(Some(number)),
            None => self.number(key),
        }
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.metadata.bool(&self.full(key))
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.metadata.str(&self.full(key))
    }

    /// Fails with "key {key} {problem}" unless `is_valid`.
    pub fn check(self, key: &str, is_valid: bool, problem: &str) -> Result<()> {
        ensure!(is_valid, "key {} {problem}", self.full(key));
        Ok(())
    }

    /// Fails if the key is present with another value than `used`, since it would be ignored.
    pub fn check_agrees(self, key: &str, used: usize) -> Result<()> {
        let stored = self.count(key)?.unwrap_or(used);
        let name = self.full(key);
        ensure!(
            stored == used,
            "key {name} is {stored}, but this architecture can only be run with {used}"
        );
        Ok(())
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
