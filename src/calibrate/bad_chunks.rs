//! Runs wave after wave, and saves what it can when one meets NaN or infinity.
//!
//! A wave adds all its chunks to the sums of a layer before it starts the next. So the good chunks of a spoilt
//! wave can only be kept by running them again without the bad ones.

use std::ops::Range;

use super::{ProbeSet, Runner, Setback, State};
use crate::model::{Halt, Sequences};

impl Runner<'_> {
    /// Runs the chunks that are left. After a stop, `state` is that of the last finished layer. After NaN or
    /// infinity it holds all chunks before the bad one, which the halt names by its position in the job.
    pub fn run_chunks(&mut self, state: &mut State) -> Result<(), Halt> {
        let chunks = self.job.chunks;
        let mut end = chunks.len();
        let mut outcome = Ok(());
        let mut is_first = true;
        let mut lost_layers = 0;
        while state.totals.chunks < end {
            let first = state.totals.chunks;
            let wave = first
                ..first
                    + state
                        .wave_len()
                        .unwrap_or_else(|| self.plan.wave(&chunks[..end], first).len());
            let members: Vec<_> = state.totals.not_skipped(wave.clone()).collect();
            let halt = match self.run_chunk_wave(state, wave.clone(), std::mem::take(&mut is_first))
            {
                Ok(()) => {
                    lost_layers = 0;
                    continue;
                }
                Err(halt) => halt.renumbered(|sequence| members[sequence]),
            };
            let Halt::NotFinite {
                in_weights,
                sequence: chunk,
                ..
            } = halt
            else {
                return Err(halt);
            };
            // Bad weights are no fault of a chunk, and would spoil every chunk that meets them.
            if self.job.skips_bad_chunks && !in_weights {
                self.skip(state, &halt, chunk);
                // Starting again is cheapest for a few bad chunks. Once that has cost a whole trip, one more
                // trip finds all the others.
                lost_layers += 1 + state.layer().unwrap_or(0);
                if lost_layers > self.job.model.blocks.len() {
                    self.find_other_bad_chunks(state, &members, wave.start..end)?;
                }
            } else {
                end = chunk;
                if members[0] < chunk {
                    self.listener.setback(Setback::LastChunksRepeated(&halt));
                }
                outcome = Err(halt);
            }
            state.flight = None;
            self.listener
                .expect(self.tokens_not_skipped(state, first..end));
        }
        outcome
    }

    pub fn run_probes(&mut self, state: &mut State, all: &ProbeSet) -> Result<(), Halt> {
        while state.probes.len() < all.own.len() {
            let set = all.without(&state.skipped_sequences);
            let sequences = set.sequences.ranges.len();
            let planned = self.plan.probes_in_wave(set.own.len() - state.probes.len());
            match self.run_probe_wave(state, &set, state.wave_len().unwrap_or(planned)) {
                Err(
                    halt @ Halt::NotFinite {
                        in_weights: false,
                        sequence,
                        ..
                    },
                ) if self.job.skips_bad_chunks && sequences > 1 => {
                    // Each probe has a copy of the same sequences.
                    state.skipped_sequences.push(sequence % sequences);
                    state.flight = None;
                    self.listener.setback(Setback::ProbeSequenceSkipped(&halt));
                    let (done, total) = state.probe_work(self.job);
                    self.listener.expect(total - done);
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn skip(&self, state: &mut State, halt: &Halt, chunk: usize) {
        state.totals.skipped.insert(chunk);
        self.listener.setback(Setback::ChunkSkipped(halt));
    }

    fn tokens_not_skipped(&self, state: &State, chunks: Range<usize>) -> f64 {
        state
            .totals
            .not_skipped(chunks)
            .map(|chunk| self.job.chunks[chunk].len() as f64)
            .sum()
    }

    /// Takes the spoilt wave of `members` to the end of the model with zeros in place of its bad chunks, and
    /// throws its sums away. The chunks `left` are still to be done afterwards.
    fn find_other_bad_chunks(
        &self,
        state: &mut State,
        members: &[usize],
        left: Range<usize>,
    ) -> Result<(), Halt> {
        let Some(mut flight) = state.flight.take() else {
            return Ok(());
        };
        let model = self.job.model;
        let sequences = Sequences::new(members.iter().map(|&chunk| &self.job.chunks[chunk]));
        let read_ahead = (!self.plan.is_cached).then(|| self.read_ahead(flight.layer));
        let share_left: f64 = (flight.layer..=model.blocks.len())
            .map(|layer| model.share_of_work(layer))
            .sum();
        self.listener
            .expect(share_left * sequences.rows() as f64 + self.tokens_not_skipped(state, left));
        while flight.layer <= model.blocks.len() {
            for (chunk, rows) in members.iter().zip(&sequences.ranges) {
                if state.totals.skipped.contains(chunk) {
                    flight.stream.clear(rows.clone());
                }
            }
            let outcome =
                self.run_chunk_stage(&mut flight, members, &sequences, read_ahead.as_ref());
            match outcome.map_err(|halt| halt.renumbered(|sequence| members[sequence])) {
                Ok(()) => flight.layer += 1,
                Err(
                    halt @ Halt::NotFinite {
                        in_weights: false,
                        sequence: chunk,
                        ..
                    },
                ) if !state.totals.skipped.contains(&chunk) => {
                    self.skip(state, &halt, chunk);
                }
                // Zeros do not cure this one, so it is left to the next try of the wave.
                Err(Halt::NotFinite { .. }) => break,
                Err(halt) => return Err(halt),
            }
        }
        Ok(())
    }
}
