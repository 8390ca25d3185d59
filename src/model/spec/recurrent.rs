//! Descriptions of mixers that carry a state from token to token.

use super::NormSpec;

/// Gated DeltaNet.
#[derive(Clone, Debug)]
pub struct DeltaNetSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
    /// Taps of the causal convolution.
    pub conv_kernel: usize,
    pub head_order: HeadOrder,
    /// The ε in x / √(‖x‖² + ε), which normalizes queries and keys.
    pub l2_epsilon: f32,
    /// Whether the output gate is a sigmoid instead of SiLU.
    pub has_sigmoid_gate: bool,
    pub norm: NormSpec,
}

/// The epsilon of the L2 normalization in the kernels of flash-linear-attention, whatever the model's own.
pub const FLA_EPSILON: f32 = 1e-6;

/// The key head of each value head in Gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// 0, 0, 1, 1. Beta and dt come from one tensor, `ssm_ba`.
    Grouped,
    /// 0, 1, 0, 1. Beta and dt come from `ssm_beta` and `ssm_alpha`.
    Tiled,
}

/// Kimi delta attention: Gated DeltaNet with a decay for each channel of the key.
#[derive(Clone, Debug)]
pub struct KdaSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// Taps of the causal convolutions.
    pub conv_kernel: usize,
    /// The ε in x / √(‖x‖² + ε), which normalizes queries and keys.
    pub l2_epsilon: f32,
    /// The projection to f, from which the decays are computed.
    pub decay: ProjectionSpec,
    /// The bound in the log decay bound · sigmoid(a · f). Without one, the log decay is −a · softplus(f).
    pub log_decay_bound: Option<f32>,
    /// Whether `ssm_a` holds −a, and not a.
    pub stores_negated_a: bool,
    /// The projection to the output gate.
    pub gate: ProjectionSpec,
    pub norm: NormSpec,
}

/// The names of one matrix, or of a low-rank pair.
#[derive(Clone, Copy, Debug)]
pub struct ProjectionSpec {
    pub first: &'static str,
    pub second: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Mamba2Spec {
    pub heads: usize,
    /// Channels of all heads together.
    pub inner_size: usize,
    /// State values per channel.
    pub state_size: usize,
    /// Number of groups of consecutive heads. A group shares B and C, and is normalized as one.
    pub groups: usize,
    /// Taps of the causal convolution.
    pub conv_kernel: usize,
    pub norm: Option<NormSpec>,
    /// Whether the layer has attention too, whose inputs are then recorded apart from this mixer's.
    pub is_beside_attention: bool,
}

#[derive(Clone, Debug)]
pub struct MambaSpec {
    /// Channels of the scan.
    pub inner_size: usize,
    /// State values per channel.
    pub state_size: usize,
    /// Rank of the projection to dt.
    pub dt_rank: usize,
    /// Taps of the causal convolution.
    pub conv_kernel: usize,
    pub dt_b_c_norms: Option<DtBcNormsSpec>,
}

/// RMSNorms on the low-rank dt, on B and on C.
#[derive(Clone, Copy, Debug)]
pub struct DtBcNormsSpec {
    pub epsilon: f32,
    /// Whether they have the weights `ssm_dt_norm`, `ssm_b_norm` and `ssm_c_norm`.
    pub has_weights: bool,
}

#[derive(Clone, Debug)]
pub struct ShortConvSpec {
    /// Taps of the causal convolution.
    pub conv_kernel: usize,
}
