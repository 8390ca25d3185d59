//! Descriptions of attention: grouped-query, latent (MLA) and compressed.

use super::{CompressorSpec, IndexerSpec, NormSpec, RopeSpec, Temperature};

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Channels of a value head, if they are not `head_dim`.
    pub value_len: Option<usize>,
    pub projections: Projections,
    /// The limit ± at which queries, keys and values are clamped after their projections.
    pub clamp: Option<f32>,
    pub gate: Option<AttentionGate>,
    pub qk_norm: Option<QkNormSpec>,
    /// The epsilon of an RMSNorm without weights on each value head.
    pub value_norm_epsilon: Option<f32>,
    pub rope: Option<RopeSpec>,
    pub temperature: Option<Temperature>,
    /// Tokens added to the position in the formula of `temperature`.
    pub temperature_offset: usize,
    /// ALiBi's maximum bias b: the smallest slope is 2⁻ᵇ per token.
    pub alibi_max_bias: Option<f32>,
    pub score_scale: f32,
    /// The soft cap in cap · tanh(score / cap).
    pub score_cap: Option<f32>,
    pub is_causal: bool,
    /// Tokens in the sliding window, the query's own included.
    pub window: Option<usize>,
    /// Tokens per chunk of chunked attention, in which a query sees only its own chunk.
    pub chunk_size: Option<usize>,
    pub indexer: Option<IndexerSpec>,
    /// Whether each head has an attention sink: a learned logit without a value.
    pub has_sinks: bool,
    pub kv_sharing: KvSharing,
}

/// The tensors that give queries, keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projections {
    /// `attn_q`, `attn_k` and `attn_v`.
    Separate,
    /// `attn_qkv`.
    Fused,
    /// `attn_q` and `attn_k`. The keys, before their norm and RoPE, are also the values.
    KeysAsValues,
}

#[derive(Clone, Copy, Debug)]
pub struct QkNormSpec {
    pub query: NormSpec,
    pub key: NormSpec,
    pub span: QkNormSpan,
}

/// The channels that a QK norm spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkNormSpan {
    /// One head, with the same weights for all heads.
    Head,
    /// The same, but after RoPE.
    HeadAfterRope,
    /// One head, with separate weights for each.
    HeadWithOwnWeights,
    AllHeads,
}

/// A gate on the attention output, before `attn_output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionGate {
    /// The sigmoid of `head_dim` further channels after each head's query.
    AfterQuery,
    /// sigmoid(`attn_gate` · x), with a value for each head or for each channel.
    Sigmoid,
    /// The same with softplus.
    Softplus,
}

/// A layer's part in cross-layer KV sharing. The number tells apart what is shared at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvSharing {
    None,
    Stores(usize),
    Reuses(usize),
}

/// Multi-head latent attention.
#[derive(Clone, Debug)]
pub struct MlaSpec {
    pub heads: usize,
    pub kv_lora_rank: usize,
    /// Channels of a query or key head without RoPE.
    pub nope_dim: usize,
    /// Channels of a query or key head with RoPE, if there is a `rope`. All heads share this part of the key.
    pub rope_dim: usize,
    pub value_len: usize,
    /// Whether `attn_k_b` and `attn_v_b` are required, with one matrix per head.
    pub has_stacked_heads: bool,
    pub query_norm: NormSpec,
    pub latent_norm: NormSpec,
    pub rope: Option<RopeSpec>,
    pub temperature: Option<Temperature>,
    pub score_scale: f32,
    pub is_causal: bool,
    pub gate: Option<LatentGate>,
    pub indexer: Option<IndexerSpec>,
    /// Tokens in the sliding window, the query's own included.
    pub window: Option<usize>,
    /// The norm on the shared part of the key, before RoPE.
    pub rope_key_norm: Option<NormSpec>,
    /// Whether each head has an attention sink: a learned logit without a value.
    pub has_sinks: bool,
    /// Whether the queries grow with their position, by `attn_ssmax`.
    pub has_ssmax: bool,
    pub kv_sharing: KvSharing,
    /// Channels of zeros that llama.cpp caches after the latent vector.
    pub cache_padding: usize,
}

impl MlaSpec {
    pub fn key_len(&self) -> usize {
        self.nope_dim + self.rope_dim
    }
}

/// The granularity of the output gate sigmoid(`attn_gate` · x).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LatentGate {
    PerHead,
    PerChannel,
}

/// DeepSeek-V4's attention, over a sliding window and over compressed keys.
#[derive(Clone, Debug)]
pub struct CompressedSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// Tokens in the sliding window, the query's own included.
    pub window: usize,
    pub query_norm: NormSpec,
    /// The epsilon of an RMSNorm without weights on each query head.
    pub head_norm_epsilon: Option<f32>,
    pub kv_norm: NormSpec,
    pub rope: RopeSpec,
    pub pools: Option<PoolsSpec>,
    pub output: GroupedOutputSpec,
}

/// Compressed keys, each of which stands for a pool of tokens.
#[derive(Clone, Debug)]
pub struct PoolsSpec {
    /// Tokens per pool.
    pub ratio: usize,
    /// `None` in a layer that reuses the keys of the latest layer with a compressor.
    pub compressor: Option<CompressorSpec>,
    /// If layers share their keys, the norm on those that `indexer.attn_k` makes of them for the indexer.
    pub shared_key_norm: Option<NormSpec>,
    pub indexer: Option<IndexerSpec>,
}

/// An output projection with a matrix for each group of heads, followed by one for all groups.
#[derive(Clone, Copy, Debug)]
pub struct GroupedOutputSpec {
    pub groups: usize,
    /// Output channels of a group's matrix.
    pub rank: usize,
    /// Whether the file has the groups along a third axis, and not as the rows of one matrix.
    pub is_stacked: bool,
}
