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
    /// Whether to sum the inputs themselves too, which only the GGUF format holds.
    pub signed_sums: bool,
    pub perplexity: bool,
    /// Whether to take cosines across layers and their halves.
    pub similarity: bool,
    /// Whether to take cosines between the inputs of the same kind of tensor in neighbouring layers.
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
        let stages = 0..model.stage_count();
        let one_stage = stages
            .map(|stage| self.sums_bytes(model.slots_of(stage)))
            .max();
        // There are the finished sums, those of the wave, and those of the stage that is running. An
        // imatrix shares the first, and is encoded one entry at a time.
        needs.fixed_bytes = 2 * self.sums_bytes(0..model.slots.len())
            + 2 * one_stage.unwrap_or(0)
            + 3 * merged_bytes;
        needs.footprint.per_wave_row += 2 * self.trace_bytes();
        needs
    }

    /// The needs of the probes, which keep the finished sums in memory. Without probes, those of the chunks.
    pub fn probe_needs(&self, merged_bytes: usize) -> Needs {
        let of_chunks = self.needs(merged_bytes);
        let Some(probes) = self.probes else {
            return of_chunks;
        };
        Needs {
            fixed_bytes: of_chunks.fixed_bytes,
            ..probes.needs(self.model)
        }
    }

    /// Bounds the size of a checkpoint in a wave of this many rows of chunks, or else of probes.
    pub fn checkpoint_bytes(&self, chunk_rows: usize, probe_rows: usize) -> usize {
        let model = self.model;
        let sums = self.sums_bytes(0..model.slots.len());
        let stream = model.stream_widths().sum::<usize>() * size_of::<f32>();
        sums + (sums + chunk_rows * (stream + self.trace_bytes())).max(probe_rows * stream)
    }

    fn sums_bytes(&self, slots: Range<usize>) -> usize {
        let squares: usize = self.model.slots[slots].iter().map(Squares::bytes).sum();
        if self.signed_sums {
            2 * squares
        } else {
            squares
        }
    }

    /// Bytes that each row keeps of one layer, for the cosines with the next.
    fn trace_bytes(&self) -> usize {
        if self.input_cosines {
            InputCosineObserver::row_bytes(self.model)
        } else {
            0
        }
    }
}
