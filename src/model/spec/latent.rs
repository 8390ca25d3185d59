//! Descriptions of latent attention.

use super::norm::NormSpec;
use super::rope::{RopeSpec, Temperature};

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
