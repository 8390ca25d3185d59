//! Takes waves through the layers, one layer at a time.

use std::collections::HashMap;
use std::ops::Range;

use super::flight::Flight;
use super::probes::ProbeWave;
use super::read_ahead::{LayerReader, ReadAhead};
use super::scoring::{Scored, scored_rows};
use super::traces::{Tracer, Traces};
use super::{Checkpoints, Job, Plan, ProbeSet, State, Totals, similarity};
use crate::model::{Engine, Halt, Pass, Sequences, Site, Watcher};

pub trait Listener: Sync {
    /// Work done since the last call, in tokens through the whole model.
    fn advance(&self, tokens: f64);
    /// A wave of chunks has been added to the totals.
    fn wave_done(&mut self, totals: &Totals);
    fn warn(&self, warning: &str);
    fn setback(&self, setback: Setback);
    /// After a setback, this much work is left on the chunks or on the probes.
    fn expect(&self, tokens: f64);
}

/// NaN or infinity has spoilt a wave, and the run goes on. In a chunk's halt, the sequence is that of the job.
pub enum Setback<'a> {
    ChunkSkipped(&'a Halt),
    ProbeSequenceSkipped(&'a Halt),
    /// The job ends at this chunk, after the chunks before it in its wave have been run again.
    LastChunksRepeated(&'a Halt),
}

pub struct Runner<'a> {
    pub job: &'a Job<'a>,
    pub plan: &'a Plan,
    pub engine: Engine<'a>,
    pub checkpoints: Option<&'a mut Checkpoints>,
    pub listener: &'a mut dyn Listener,
}

/// Follows one layer.
struct LayerWatcher<'a> {
    tracer: Option<Tracer<'a>>,
    reader: Option<LayerReader<'a>>,
    listener: &'a dyn Listener,
    /// The layer's work in tokens, and the share of it that has been reported.
    tokens: f64,
    reported: f64,
}

impl Watcher for LayerWatcher<'_> {
    fn input<'r>(
        &mut self,
        site: Site,
        rows: Range<usize>,
        row: &(dyn Fn(usize) -> Option<&'r [f32]> + Sync),
    ) {
        if let Some(tracer) = &mut self.tracer {
            tracer.add(site, rows, row);
        }
    }

    fn start_experts(&mut self, shares: Range<f64>) {
        self.report(shares.start);
        if let Some(reader) = &mut self.reader {
            reader.start_experts(shares);
        }
    }
}

impl LayerWatcher<'_> {
    fn report(&mut self, share: f64) {
        self.listener.advance((share - self.reported) * self.tokens);
        self.reported = share;
    }
}

