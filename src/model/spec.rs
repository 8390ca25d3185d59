//! Plain descriptions of a model's parts. Families write them, and operators are bound from them.
//!
//! A description holds numbers, choices and the names of tensors. It never says which model it is of.

use crate::kernels::math::Activation;

/// What comes before the first layer and after the last.
#[derive(Clone, Debug)]
pub struct EndsSpec {
    pub embedding_scale: f32,
    /// Whether a row of `position_embd` is added to each token's embedding.
    pub has_learned_positions: bool,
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

/// An operator that lets the tokens of a sequence see each other.
#[derive(Clone, Debug)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    Latent(LatentSpec),
    DeltaNet(DeltaNetSpec),
}

#[derive(Clone, Copy, Debug)]
pub struct NormSpec {
    /// The name lacks the layer in front and `.weight` at the end.
    pub tensor: &'static str,
    pub kind: NormKind,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// LayerNorm also takes the mean away, and has a bias.
    Layer,
}

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_len: usize,
    pub projections: Projections,
    /// Whether each head's query is followed by a gate on that head's result.
    pub is_gated: bool,
    pub qk_norm: Option<QkNormSpec>,
    /// Each value head gets an RMSNorm without weights, with this epsilon.
    pub value_norm_epsilon: Option<f32>,
    pub rope: Option<RopeSpec>,
    pub temperature: Option<Temperature>,
    pub score_scale: f32,
    /// Scores become cap · tanh(score / cap).
    pub score_cap: Option<f32>,
    pub is_causal: bool,
    /// A query sees this many keys, its own included.
    pub window: Option<usize>,
    /// Whether each head has one more learned logit, with no value.
    pub has_sinks: bool,
    pub kv_sharing: KvSharing,
}

/// The tensors that give queries, keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projections {
    /// There are `attn_q`, `attn_k` and `attn_v`.
    Separate,
    /// `attn_qkv` gives all three.
    Fused,
    /// There is no `attn_v`, and the keys serve as values before they are normed and rotated.
    KeysAsValues,
}

#[derive(Clone, Copy, Debug)]
pub struct QkNormSpec {
    pub query: NormSpec,
    pub key: NormSpec,
    /// Whether one norm spans all heads, and not each head alone.
    pub spans_heads: bool,
}

/// Whether keys and values pass between layers. The number is an index into `Stream::shared`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvSharing {
    None,
    /// Layers must keep theirs in the order of the indices.
    Keeps(usize),
    Reuses(usize),
}

/// Queries are multiplied by 1 + scale · ln(1 + ⌊position / period⌋).
#[derive(Clone, Copy, Debug)]
pub struct Temperature {
    pub scale: f32,
    pub period: usize,
}

#[derive(Clone, Debug)]
pub struct RopeSpec {
    /// This many channels at the start of a head turn.
    pub rotated_len: usize,
    pub pairing: Pairing,
    pub base: f64,
    pub factors: RopeFactors,
    /// The context is this many times as long as in training.
    pub stretch: f64,
    pub yarn: Yarn,
    /// The rotated channels are multiplied by this.
    pub magnitude: f64,
    pub sections: Option<Sections>,
}

/// Which two channels turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    Adjacent,
    /// They lie half of the rotated length apart, as in GPT-NeoX.
    Halves,
}

/// The tensor by which each pair's frequency is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeFactors {
    None,
    /// The file must have `rope_freqs`.
    Required,
    /// It is `rope_freqs` if the file has that, or else its long or its short factors, if it has those.
    IfPresent {
        is_long: bool,
    },
}

/// YaRN leaves pairs that turn more than `beta_fast` times in the original context as they are, stretches
/// those that turn less than `beta_slow` times, and blends the ones between.
#[derive(Clone, Copy, Debug)]
pub struct Yarn {
    /// This is 1 for YaRN, and 0 for stretching all pairs alike.
    pub extrapolation: f64,
    pub original_context: usize,
    pub beta_fast: f64,
    pub beta_slow: f64,
}

/// Models for images divide the pairs among four axes: time, height, width and a spare one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sections {
    pub pairs: [usize; 4],
    /// Whether the first three axes take pairs in turn, and not in runs.
    pub is_interleaved: bool,
}

#[derive(Clone, Debug)]
pub struct LatentSpec {
    pub heads: usize,
    pub latent_len: usize,
    /// This many channels of a key do not turn. The rest is `rope.rotated_len`.
    pub nope_len: usize,
    pub value_len: usize,
    /// Whether `attn_k_b` and `attn_v_b` are required, with one matrix per head.
    pub has_stacked_heads: bool,
    pub query_norm: NormSpec,
    pub latent_norm: NormSpec,
    pub rope: RopeSpec,
    pub temperature: Option<Temperature>,
    pub score_scale: f32,
    pub is_causal: bool,
}

#[derive(Clone, Debug)]
pub struct DeltaNetSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_len: usize,
    /// The convolution reaches over this many tokens.
    pub conv_len: usize,
    pub head_order: HeadOrder,
    pub norm: NormSpec,
}

/// How the value heads of a delta net share the key heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Neighbours share one: 0, 0, 1, 1. Beta and dt come from one tensor, `ssm_ba`.
    InRuns,
    /// They take them in turn: 0, 1, 0, 1. Beta and dt come from `ssm_beta` and `ssm_alpha`.
    InTurn,
}

/// The result is the sum of the two branches, of which at least one is there.
#[derive(Clone, Debug)]
pub struct FeedForwardSpec {
    pub dense: Option<DenseSpec>,
    pub experts: Option<ExpertsSpec>,
}

/// A dense FFN or a shared expert.
#[derive(Clone, Debug)]
pub struct DenseSpec {
    pub mlp: MlpSpec,
    /// The result is multiplied by the sigmoid of this one-row matrix times the input.
    pub output_gate: Option<&'static str>,
    pub post_norm: Option<NormSpec>,
}

#[derive(Clone, Debug)]
pub struct ExpertsSpec {
    pub mlp: MlpSpec,
    pub router: RouterSpec,
    /// This replaces the sublayer's norm for the experts.
    pub norm: Option<NormSpec>,
    /// The router then reads the stream through an RMSNorm of its own with this epsilon, whose weights are
    /// `ffn_gate_inp.scale` over the root of the width.
    pub router_norm_epsilon: Option<f32>,
    pub post_norm: Option<NormSpec>,
}

#[derive(Clone, Copy, Debug)]
pub struct MlpSpec {
    /// The tensors' names end in this, such as `_exps` or `_shexp`.
    pub suffix: &'static str,
    pub gate: Gate,
    pub activation: Activation,
}

/// Where an MLP's gate is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// There are `ffn_gate` and `ffn_up`.
    Separate,
    /// The tensor of this name has the gate's rows and then those of `up`.
    Fused(&'static str),
    /// There is only `ffn_up`, whose result is activated.
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct RouterSpec {
    pub experts: usize,
    /// Each token goes to this many experts.
    pub used: usize,
    pub gating: Gating,
    /// This tensor is added to the scores for the choice, but not for the weights.
    pub bias: Option<&'static str>,
    pub groups: Option<ExpertGroups>,
    /// Whether a token's weights are divided by their sum.
    pub is_normalised: bool,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
    /// The softmax is over the chosen experts alone.
    SoftmaxOfChosen,
}

/// The experts form `count` groups, and a token chooses within the best `used` of them.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

/// A second, short embedding of each token, which every layer has its own part of.
#[derive(Clone, Copy, Debug)]
pub struct LayerInputSpec {
    pub len: usize,
    pub norm: NormSpec,
}
