//! Descriptions of mixers that carry a state from token to token.

use super::NormSpec;

#[derive(Clone, Debug)]
pub struct DeltaNetSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
    /// The convolution reaches over this many tokens.
    pub conv_kernel: usize,
    pub head_order: HeadOrder,
    pub l2_norm: L2Norm,
    /// Whether the gate on the heads' results is a sigmoid, and not silu.
    pub has_sigmoid_gate: bool,
    pub norm: NormSpec,
}

/// What keeps a query or key from being divided by a length of 0.
#[derive(Clone, Copy, Debug)]
pub enum L2Norm {
    /// A shorter one is scaled as if it were this long.
    MaxEpsilon(f32),
    /// This is added to the square of the length.
    AddEpsilon(f32),
}

impl L2Norm {
    /// The kernels of flash-linear-attention have this one, whatever a model's epsilon is.
    pub const FLA: Self = Self::AddEpsilon(1e-6);
}

/// How the value heads of a delta net share the key heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadOrder {
    /// Neighbours share one: 0, 0, 1, 1. Beta and dt come from one tensor, `ssm_ba`.
    Grouped,
    /// They take them in turn: 0, 1, 0, 1. Beta and dt come from `ssm_beta` and `ssm_alpha`.
    Tiled,
}

/// Kimi delta attention: a delta net with a decay for each channel of the key.
#[derive(Clone, Debug)]
pub struct KdaSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// The convolutions reach over this many tokens.
    pub conv_kernel: usize,
    pub l2_norm: L2Norm,
    /// These give f, from which the decays are made.
    pub decay: ProjectionSpec,
    /// With a bound, a decay's logarithm is bound · sigmoid(a · f). Without, it is −a · softplus(f).
    pub log_decay_bound: Option<f32>,
    /// Whether `ssm_a` holds −a, and not a.
    pub stores_negated_a: bool,
    /// These give the gate on the heads' results.
    pub gate: ProjectionSpec,
    pub norm: NormSpec,
}

/// One matrix, or two with a short vector between them.
#[derive(Clone, Copy, Debug)]
pub struct ProjectionSpec {
    pub first: &'static str,
    pub second: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Mamba2Spec {
    pub heads: usize,
    /// The heads have this many channels together.
    pub inner_size: usize,
    /// Each channel keeps this many values from token to token.
    pub state_size: usize,
    /// The heads form this many runs. Each run shares B and C, and is normed as one.
    pub groups: usize,
    /// The convolution reaches over this many tokens.
    pub conv_kernel: usize,
    pub norm: Option<NormSpec>,
    /// Whether the layer has attention too, whose inputs are then recorded apart from this mixer's.
    pub is_beside_attention: bool,
}

#[derive(Clone, Debug)]
pub struct MambaSpec {
    /// The scan has this many channels.
    pub inner_size: usize,
    /// Each channel keeps this many values from token to token.
    pub state_size: usize,
    /// The steps of all channels are made from this many values.
    pub dt_rank: usize,
    /// The convolution reaches over this many tokens.
    pub conv_kernel: usize,
    pub dt_b_c_norms: Option<DtBcNormsSpec>,
}

/// RMSNorms on the three vectors by which a token steers a scan: that for its steps, B and C.
#[derive(Clone, Copy, Debug)]
pub struct DtBcNormsSpec {
    pub epsilon: f32,
    /// Whether they have the weights `ssm_dt_norm`, `ssm_b_norm` and `ssm_c_norm`.
    pub has_weights: bool,
}

#[derive(Clone, Debug)]
pub struct ShortConvSpec {
    /// The convolution reaches over this many tokens.
    pub conv_kernel: usize,
}