impl Runner<'_> {
    /// On a halt, `state` is that after the last finished layer, and the sequence named in it counts among the
    /// wave's chunks that are not skipped.
    pub(super) fn run_chunk_wave(
        &mut self,
        state: &mut State,
        chunks: Range<usize>,
        is_first: bool,
    ) -> Result<(), Halt> {
        let (job, model) = (self.job, self.job.model);
        let members: Vec<_> = state.totals.not_skipped(chunks.clone()).collect();
        let sequences = Sequences::new(members.iter().map(|&chunk| &job.chunks[chunk]));
        if members.is_empty() {
            state.totals.chunks = chunks.end;
            self.listener.wave_done(&state.totals);
            return Ok(());
        }
        let read_ahead =
            (is_first || !self.plan.is_cached).then(|| self.read_ahead(state.layer().unwrap_or(0)));
        let mut flight = match state.flight.take() {
            Some(flight) => flight,
            None => {
                let stream = model.embed(&mut Pass::new(self.engine, &sequences, &model.pager));
                Halt::if_changed(model)?;
                let (traces, totals, damage) =
                    (Traces::new(), state.totals.clone(), HashMap::new());
                Flight {
                    count: chunks.len(),
                    layer: 0,
                    stream,
                    traces,
                    totals,
                    damage,
                }
            }
        };
        loop {
            if let Err(halt) =
                self.run_chunk_stage(&mut flight, &members, &sequences, read_ahead.as_ref())
            {
                flight.totals.undo_layer(model, flight.layer, &state.totals);
                state.flight = Some(flight);
                return Err(halt);
            } else if flight.layer == model.blocks.len() {
                break;
            }
            flight.layer += 1;
            self.offer_checkpoint(state, Some(&flight));
        }
        state.totals = Totals {
            chunks: chunks.end,
            ..flight.totals
        };
        drop((flight.stream, flight.traces));
        self.listener.wave_done(&state.totals);
        if chunks.end < job.chunks.len() || job.probes.is_some() {
            self.offer_checkpoint(state, None);
        }
        Ok(())
    }

    /// Runs the flight's next layer, or the head after the last. `members` are the chunks in `sequences`.
    pub(super) fn run_chunk_stage(
        &self,
        flight: &mut Flight,
        members: &[usize],
        sequences: &Sequences,
        read_ahead: Option<&ReadAhead>,
    ) -> Result<(), Halt> {
        let reader = read_ahead.map(|read_ahead| read_ahead.reach_layer(flight.layer));
        if flight.layer < self.job.model.blocks.len() {
            self.run_chunk_layer(flight, sequences, reader)
        } else {
            self.score(flight, members, sequences)
        }
    }

    fn run_chunk_layer(
        &self,
        flight: &mut Flight,
        sequences: &Sequences,
        reader: Option<LayerReader>,
    ) -> Result<(), Halt> {
        let (job, model, layer) = (self.job, self.job.model, flight.layer);
        let mut watcher =
            self.watcher(sequences.rows() as f64 * model.share_of_work(layer), reader);
        watcher.tracer = job
            .input_cosines
            .then(|| Tracer::new(model, layer, sequences.rows(), &flight.traces));
        let pass = Pass::new(self.engine, sequences, &model.pager);
        let mut pass = Pass {
            squares: &mut flight.totals.squares,
            watcher: Some(&mut watcher),
            ..pass
        };
        let is_needed = layer + 1 < model.blocks.len() || job.needs_last_layer();
        let totals = &mut flight.totals.layers[layer];
        let outcome = model.blocks[layer].run(&mut pass, &mut flight.stream, is_needed);
        Halt::if_changed(model)?;
        if let Some(after) = outcome? {
            if job.similarity {
                similarity::observe(
                    model,
                    layer,
                    sequences,
                    &flight.stream.residual,
                    &after,
                    totals,
                );
            }
            flight.stream.residual = after.end;
        }
        watcher.report(1.0);
        flight.traces = watcher
            .tracer
            .map(|tracer| tracer.finish(sequences, totals))
            .unwrap_or_default();
        Ok(())
    }

    fn score(
        &self,
        flight: &mut Flight,
        members: &[usize],
        sequences: &Sequences,
    ) -> Result<(), Halt> {
        let (model, residual, totals) =
            (self.job.model, &flight.stream.residual, &mut flight.totals);
        let mut pass = Pass {
            squares: &mut totals.squares,
            ..Pass::new(self.engine, sequences, &model.pager)
        };
        let losses = model.head.record(&mut pass, residual).and_then(|()| {
            if !self.job.perplexity {
                return Ok(vec![]);
            }
            let mut scored = Scored::new(
                &model.head,
                &pass,
                residual,
                scored_rows(sequences),
                self.engine.batch_rows,
            );
            scored.predict(&mut pass)?;
            Ok(scored.means(sequences, |index| scored.predictions[index].loss()))
        });
        Halt::if_changed(model)?;
        for (&chunk, loss) in members.iter().zip(losses?) {
            totals.loss.merge(&loss);
            // Skipped chunks keep their numbers.
            totals.running_losses.resize(chunk, None);
            totals
                .running_losses
                .push(totals.loss.estimate().map(|loss| loss.mean));
        }
        self.listener
            .advance(sequences.rows() as f64 * model.share_of_work(model.blocks.len()));
        Ok(())
    }

    pub(super) fn run_probe_wave(
        &mut self,
        state: &mut State,
        set: &ProbeSet,
        count: usize,
    ) -> Result<(), Halt> {
        let (model, wave) = (
            self.job.model,
            ProbeWave::new(set, state.probes.len(), count),
        );
        let read_ahead =
            (!self.plan.is_cached).then(|| self.read_ahead(state.layer().unwrap_or(0)));
        let mut flight = match state.flight.take() {
            Some(flight) => flight,
            None => {
                let (sequences, mut coarse) = (wave.sequences_in(0), wave.coarse(HashMap::new()));
                let pass = Pass::new(self.engine, &sequences, &model.pager);
                let stream = model.embed(&mut Pass {
                    coarse: Some(&mut coarse),
                    ..pass
                });
                Halt::if_changed(model)?;
                let (traces, totals, damage) =
                    (Traces::new(), Totals::default(), coarse.damage_by_tensor);
                Flight {
                    count,
                    layer: 0,
                    stream,
                    traces,
                    totals,
                    damage,
                }
            }
        };
        // The clean rows' own squares weigh the coarsening, so a probe does not depend on the shard's chunks.
        let mut squares = Totals::empty(model).squares;
        loop {
            let layer = flight.layer;
            let reader = read_ahead
                .as_ref()
                .map(|read_ahead| read_ahead.reach_layer(layer));
            let (sequences, mut coarse) =
                (wave.sequences_in(layer), wave.coarse(flight.damage.clone()));
            flight.stream.fork(set.rows(), sequences.rows());
            let mut watcher = self.watcher(
                (sequences.rows() - set.rows()) as f64 * set.layer_work[layer],
                reader,
            );
            let pass = Pass::new(self.engine, &sequences, &model.pager);
            let mut pass = Pass {
                squares: &mut squares,
                coarse: Some(&mut coarse),
                watcher: Some(&mut watcher),
                ..pass
            };
            let outcome = match model.blocks.get(layer) {
                Some(block) => {
                    let after = block.run(&mut pass, &mut flight.stream, true);
                    Halt::if_changed(model).and(after).map(|after| {
                        after
                            .into_iter()
                            .for_each(|after| flight.stream.residual = after.end);
                    })
                }
                None => {
                    let results =
                        (model.head.record(&mut pass, &flight.stream.residual)).and_then(|()| {
                            wave.measure(&model.head, &mut pass, &flight.stream.residual)
                        });
                    Halt::if_changed(model)
                        .and(results)
                        .map(|results| state.probes.extend(results))
                }
            };
            if let Err(halt) = outcome {
                state.flight = Some(flight);
                return Err(halt);
            }
            watcher.report(1.0);
            if layer == model.blocks.len() {
                self.offer_checkpoint(state, None);
                return Ok(());
            }
            (flight.layer, flight.damage) = (layer + 1, coarse.damage_by_tensor);
            self.offer_checkpoint(state, Some(&flight));
        }
    }

    pub(super) fn read_ahead(&self, first_layer: usize) -> ReadAhead {
        ReadAhead::start(self.job.model, first_layer, self.plan.read_ahead)
    }

    fn watcher<'w>(&'w self, tokens: f64, reader: Option<LayerReader<'w>>) -> LayerWatcher<'w> {
        LayerWatcher {
            tracer: None,
            reader,
            listener: self.listener,
            tokens,
            reported: 0.0,
        }
    }

    fn offer_checkpoint(&mut self, state: &State, flight: Option<&Flight>) {
        if let Some(Err(error)) = self
            .checkpoints
            .as_mut()
            .map(|store| store.offer(self.job, state, flight))
        {
            self.listener.warn(&format!("{error:#}; the run goes on"));
        }
    }
}
