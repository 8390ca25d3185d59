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
    /// Taps of the convolution, whose dilation is the largest n-gram size.
    pub conv_kernel: usize,
    /// The epsilon of all three RMSNorms.
    pub epsilon: f32,
}

/// The hash from n-grams to rows of the table.
#[derive(Clone, Debug)]
pub struct NgramHashSpec {
    /// The multiplier for the current token first, and then for each earlier one.
    pub multipliers: Vec<u64>,
    /// The token id at which n-grams stop reaching back, and with which they are padded.
    pub separator: u64,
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
