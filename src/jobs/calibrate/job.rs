//! Takes wave after wave of chunks, and saves what it can when one meets NaN or infinity.
//!
//! A wave adds all its chunks to the sums of a layer before it starts the next. So the good chunks of a spoilt
//! wave can only be kept by running them again without the bad ones.

use super::balancing::Balances;
use super::stage;
use crate::engine::{Job, Plan, Snapshot, Step, Wave};
use crate::jobs::checkpoint::StateSnapshot;
use crate::jobs::request::Request;
use crate::jobs::state::{ChunkPayload, Findings};
use crate::model::{AsStored, Halt, Model, Stage, Viewpoint};
use crate::stats::Totals;

pub trait Listener {
    /// A wave of chunks has been added to the totals.
    fn wave_done(&mut self, totals: &Totals);
    fn setback(&self, setback: Setback);
}

/// NaN or infinity has spoilt a wave, and the run goes on. The halt's sequence is a chunk of the request.
pub enum Setback<'a> {
    ChunkSkipped(&'a Halt),
    /// The run ends at this chunk, after the chunks before it in its wave have been run again.
    LastChunksRepeated(&'a Halt),
}

/// After NaN or infinity, the findings hold all chunks before the bad one, and the halt names that chunk.
pub struct CalibrationJob<'a> {
    request: Request<'a>,
    plan: &'a Plan,
    findings: &'a mut Findings,
    listener: &'a mut dyn Listener,
    balances: Option<Balances<'a>>,
    /// The chunk before which the job ends.
    end: usize,
    /// The halt that the job ends with, if that chunk is a bad one.
    failure: Option<Halt>,
    /// Stages run in vain since the last finished wave.
    lost_stages: usize,
}

impl<'a> CalibrationJob<'a> {
    pub fn new(
        request: Request<'a>,
        plan: &'a Plan,
        findings: &'a mut Findings,
        listener: &'a mut dyn Listener,
    ) -> Self {
        Self {
            request,
            plan,
            findings,
            listener,
            balances: None,
            end: request.chunks.len(),
            failure: None,
            lost_stages: 0,
        }
    }

    /// Lets the layers and the head multiply in 8 bits, if that is the arithmetic.
    pub fn balanced(self, balances: Option<Balances<'a>>) -> Self {
        Self { balances, ..self }
    }

    fn skip(&mut self, chunk: usize, halt: &Halt) {
        self.findings.totals.skipped.insert(chunk);
        self.listener.setback(Setback::ChunkSkipped(halt));
    }

    /// A scout goes on with zeros in place of the bad chunks.
    fn clear_skipped(&self, wave: &mut Wave<ChunkPayload>) {
        for (chunk, rows) in wave.payload.members.iter().zip(&wave.sequences.ranges) {
            if self.findings.totals.skipped.contains(chunk) {
                for matrix in wave.stream.matrices_mut() {
                    matrix.update(rows.clone(), |_, row| row.fill(0.0));
                }
            }
        }
    }
}

impl<'a> Job<'a> for CalibrationJob<'a> {
    type Payload = ChunkPayload;

    fn model(&self) -> &'a Model {
        self.request.model
    }

    fn next_wave(&mut self, step: Step) -> Result<Option<Wave<ChunkPayload>>, Halt> {
        let totals = &mut self.findings.totals;
        while totals.chunks < self.end {
            let chunks = self
                .plan
                .wave(&self.request.chunks[..self.end], totals.chunks);
            if totals.not_skipped(chunks.clone()).next().is_some() {
                let payload = ChunkPayload::new(chunks, totals.clone());
                let sequences = payload.sequences(&self.request);
                if let Some(balances) = &mut self.balances {
                    balances.begin_wave(&sequences, totals.has_chunks());
                }
                return Wave::new(step, sequences, payload).map(Some);
            }
            totals.chunks = chunks.end;
            self.listener.wave_done(totals);
        }
        self.failure.take().map_or(Ok(None), Err)
    }

    fn run_stage(
        &mut self,
        wave: &mut Wave<ChunkPayload>,
        stage: Stage,
        step: Step,
    ) -> Result<(), Halt> {
        if wave.payload.is_scout {
            self.clear_skipped(wave);
        }
        let viewpoint: &dyn Viewpoint = match &self.balances {
            Some(balances) => balances,
            None => &AsStored,
        };
        match stage {
            Stage::Layer(layer) => stage::run_layer(&self.request, wave, layer, viewpoint, step),
            Stage::Prediction(layer) => stage::run_prediction(&self.request, wave, layer, step),
            Stage::Head(head) => stage::run_head(&self.request, wave, head, viewpoint, step),
        }
    }

    fn finish_wave(&mut self, wave: Wave<ChunkPayload>) {
        let Wave {
            stream, payload, ..
        } = wave;
        if payload.is_scout {
            return;
        }
        // The listener may save an imatrix, which needs the memory.
        drop((stream, payload.traces));
        self.findings.totals = Totals {
            chunks: payload.chunks.end,
            ..payload.totals
        };
        self.lost_stages = 0;
        self.listener.wave_done(&self.findings.totals);
    }

    fn recover(
        &mut self,
        unfinished: &mut Option<Wave<ChunkPayload>>,
        halt: Halt,
    ) -> Result<f64, Halt> {
        let Some(mut wave) = unfinished.take() else {
            return Err(halt);
        };
        let halt = halt.renumbered(|sequence| wave.payload.members[sequence]);
        let Halt::NotFinite {
            in_weights,
            sequence: chunk,
            ..
        } = halt
        else {
            // The wave is kept for a checkpoint, unless its sums are of no use.
            *unfinished = Some(wave).filter(|wave| !wave.payload.is_scout);
            return Err(halt);
        };
        // Bad weights are no fault of a chunk, and would spoil every chunk that meets them.
        let is_skippable = self.request.skips_bad_chunks && !in_weights;
        if is_skippable && !self.findings.totals.skipped.contains(&chunk) {
            self.skip(chunk, &halt);
            // Starting again is cheapest for a few bad chunks. Once that has cost a whole pass, one more
            // pass as a scout finds all the others.
            self.lost_stages += wave.stage + 1;
            if self.lost_stages >= self.model().stage_count() {
                wave.payload.is_scout = true;
                *unfinished = Some(wave);
            }
        } else if !wave.payload.is_scout {
            if wave.payload.members[0] < chunk {
                self.listener.setback(Setback::LastChunksRepeated(&halt));
            }
            self.end = chunk;
            self.failure = Some(halt);
        }
        // What a scout's zeros do not cure is left to the next try of the wave.
        Ok(self
            .findings
            .chunk_work_left(&self.request, self.end, unfinished.as_ref()))
    }

    fn snapshot<'s>(
        &'s self,
        wave: Option<&'s Wave<ChunkPayload>>,
    ) -> Option<Box<dyn Snapshot + 's>> {
        let is_scouting = wave.is_some_and(|wave| wave.payload.is_scout);
        let is_finished = self.findings.is_probing(&self.request) && self.request.probes.is_none();
        if is_scouting || is_finished {
            return None;
        }
        Some(Box::new(StateSnapshot {
            model: self.model(),
            findings: self.findings,
            chunk_wave: wave,
            probe_wave: None,
        }))
    }
}
