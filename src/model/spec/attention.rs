//! Descriptions of grouped-query attention.

use super::norm::NormSpec;
use super::rope::{RopeSpec, Temperature};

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
