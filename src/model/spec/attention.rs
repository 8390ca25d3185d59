//! Descriptions of attention: grouped-query, latent (MLA) and compressed.

use super::{NormSpec, RopeSpec, Temperature};

#[derive(Clone, Debug)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Without this, values are as long as queries and keys.
    pub value_len: Option<usize>,
    pub projections: Projections,
    /// Queries, keys and values are clamped to ± this as they leave their matrices.
    pub clamp: Option<f32>,
    pub gate: Option<AttentionGate>,
    pub qk_norm: Option<QkNormSpec>,
    /// Each value head gets an RMSNorm without weights, with this epsilon.
    pub value_norm_epsilon: Option<f32>,
    pub rope: Option<RopeSpec>,
    pub temperature: Option<Temperature>,
    /// The temperature takes the first token's position to be this.
    pub temperature_offset: usize,
    /// This is ALiBi's largest exponent: the last head's scores fall by 2⁻ᵇ for each token of distance.
    pub alibi_max_bias: Option<f32>,
    pub score_scale: f32,
    /// Scores become cap · tanh(score / cap).
    pub score_cap: Option<f32>,
    pub is_causal: bool,
    /// A query sees this many keys, its own included.
    pub window: Option<usize>,
    /// The sequence is cut into pieces of this length, and a query sees only its own piece.
    pub chunk_size: Option<usize>,
    pub indexer: Option<BlockIndexerSpec>,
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
    pub span: QkNormSpan,
}

/// What a norm of queries or keys takes together, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkNormSpan {
    /// Each head is normed alone, and all have the same weights.
    Head,
    /// The same, but after RoPE.
    HeadAfterRope,
    /// Each head is normed alone, with weights of its own.
    HeadWithOwnWeights,
    AllHeads,
}

/// A factor on the heads' results, before `attn_output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionGate {
    /// It is the sigmoid of as many channels again after each head's query.
    AfterQuery,
    /// It is the sigmoid of `attn_gate` · x. That matrix has a row for each head, or for each of their channels.
    Sigmoid,
    /// The same with softplus.
    Softplus,
}

/// A small second attention, which chooses the blocks of keys that a query sees.
#[derive(Clone, Copy, Debug)]
pub struct BlockIndexerSpec {
    pub heads: usize,
    pub head_dim: usize,
    pub block_len: usize,
    pub top_k: usize,
    /// Up to this context a model runs without its indexer even if that would leave keys out.
    pub tolerated_context: usize,
}

/// Whether keys and values pass between layers. The number is an index into `Stream::shared`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvSharing {
    None,
    /// Layers must keep theirs in the order of the indices.
    Stores(usize),
    Reuses(usize),
}

#[derive(Clone, Debug)]
pub struct MlaSpec {
    pub heads: usize,
    pub kv_lora_rank: usize,
    /// This many channels of a key come from the latent. They do not turn.
    pub nope_dim: usize,
    /// This many more are the same for all heads. They turn if there is a `rope`.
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
    /// Without this, the context is so short that an indexer would choose every key.
    pub selection: Option<SelectionSpec>,
}

impl MlaSpec {
    pub fn key_len(&self) -> usize {
        self.nope_dim + self.rope_dim
    }
}

/// Each value of `attn_gate` · x gates this much of the heads' results, by its sigmoid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LatentGate {
    PerHead,
    PerChannel,
}

/// The part that chooses which keys a query sees.
#[derive(Clone, Copy, Debug)]
pub enum IndexerSpec {
    /// The layer has its own, whose weights get entries.
    Own {
        heads: usize,
        head_dim: usize,
        /// It scores pools of this many tokens, and not single ones.
        pool_len: Option<usize>,
    },
    /// The layer takes the choice of an earlier one. Any weights that it has for one are not used.
    Reused,
}

/// How the indexers of a model choose.
#[derive(Clone, Debug)]
pub struct SelectionSpec {
    /// Each query sees at most this many keys.
    pub top_k: usize,
    pub key_norm: NormSpec,
    pub rope: RopeSpec,
}

#[derive(Clone, Debug)]
pub struct CompressedSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// A query sees this many single tokens, its own included.
    pub window: usize,
    pub query_norm: NormSpec,
    /// Each head's query gets an RMSNorm without weights, with this epsilon.
    pub head_norm_epsilon: f32,
    pub kv_norm: NormSpec,
    /// This turns the last channels of a head, which must pair with their neighbours.
    pub rope: RopeSpec,
    pub compressor: Option<CompressorSpec>,
    pub output: GroupedOutputSpec,
}

#[derive(Clone, Copy, Debug)]
pub struct CompressorSpec {
    /// A pool has this many tokens.
    pub ratio: usize,
    /// Whether a pool's vector also draws on the tokens of the pool before it.
    pub overlaps: bool,
    pub norm: NormSpec,
    pub indexer: Option<CompressedIndexerSpec>,
}

/// A small attention that chooses the pools which a query sees.
#[derive(Clone, Copy, Debug)]
pub struct CompressedIndexerSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// It chooses this many pools.
    pub top_k: usize,
}

/// The heads form groups, each of which has its own matrix in front of the one for all.
#[derive(Clone, Copy, Debug)]
pub struct GroupedOutputSpec {
    pub groups: usize,
    /// A group's matrix has this many rows.
    pub rank: usize,
    /// Whether the file has the groups along a third axis, and not as the rows of one matrix.
    pub is_stacked: bool,
}
