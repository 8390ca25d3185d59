//! Descriptions of layers, and of what comes before and after them.

use super::ffn::FeedForwardSpec;
use super::mixer::MixerSpec;
use super::norm::NormSpec;

/// What comes before the first layer and after the last.
#[derive(Clone, Debug)]
pub struct EndsSpec {
    pub embedding_scale: f32,
    /// Whether a row of `position_embd` is added to each token's embedding.
    pub has_learned_positions: bool,
    /// This norms the embeddings, after their positions have been added.
    pub embedding_norm: Option<NormSpec>,
    pub output_norm: NormSpec,
    pub logit_scale: f32,
    /// Logits become cap · tanh(logit / cap).
    pub logit_cap: Option<f32>,
}

#[derive(Clone, Debug)]
pub struct LayerSpec {
    pub sublayers: Vec<SublayerSpec>,
    /// This tensor holds one factor on the stream that leaves the layer.
    pub output_scale: Option<&'static str>,
    /// These matrices must have a bias. Any other's bias is applied if it is there.
    pub required_biases: &'static [&'static str],
}

/// One step of the residual stream: x ← join(x, operator(norm(x))).
#[derive(Clone, Debug)]
pub struct SublayerSpec {
    pub reads: Reads,
    pub norm: Option<NormSpec>,
    pub operator: OperatorSpec,
    pub join: JoinSpec,
}

/// Which state of the residual stream a sublayer's operator reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    /// It reads what the sublayer before it left.
    Latest,
    /// It reads what entered the layer, and so runs beside the sublayers before it.
    LayerStart,
}

/// An operator's result y joins the stream as x + scale · post_norm(y).
#[derive(Clone, Copy, Debug)]
pub struct JoinSpec {
    pub post_norm: Option<NormSpec>,
    pub scale: f32,
}

#[derive(Clone, Debug)]
pub enum OperatorSpec {
    Mixer(MixerSpec),
    FeedForward(FeedForwardSpec),
    LayerInput(LayerInputSpec),
}

/// A second, short embedding of each token, which every layer has its own part of.
#[derive(Clone, Copy, Debug)]
pub struct LayerInputSpec {
    pub len: usize,
    pub norm: NormSpec,
}
