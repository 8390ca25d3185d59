//! What a run of the main command computes. This decides the results, and a plan only how fast they come.

use std::ops::Range;

use super::probe::set::ProbeSet;
use crate::engine::Needs;
use crate::model::Model;
use crate::stats::{InputCosineObserver, Squares};

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub model: &'a Model,
    pub chunks: &'a [Vec<u32>],
    pub perplexity: bool,
    /// Whether to take cosines across layers and their halves.
    pub similarity: bool,
    /// Whether to take cosines between the inputs of namesakes in neighbouring layers.
    pub input_cosines: bool,
    pub probes: Option<&'a ProbeSet>,
    /// Whether a chunk that gives NaN or infinity is left out, rather than ending the run.
    pub skips_bad_chunks: bool,
}

impl Request<'_> {
    pub fn tokens(&self, chunks: Range<usize>) -> usize {
        self.chunks[chunks].iter().map(Vec::len).sum()
    }

    /// `merged_bytes` is the size of the imatrix that this run's is added to.
    pub fn needs(&self, merged_bytes: usize) -> Needs {
        let model = self.model;
        let mut needs = Needs::of_model(model, self.tokens(0..self.chunks.len()));
        let sums_in =
            |slots: Range<usize>| model.slots[slots].iter().map(Squares::bytes).sum::<usize>();
        let one_stage = (0..model.stage_count())
            .map(|stage| sums_in(model.slots_of(stage)))
            .max();
        // There are the finished sums, those of the wave, and those of the stage that is running.
        needs.fixed_bytes = 2 * sums_in(0..model.slots.len()) + one_stage.unwrap_or(0);
        // While an imatrix is saved, each tensor has its own entry, in `f64` and in `f32`.
        let entries: usize = model
            .slots
            .iter()
            .map(|slot| slot.tensors.len() * Squares::bytes(slot))
            .sum();
        needs.fixed_bytes += entries * 3 / 2 + 3 * merged_bytes;

        if self.input_cosines {
            needs.footprint.per_wave_row += InputCosineObserver::row_bytes(model);
        }
        if let Some(probes) = self.probes {
            needs.probes = probes.own.len();
            needs.probe_rows = probes.rows();
            // These are the clean logits, their probabilities, and two rounded copies of their input.
            needs.fixed_workspace_bytes = 4 * probes.rows() * model.head.footprint().per_batch_row;
        }
        needs
    }
}
