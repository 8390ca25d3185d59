//! Descriptions of indexers, which choose the keys that a query sees, and of the compressors that make keys.

use super::{NormSpec, RopeSpec};

/// Pools every `ratio` tokens into one vector. The names are those of tensors, without `.weight`.
#[derive(Clone, Copy, Debug)]
pub struct CompressorSpec {
    pub ratio: usize,
    /// Whether a vector also covers the previous pool.
    pub overlaps: bool,
    pub values: &'static str,
    /// The matrix for the softmax over a pool's tokens. Without one, they are averaged.
    pub gates: Option<&'static str>,
    /// The table that adds to the gates, by a token's place in its pool.
    pub ape: Option<&'static str>,
    /// The norm on each token's values.
    pub token_norm: Option<NormSpec>,
    pub pool_norm: Option<NormSpec>,
}

impl CompressorSpec {
    /// Describes the plain mean of `values` · x.
    pub fn mean(values: &'static str, ratio: usize) -> Self {
        Self {
            ratio,
            overlaps: false,
            values,
            gates: None,
            ape: None,
            token_norm: None,
            pool_norm: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct IndexerSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// Whether the layer takes an earlier one's choice. Any indexer tensors of its own are then unused.
    pub is_reused: bool,
    pub query: IndexerQuery,
    /// Whether the queries grow with their position, by `indexer.ssmax`.
    pub has_ssmax: bool,
    pub keys: IndexerKeys,
    pub rope: Option<RopeSpec>,
    /// Keys chosen per query, or blocks with [`Choice::BlocksPerHead`].
    pub top_k: usize,
    pub choice: Choice,
}

#[derive(Clone, Copy, Debug)]
pub enum IndexerQuery {
    /// `indexer.attn_q_b` on the attention's compressed queries.
    Latent,
    /// The same matrix on the mixer's input, after this norm.
    Renormed(NormSpec),
    /// `indexer.q_proj` on the mixer's input, and then this norm on each head. All heads have the same weight.
    NormedHeads(NormSpec),
}

#[derive(Clone, Copy, Debug)]
pub enum IndexerKeys {
    Own(CompressorSpec),
    /// The attention makes one for each of its pools, which have this many tokens.
    Given {
        ratio: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Choice {
    /// The best keys by the sum over all heads. The tokens of an unfinished pool are always seen.
    Keys,
    /// The same in two steps: one layer proposes `top_k` blocks, and later ones choose among those.
    Candidates {
        blocks: Blocks,
        top_k: usize,
        role: CandidateRole,
    },
    /// Each head chooses blocks, for its own KV head.
    BlocksPerHead(Blocks),
}

/// Runs of keys, each of which scores as its best key.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    pub len: usize,
    /// The number of latest blocks that are always chosen.
    pub pinned: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CandidateRole {
    /// A layer before the one that proposes.
    None,
    Proposes,
    Obeys,
}

impl IndexerSpec {
    /// Tokens per key.
    pub fn ratio(&self) -> usize {
        match self.keys {
            IndexerKeys::Own(CompressorSpec { ratio, .. }) | IndexerKeys::Given { ratio } => ratio,
        }
    }

    /// Whether any query of so many tokens would lose a key. If not, the indexer need not run.
    pub fn drops_keys_in(&self, context: usize) -> bool {
        let kept = match self.choice {
            Choice::Keys => self.top_k,
            Choice::Candidates { blocks, top_k, .. } => self.top_k.min(top_k * blocks.len),
            Choice::BlocksPerHead(blocks) => self.top_k * blocks.len,
        };
        context / self.ratio() > kept
    }
}
