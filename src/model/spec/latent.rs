//! Descriptions of latent attention.

use super::norm::NormSpec;
use super::rope::{RopeSpec, Temperature};

#[derive(Clone, Debug)]
pub struct LatentSpec {
    pub heads: usize,
    pub latent_len: usize,
    /// This many channels of a key come from the latent. They do not turn.
    pub nope_len: usize,
    /// This many more are the same for all heads. They turn if there is a `rope`.
    pub rope_len: usize,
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

impl LatentSpec {
    pub fn key_len(&self) -> usize {
        self.nope_len + self.rope_len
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
        head_len: usize,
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
    pub kept: usize,
    pub key_norm: NormSpec,
    pub rope: RopeSpec,
}
