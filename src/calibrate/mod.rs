//! Runs a job: waves of chunks, then probes, within a memory limit and with checkpoints.

mod bad_chunks;
mod checkpoint;
mod evaluate;
mod export;
mod fingerprint;
mod flight;
mod plan;
mod probes;
mod read_ahead;
mod runner;
mod scoring;
mod similarity;
mod totals;
mod traces;
mod weight_scores;

use std::ops::Range;

pub use crate::engine::Memory;
pub use checkpoint::{Checkpoints, Identity, Resumed, StoredCheckpoint};
pub use evaluate::{Evaluation, evaluate};
pub use export::{entry_names, to_imatrix};
pub use fingerprint::{chunk_digest, chunks_fingerprint, model_fingerprint, model_id};
pub use flight::State;
pub use plan::{Needs, Plan};
pub use probes::{ProbeResult, ProbeSet};
pub use runner::{Listener, Runner, Setback};
pub use totals::{LayerTotals, Totals};
pub use weight_scores::WeightScores;

use crate::model::Model;

/// What to compute. It decides the results; a [`Plan`] decides only how fast they come.
pub struct Job<'a> {
    pub model: &'a Model,
    pub chunks: &'a [Vec<u32>],
    pub perplexity: bool,
    /// Cosines across layers and their halves.
    pub similarity: bool,
    /// Cosines between the inputs of namesakes in neighbouring layers.
    pub input_cosines: bool,
    pub probes: Option<&'a ProbeSet>,
    /// Whether a chunk that gives NaN or infinity is left out, rather than ending the job.
    pub skips_bad_chunks: bool,
}

impl Job<'_> {
    pub fn tokens(&self, chunks: Range<usize>) -> usize {
        self.chunks[chunks].iter().map(Vec::len).sum()
    }

    /// Whether anything reads the last layer's result.
    fn needs_last_layer(&self) -> bool {
        self.perplexity || self.similarity || self.model.head.weight.slot.is_some()
    }
}
