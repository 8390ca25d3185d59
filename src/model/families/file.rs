//! A model's file as its family reads it.

use super::keys::Keys;
use super::overrides::RopeOverrides;
use crate::gguf::{Gguf, name_in_layer};
use crate::model::spec::{NormKind, NormSpec, NormTensors};

/// What the user has chosen about a model.
#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    /// No sequence has more tokens than this.
    pub context: usize,
    pub rope: RopeOverrides,
    /// The output matrix gets an entry if its tensor has this name.
    pub recorded_output: Option<String>,
    /// Whether the layers for next-token prediction are run too.
    pub runs_prediction_layers: bool,
}

pub struct ModelFile<'a> {
    pub gguf: &'a Gguf,
    pub keys: Keys<'a>,
    pub options: &'a ModelOptions,
    /// This is the width of the residual stream.
    pub width: usize,
    /// This many layers run.
    pub layers: usize,
    /// This also counts the prediction layers.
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
