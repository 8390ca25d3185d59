//! The content of `--report`. Released fields keep their names and meanings.

use serde::{Deserialize, Serialize};

use crate::stats::Estimate;

/// Version 2 adds [`Calibration::missing_chunks`]. A report that has none is written as version 1.
pub const SCHEMA_VERSION: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub schema_version: u32,
    /// The program and version that wrote the report.
    pub generator: String,
    pub model: ModelSummary,
    pub calibration: Calibration,
    /// Loss in nats, with one sample per scored token. Absent with `--no-ppl`.
    pub loss: Option<Estimate>,
    /// One element per layer that runs, in order.
    pub layers: Vec<LayerScores>,
    /// Every tensor of the model, in file order.
    pub tensors: Vec<TensorSummary>,
    /// Empty without `--sensitivity`.
    pub probes: Vec<Probe>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelSummary {
    pub name: String,
    /// The file's name, without its folder.
    pub file: String,
    pub architecture: String,
    /// A digest of the keys, the tensor records and samples of the weights, the same for any split.
    pub fingerprint: String,
    /// The unpadded header of a quantized copy, without the `quantize.imatrix.*` keys.
    pub header_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// Names of the text files.
    pub texts: Vec<String>,
    /// Name of the imatrix file written beside this report. Empty if merged shards each had their own.
    pub imatrix: String,
    /// A digest of all chunks of the job, the same in each of its shards.
    pub fingerprint: String,
    pub chunk_size: u64,
    pub chunks: u64,
    pub tokens: u64,
    /// The chunks of the included shards that were skipped as bad, or that a failed run did not get to.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub missing_chunks: u64,
    /// Which shards of the job are included, from 1 and ascending. A whole run is `[1]` of 1.
    pub shards: Vec<u32>,
    pub shard_count: u32,
}

impl Calibration {
    /// The oldest version that can hold this, so that a whole report stays readable for older programs.
    pub fn schema_version(&self) -> u32 {
        if self.missing_chunks == 0 {
            1
        } else {
            SCHEMA_VERSION
        }
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// One score for a whole block and for its two halves. A sample is one chunk, weighted by its tokens.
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
    /// The share of the layer's matrix weights whose z-score is above 1. Only with `--weight-scores`.
    pub zd: Option<f64>,
    /// Tokens routed to each expert. Empty for a dense layer.
    pub expert_tokens: Vec<u64>,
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
    /// The largest singular value; of experts or heads, the largest among them. Only with `--weight-scores`.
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
    /// KL divergence from the clean logits in nats, with one sample per sequence. In a shard's report, absent
    /// for the probes that other shards run.
    pub divergence: Option<Estimate>,
    /// For each tensor, the squared error that the quantization put into its product, over the product's own
    /// energy, both as the imatrix predicts them.
    pub relative_errors: Vec<f64>,
    /// Only for the output matrix: the KL divergence from rounding its input to 8 bits in blocks of 32 and of 256,
    /// as llama.cpp does on a CPU for weights with such blocks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_rounding: Option<[f64; 2]>,
}
