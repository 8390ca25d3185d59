//! The scores of layers, tensors and probes. Reports store them, so released fields keep their
//! names and meanings.

use serde::{Deserialize, Serialize};

use super::estimate::Estimate;

/// One score for a whole block and for its two halves. A sample is one chunk, weighted by its
/// tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BlockScores {
    pub layer: Estimate,
    pub attention: Estimate,
    pub ffn: Estimate,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerScores {
    /// Cosines between normed inputs, as in `--layer-similarity`. Nearer to zero is more important.
    pub similarity: BlockScores,
    /// Minus the cosine between input and output on the residual stream. Higher is more important.
    pub lim: BlockScores,
    /// The share of the layer's matrix weights whose z-score is above 1. It needs
    /// `--weight-scores`.
    pub zd: Option<f64>,
    /// How many tokens were routed to each expert. It is empty for a dense layer.
    pub expert_tokens: Vec<u64>,
}

impl BlockScores {
    fn pool(&mut self, other: &Self) {
        self.layer.pool(other.layer);
        self.attention.pool(other.attention);
        self.ffn.pool(other.ffn);
    }
}

impl LayerScores {
    /// Adds the scores of the same layer on other chunks.
    pub fn pool(&mut self, other: &Self) {
        self.similarity.pool(&other.similarity);
        self.lim.pool(&other.lim);
        self.zd = self.zd.or(other.zd);
        for (tokens, &more) in self.expert_tokens.iter_mut().zip(&other.expert_tokens) {
            *tokens = tokens.saturating_add(more);
        }
    }

    pub fn has_experts(&self) -> bool {
        !self.expert_tokens.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TensorSummary {
    pub name: String,
    /// Sizes in ggml order, the row length first.
    pub shape: Vec<usize>,
    /// The ggml type in the calibrated file.
    #[serde(rename = "type")]
    pub ty: String,
    /// Whether the imatrix has an entry for it.
    pub has_entry: bool,
    /// Minus the cosine between this tensor's input and that of its namesake in the next layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_lim: Option<Estimate>,
    /// The largest singular value, over all experts or heads if it has them. It needs
    /// `--weight-scores`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spectral_norm: Option<f64>,
    /// The KL divergence expected from storing this tensor alone as q3_K, derived from the probes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sensitivity: Option<f64>,
}

/// One measurement: these tensors were coarsely quantized together, and all others left exact.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub tensors: Vec<String>,
    /// The KL divergence from the clean logits in nats, with one sample per sequence. A shard's
    /// report lacks it for the probes that other shards run.
    pub divergence: Option<Estimate>,
    /// For each tensor, the squared error that the quantization put into its product, over the
    /// product's own energy, both as the imatrix predicts them.
    pub relative_errors: Vec<f64>,
    /// The KL divergence from rounding the input to 8 bits in blocks of 32 and of 256, as llama.cpp
    /// does on a CPU for weights with such blocks. Only the probe of the output matrix has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_rounding: Option<[f64; 2]>,
}
