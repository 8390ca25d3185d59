//! Descriptions of mixers that carry a state from token to token.

use super::norm::NormSpec;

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
