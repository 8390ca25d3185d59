//! The usual prediction layer. A family starts from this, and changes what differs in its models.

use super::file::ModelFile;
use crate::model::spec::{LayerSpec, PredictionSpec};

/// Puts the norms around a `spec` that describes the layer itself.
pub fn usual(file: &ModelFile, layer: usize, spec: LayerSpec) -> PredictionSpec {
    let has_output_norm = file.has(layer, "nextn.shared_head_norm.weight");
    PredictionSpec {
        embedding_norm: file.norm("nextn.enorm"),
        hidden_norm: file.norm("nextn.hnorm"),
        reads_normed: true,
        layer: spec,
        output_norm: has_output_norm.then(|| file.norm("nextn.shared_head_norm")),
    }
}
