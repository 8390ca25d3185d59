//! The usual prediction layers. Each function puts the norms around a `spec` that describes the layer itself.

use super::file::ModelFile;
use crate::model::spec::{LayerSpec, PredictionSpec};

/// It reads the stream after the last norm of the stage before it.
pub fn after_norm(file: &ModelFile, layer: usize, spec: LayerSpec) -> PredictionSpec {
    let output_norm = ["nextn.shared_head_norm", "layer_output_norm"]
        .into_iter()
        .find(|norm| file.has(layer, &format!("{norm}.weight")));
    PredictionSpec {
        embedding_norm: file.norm("nextn.enorm"),
        hidden_norm: file.norm("nextn.hnorm"),
        reads_normed: true,
        layer: spec,
        output_norm: output_norm.map(|norm| file.norm(norm)),
    }
}

/// It reads the stream as the layer before it has left it.
pub fn before_norm(file: &ModelFile, layer: usize, spec: LayerSpec) -> PredictionSpec {
    PredictionSpec {
        reads_normed: false,
        ..after_norm(file, layer, spec)
    }
}
