//! Plain descriptions of a model's parts. Families write them, and operators are bound from them.
//!
//! A description holds numbers, choices and the names of tensors. It never says which model it is of.

mod attention;
mod embedding;
mod ffn;
mod indexer;
mod recurrent;
mod rope;

pub use attention::*;
pub use embedding::*;
pub use ffn::*;
pub use indexer::*;
pub use recurrent::*;
pub use rope::*;

/// The two ends of a model: the embedding before the first layer, and the head after the last.
#[derive(Clone, Debug)]
pub struct EndsSpec {
    pub embedding_scale: f32,
    /// Whether a row of `position_embd` is added to each token's embedding.
    pub has_learned_positions: bool,
    /// The norm on the embeddings, after their positions have been added.
    pub embedding_norm: Option<NormSpec>,
    /// The residual streams, if there are several.
    pub streams: Option<StreamsSpec>,
    pub output_norm: NormSpec,
    pub logit_scale: f32,
    /// The soft cap in cap · tanh(logit / cap).
    pub logit_cap: Option<f32>,
}

/// Several residual streams side by side, each of which starts as the embedding, or with AltUp as a projection of it.
#[derive(Clone, Copy, Debug)]
pub struct StreamsSpec {
    pub count: usize,
    pub end: StreamsEnd,
}

/// How the head merges the streams, before its norm.
#[derive(Clone, Copy, Debug)]
pub enum StreamsEnd {
    Mean,
    Hyper(HyperSpec),
    LowRank(LowRankSpec),
    /// With the weights that the last sublayer has left; see [`HyperSpec::lags`].
    Lagged,
    /// The mean, after `altup_unembd_proj`.
    AltUp,
}

#[derive(Clone, Debug)]
pub struct LayerSpec {
    pub sublayers: Vec<SublayerSpec>,
    /// The tensor with a scalar factor on the layer's output.
    pub output_scale: Option<&'static str>,
    /// The attention residual that gives the last layer's output. Its `scores` is a global tensor.
    pub output_attn_res: Option<AttnResSpec>,
    /// The matrices that must have a bias. Any other's bias is applied if it is there.
    pub required_biases: &'static [&'static str],
}

/// One step of the residual stream: x ← x + residual_scale · post_norm(operator(norm(x))).
#[derive(Clone, Debug)]
pub struct SublayerSpec {
    pub reads: Reads,
    pub norm: Option<NormSpec>,
    pub operator: OperatorSpec,
    pub post_norm: Option<NormSpec>,
    pub residual_scale: f32,
}

/// The input of a sublayer, which also decides how its output is added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reads {
    /// The residual after the previous sublayer.
    Latest,
    /// The layer's input, for a parallel residual.
    LayerStart,
    /// A mix of several streams. The output is added to each as they are mixed again.
    Hyper(HyperSpec),
    /// A gated mean of several normed streams. The output is added to each with its own factor.
    LowRank(LowRankSpec),
    /// A softmax-weighted sum of the current residual and those of earlier blocks.
    AttnRes(AttnResSpec),
    /// The first of four streams, by which the others are corrected.
    AltUp(AltUpSpec),
}

/// One of the three sublayers' parts in alternating updates (AltUp).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AltUpSpec {
    pub step: AltUpStep,
    /// The epsilon of all its RMSNorms.
    pub epsilon: f32,
}

impl AltUpSpec {
    pub const STREAMS: usize = 4;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AltUpStep {
    /// Around attention.
    Predict,
    /// Around the FFN.
    Correct,
    /// Around the per-layer input.
    Inject,
}

/// A hyper-connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HyperSpec {
    /// The start of the tensors' names, before `_fn`, `_scale` and `_base`.
    pub prefix: &'static str,
    /// The epsilon of an RMSNorm without weights over all streams.
    pub norm_epsilon: f32,
    /// The epsilon that keeps the mixing weights above zero.
    pub epsilon: f32,
    pub mixing: HyperMixing,
    /// Whether a sublayer reads with the weights that the one before it computed. Those follow the streams in each row.
    pub lags: bool,
}

/// How the streams mix with each other, when an output is added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HyperMixing {
    /// By a doubly stochastic matrix, as in manifold-constrained hyper-connections (mHC).
    Sinkhorn { iterations: usize },
    /// Not at all, as in independent ones (iHC). `magnitude` is the largest factor on the output.
    None { magnitude: f32 },
}

/// A hyper-connection with a low-rank gate on each channel of each stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LowRankSpec {
    /// The start of the tensors' names, before `_norm`, `_down`, `_up` and `_inject`.
    pub prefix: &'static str,
    pub rank: usize,
    /// The epsilon of each stream's RMSNorm.
    pub epsilon: f32,
}

/// Attention residuals: a softmax over the saved residuals of earlier blocks and the current one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttnResSpec {
    /// The tensor whose dot product with a residual, after an RMSNorm without weights, is its score.
    pub scores: &'static str,
    pub epsilon: f32,
    /// Number of blocks in the model, whose residuals are the first matrices of `Stream::shared`.
    pub blocks: usize,
    /// Number of those that are saved by now.
    pub saved: usize,
    /// Whether a block starts here, so that the current residual is saved and starts again from zero.
    pub saves: bool,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a layer has only a few")]
pub enum OperatorSpec {
    Mixer(MixerSpec),
    FeedForward(FeedForwardSpec),
    PerLayerInput(PerLayerInputSpec),
    /// N-gram embeddings, which read all streams and have an output for each.
    Ngram(NgramSpec),
}

/// A token mixer: attention, or an operator that takes its place.
#[derive(Clone, Debug)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    Latent(MlaSpec),
    Compressed(CompressedSpec),
    DeltaNet(DeltaNetSpec),
    Kda(KdaSpec),
    Mamba(MambaSpec),
    Mamba2(Mamba2Spec),
    ShortConv(ShortConvSpec),
}

/// A layer for multi-token prediction (MTP, NextN).
#[derive(Clone, Debug)]
pub struct PredictionSpec {
    pub embedding_norm: NormSpec,
    pub hidden_norm: NormSpec,
    /// Whether the hidden state is taken after the previous stage's final norm.
    pub reads_normed: bool,
    pub layer: LayerSpec,
    /// The layer's own final norm, or `None` for the model's.
    pub output_norm: Option<NormSpec>,
}

#[derive(Clone, Copy, Debug)]
pub struct NormSpec {
    /// The tensor's name, without `blk.N.` and `.weight`.
    pub tensor: &'static str,
    pub kind: NormKind,
    pub tensors: NormTensors,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    Layer,
    /// No norm, where the preceding operator has normalized already.
    Identity,
}

/// The learned parameters of a norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormTensors {
    None,
    Weight,
    /// A weight whose name lacks `.weight`.
    WeightWithoutSuffix,
    WeightAndBias,
    WeightAndBiasIfPresent,
}
