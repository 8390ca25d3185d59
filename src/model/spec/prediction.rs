//! Descriptions of layers that predict a further token (MTP, NextN).

use super::layer::LayerSpec;
use super::norm::NormSpec;

#[derive(Clone, Debug)]
pub struct PredictionSpec {
    pub embedding_norm: NormSpec,
    pub hidden_norm: NormSpec,
    /// Whether it reads the stream after the last norm of the stage before it, and not before that norm.
    pub reads_normed: bool,
    pub layer: LayerSpec,
    /// Without this, the layer ends in the model's last norm.
    pub output_norm: Option<NormSpec>,
}
