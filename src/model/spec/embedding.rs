//! Descriptions of the embeddings that single layers add: per-layer inputs and n-grams.

use super::NormSpec;

/// A small embedding of each token, with `len` channels for each layer.
#[derive(Clone, Copy, Debug)]
pub struct PerLayerInputSpec {
    pub len: usize,
    pub norm: NormSpec,
}

#[derive(Clone, Debug)]
pub struct NgramSpec {
    pub hash: NgramHashSpec,
    /// Channels in a row of the table.
    pub head_dim: usize,
    /// Taps of the convolution, whose dilation is the largest n-gram size. Engram has none.
    pub conv_kernel: Option<usize>,
    /// The epsilon of all its RMSNorms.
    pub epsilon: f32,
}

/// The hash from n-grams to rows of the table.
#[derive(Clone, Debug)]
pub struct NgramHashSpec {
    /// The multiplier for the current token first, and then for each earlier one.
    pub multipliers: Vec<u64>,
    /// The id with which n-grams are padded. Without a `token_map` they also stop reaching back at it.
    pub padding: u64,
    /// Each token's id in the hash, which is the same for spellings of one word.
    pub token_map: Option<Vec<u64>>,
    pub heads: Vec<NgramHeadSpec>,
}

/// One hash head, which has its own rows of the table.
#[derive(Clone, Copy, Debug)]
pub struct NgramHeadSpec {
    /// Tokens in its n-grams.
    pub tokens: usize,
    pub first_row: u64,
    pub rows: u64,
}
