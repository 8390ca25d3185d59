//! Descriptions of the embeddings that single layers add: per-layer inputs and n-grams.

use super::NormSpec;

/// A second, short embedding of each token, which every layer has its own part of.
#[derive(Clone, Copy, Debug)]
pub struct PerLayerInputSpec {
    pub len: usize,
    pub norm: NormSpec,
}

#[derive(Clone, Debug)]
pub struct NgramSpec {
    pub hash: NgramHashSpec,
    /// A row of the table has this many values.
    pub head_dim: usize,
    /// The convolution has this many taps. They lie as many tokens apart as the longest n-gram has.
    pub conv_kernel: usize,
    /// All three RMSNorms have this epsilon.
    pub epsilon: f32,
}

/// How n-grams find their rows in the table.
#[derive(Clone, Debug)]
pub struct NgramHashSpec {
    /// The first is for the token itself, and each next one for a token further back.
    pub multipliers: Vec<u64>,
    /// No n-gram reaches back past this token. It also stands in for the tokens that one lacks.
    pub separator: u64,
    pub heads: Vec<NgramHeadSpec>,
}

/// One look-up, in a part of the table that is its own.
#[derive(Clone, Copy, Debug)]
pub struct NgramHeadSpec {
    /// Its n-grams have this many tokens.
    pub tokens: usize,
    pub first_row: u64,
    pub rows: u64,
}
