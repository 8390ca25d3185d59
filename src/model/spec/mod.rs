//! Plain descriptions of a model's parts. Families write them, and operators are bound from them.
//!
//! A description holds numbers, choices and the names of tensors. It never says which model it is of.

mod attention;
mod embedding;
mod ffn;
mod recurrent;
mod rope;

pub use attention::*;
pub use embedding::*;
pub use ffn::*;
pub use recurrent::*;
pub use rope::*;

/// What comes before the first layer and after the last.
#[derive(Clone, Debug)]
pub struct EndsSpec {
    pub embedding_scale: f32,
    /// Whether a row of `position_embd` is added to each token's embedding.
    pub has_learned_positions: bool,
    /// This norms the embeddings, after their positions have been added.
    pub embedding_norm: Option<NormSpec>,
    /// Without this, the residual is one stream.
    pub streams: Option<StreamsSpec>,
    pub output_norm: NormSpec,
    pub logit_scale: f32,
    /// Logits become cap · tanh(logit / cap).
    pub logit_cap: Option<f32>,
}

/// The residual is several streams side by side, each of which starts as the embedding.
#[derive(Clone, Copy, Debug)]
pub struct StreamsSpec {
    pub count: usize,
    pub end: StreamsEnd,
}

/// How the head makes one vector of the streams, before its norm.
#[derive(Clone, Copy, Debug)]
pub enum StreamsEnd {
    Mean,
    Hyper(HyperSpec),
    LowRank(LowRankSpec),
}

#[derive(Clone, Debug)]
pub struct LayerSpec {
    pub sublayers: Vec<SublayerSpec>,
    /// This tensor holds one factor on the stream that leaves the layer.
    pub output_scale: Option<&'static str>,
    /// The layer hands on this blend, and not its last state. The vector of scores belongs to no layer.
    pub output_attn_res: Option<AttnResSpec>,
    /// These matrices must have a bias. Any other's bias is applied if it is there.
    pub required_biases: &'static [&'static str],
}

/// One step of the residual stream: x ← join(x, operator(norm(x))).
#[derive(Clone, Debug)]
pub struct SublayerSpec {
    pub reads: Reads,
    pub norm: Option<NormSpec>,
    pub operator: OperatorSpec,
    pub post_norm: Option<NormSpec>,
    pub residual_scale: f32,
}

/// What a sublayer's operator reads of the residual.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reads {
    /// It reads what the sublayer before it left.
    Latest,
    /// It reads what entered the layer, and so runs beside the sublayers before it.
    LayerStart,
    /// It reads a blend of several streams, and its result joins each of them as they are mixed anew.
    Hyper(HyperSpec),
    /// It reads a blend of several normed streams, and its result is added to each with a factor.
    LowRank(LowRankSpec),
    /// It reads a blend of the latest state and of some that were saved.
    AttnRes(AttnResSpec),
}

/// A manifold-constrained hyper-connection (mHC).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HyperSpec {
    /// The tensors' names are this with `_fn`, `_scale` and `_base`.
    pub prefix: &'static str,
    /// All streams together get an RMSNorm without weights, with this epsilon.
    pub norm_epsilon: f32,
    /// This keeps the factors above zero.
    pub epsilon: f32,
    pub sinkhorn_iterations: usize,
}

/// A gate on each channel of each stream, which is made from a short vector.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LowRankSpec {
    /// The tensors' names are this with `_norm`, `_down`, `_up` and `_inject`.
    pub prefix: &'static str,
    pub rank: usize,
    /// Each stream gets an RMSNorm with this epsilon.
    pub epsilon: f32,
}

/// A softmax over saved states of the residual and the latest one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttnResSpec {
    /// A state's score is its product with this vector, after an RMSNorm without weights.
    pub scores: &'static str,
    pub epsilon: f32,
    /// This many states have been saved. They are the first matrices of `Stream::shared`.
    pub saved: usize,
    /// Whether the latest state is then saved too, so that the residual starts again from zero.
    pub saves: bool,
}

#[derive(Clone, Debug)]
pub enum OperatorSpec {
    Mixer(MixerSpec),
    FeedForward(FeedForwardSpec),
    PerLayerInput(PerLayerInputSpec),
    /// This one reads all streams, and has a result for each.
    Ngram(NgramSpec),
}

/// An operator that lets the tokens of a sequence see each other.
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

#[derive(Clone, Copy, Debug)]
pub struct NormSpec {
    /// The name lacks the layer in front and `.weight` at the end.
    pub tensor: &'static str,
    pub kind: NormKind,
    pub tensors: NormTensors,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// LayerNorm also takes the mean away.
    Layer,
    /// The values stay as they are, because what came before has normed them.
    Identity,
}

/// What a norm has learned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormTensors {
    None,
    Weight,
    /// The weight's name does not end in `.weight`.
    WeightWithoutSuffix,
    WeightAndBias,
    WeightAndBiasIfPresent,
}
