//! All scores of one run, as `--report` stores them. Released fields keep their names and meanings.

mod merge;
mod validate;

use serde::{Deserialize, Serialize};

use super::{Estimate, LayerScores, Probe, TensorSummary};
use crate::model::RuntimeShape;

/// Version 2 adds [`Calibration::missing_chunks`], and version 3 [`ModelSummary::runtime`].
pub const SCHEMA_VERSION: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub schema_version: u32,
    /// The program and version that wrote the report.
    pub generator: String,
    pub model: ModelSummary,
    pub calibration: Calibration,
    /// The loss in nats, with one sample per scored token. `None` with `--no-ppl`.
    pub loss: Option<Estimate>,
    /// One per layer, without the multi-token prediction layers.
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
    /// Bytes in the unpadded header of a quantized copy, without the `quantize.imatrix.*` keys.
    pub header_bytes: u64,
    /// `None` before version 3.
    pub runtime: Option<RuntimeShape>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// The names of the text files.
    pub texts: Vec<String>,
    /// The name of the imatrix written with this report. Empty if merged shards each had their own.
    pub imatrix: String,
    /// A digest of all chunks of the job, the same in each of its shards.
    pub fingerprint: String,
    pub chunk_size: u64,
    pub chunks: u64,
    pub tokens: u64,
    /// Chunks of the included shards that were skipped as bad, or that a failed run did not reach.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub missing_chunks: u64,
    /// Which shards of the job are included, from 1 and ascending. A whole run is `[1]` of 1.
    pub shards: Vec<u32>,
    pub shard_count: u32,
}

impl Report {
    /// Whether the table of token embeddings is also the output matrix.
    pub fn has_tied_embedding(&self) -> bool {
        self.tensors.iter().all(|it| it.name != "output.weight")
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}
