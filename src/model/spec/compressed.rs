//! Descriptions of attention over a window and over pools of earlier tokens.

use super::norm::NormSpec;
use super::rope::RopeSpec;

#[derive(Clone, Debug)]
pub struct CompressedSpec {
    pub heads: usize,
    pub head_len: usize,
    /// A query sees this many single tokens, its own included.
    pub window: usize,
    pub query_norm: NormSpec,
    /// Each head's query gets an RMSNorm without weights, with this epsilon.
    pub head_norm_epsilon: f32,
    pub kv_norm: NormSpec,
    /// This turns the last channels of a head, which must pair with their neighbours.
    pub rope: RopeSpec,
    pub pools: Option<PoolsSpec>,
    pub output: GroupedOutputSpec,
}

#[derive(Clone, Copy, Debug)]
pub struct PoolsSpec {
    /// A pool has this many tokens.
    pub len: usize,
    /// Whether a pool's vector also draws on the tokens of the pool before it.
    pub overlaps: bool,
    pub norm: NormSpec,
    pub indexer: Option<PoolIndexerSpec>,
}

/// A small attention that chooses the pools which a query sees.
#[derive(Clone, Copy, Debug)]
pub struct PoolIndexerSpec {
    pub heads: usize,
    pub head_len: usize,
    /// It chooses this many pools.
    pub kept: usize,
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
