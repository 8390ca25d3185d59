//! How far an evaluation has got, in memory and in a checkpoint.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{EvaluationRequest, residual_width};
use crate::engine::{ArrayReader, DAMAGED, Plan, Snapshot, Wave};
use crate::kernels::{Matrix, Workspace};
use crate::model::{Halt, Sequences};
use crate::stats::Evaluation;

pub struct EvaluationState {
    /// Each run's figures, or the halt for which it was left out. A halt of the base ends the job instead.
    pub results: Vec<Result<Evaluation, Halt>>,
    /// The chunks that are going through the models. All before them are done.
    pub group: Range<usize>,
    /// The chunks that hold no answer to score, or on which the base gave NaN or infinity.
    pub skipped: BTreeSet<usize>,
    /// The last residual stream of each run that the group has been through.
    pub(super) waiting: Vec<Matrix>,
}

/// The small values of a checkpoint. Stored files have these fields under these names.
#[derive(Serialize, Deserialize)]
struct Header {
    results: Vec<Result<Evaluation, String>>,
    scored_tokens: usize,
    group: Range<usize>,
    skipped: BTreeSet<usize>,
    waiting: usize,
    /// The next stage of the unfinished wave.
    stage: Option<usize>,
}

struct EvaluationSnapshot<'a> {
    request: &'a EvaluationRequest<'a>,
    state: &'a EvaluationState,
    wave: Option<&'a Wave<()>>,
}

impl EvaluationState {
    pub fn new(request: &EvaluationRequest) -> Self {
        let positions = request.positions.unwrap_or_default();
        Self {
            results: vec![Ok(Evaluation::default()); request.runs.len()],
            group: 0..0,
            skipped: (0..positions.len())
                .filter(|&chunk| positions[chunk].is_empty())
                .collect(),
            waiting: vec![],
        }
    }

    /// Tokens with a result so far, in every run that has not been left out.
    pub fn scored_tokens(&self) -> usize {
        self.results[0]
            .as_ref()
            .map_or(0, Evaluation::scored_tokens)
    }

    /// The work that is done and all of it, in tokens through one model.
    pub fn work(&self, request: &EvaluationRequest, wave: Option<&Wave<()>>) -> (f64, f64) {
        let total = Self::new(request).work_left(request, None);
        (total - self.work_left(request, wave), total)
    }

    pub(super) fn work_left(&self, request: &EvaluationRequest, wave: Option<&Wave<()>>) -> f64 {
        let chunks = self.not_skipped(self.group.start..request.chunks.len());
        let tokens: usize = chunks.map(|chunk| request.chunks[chunk].len()).sum();
        let waiting: usize = self.waiting.iter().map(Matrix::rows).sum();
        let in_wave = wave.map_or(0.0, |wave| {
            let shares = request.runs[self.next_run()].model.shares_of_work();
            wave.stream.rows() as f64 * shares[..wave.stage].iter().sum::<f64>()
        });
        (tokens * self.running().len() - waiting) as f64 - in_wave
    }

    /// Indices of the runs that have not been left out.
    pub(super) fn running(&self) -> Vec<usize> {
        (0..self.results.len())
            .filter(|&index| self.results[index].is_ok())
            .collect()
    }

    /// The index of the first run that the group has not been through.
    pub(super) fn next_run(&self) -> usize {
        self.running()[self.waiting.len()]
    }

    pub(super) fn is_last_run(&self) -> bool {
        self.waiting.len() + 1 == self.running().len()
    }

    /// The chunk of each of the group's sequences.
    pub(super) fn members(&self) -> Vec<usize> {
        self.not_skipped(self.group.clone()).collect()
    }

    pub(super) fn sequences(&self, request: &EvaluationRequest) -> Sequences {
        Sequences::new(self.members().iter().map(|&chunk| &request.chunks[chunk]))
    }

    fn not_skipped(&self, chunks: Range<usize>) -> impl Iterator<Item = usize> {
        chunks.filter(|chunk| !self.skipped.contains(chunk))
    }

    pub fn snapshot<'a>(
        &'a self,
        request: &'a EvaluationRequest,
        wave: Option<&'a Wave<()>>,
    ) -> impl Snapshot + 'a {
        EvaluationSnapshot {
            request,
            state: self,
            wave,
        }
    }

    /// Counts a checkpoint's finished chunks, and the share of the runs that its group has been through.
    pub fn progress_of(content: &Value) -> f64 {
        Header::deserialize(content).map_or(0.0, |header| {
            let in_wave = header
                .stage
                .map_or(0.0, |stage| 1.0 - 1.0 / (stage as f64 + 1.0));
            let share = (header.waiting as f64 + in_wave) / header.results.len() as f64;
            header.group.start as f64 + header.group.len() as f64 * share
        })
    }

    /// Reads a checkpoint. A group that does not fit in the plan's memory starts again.
    pub fn restore(
        content: Value,
        mut arrays: ArrayReader,
        request: &EvaluationRequest,
        workspace: &Workspace,
        plan: &Plan,
    ) -> Result<(Self, Option<Wave<()>>)> {
        let header = Header::deserialize(content).context(DAMAGED)?;
        let results = header.results.into_iter();
        let mut state = Self {
            results: results.map(|result| result.map_err(Halt::Failed)).collect(),
            group: header.group,
            skipped: header.skipped,
            waiting: vec![],
        };
        let running = state.running();
        ensure!(
            state.results.len() == request.runs.len()
                && state.results[0].is_ok()
                && request.chunks.get(state.group.clone()).is_some()
                && state
                    .skipped
                    .iter()
                    .all(|&chunk| chunk < request.chunks.len())
                && header.waiting < running.len()
                && header.scored_tokens as u64 <= arrays.bytes_left(),
            DAMAGED
        );
        for result in state.results.iter_mut().flatten() {
            result.divergences = vec![0.0; header.scored_tokens];
            arrays.fill(&mut result.divergences)?;
        }

        let sequences = state.sequences(request);
        let rows = sequences.rows();
        if rows > plan.max_rows || rows == 0 {
            return Ok((state, None));
        }
        for &index in &running[..header.waiting] {
            let width = residual_width(request.runs[index].model);
            state.waiting.push(arrays.matrix(workspace, rows, width)?);
        }
        let model = request.runs[state.next_run()].model;
        let mut wave = None;
        if let Some(stage) = header.stage {
            ensure!(stage < model.stage_count(), DAMAGED);
            wave = Some(Wave {
                stage,
                stream: arrays.stream(model, workspace, rows)?,
                sequences,
                payload: (),
            });
        }
        ensure!(arrays.bytes_left() == 0, DAMAGED);
        Ok((state, wave))
    }
}

impl Snapshot for EvaluationSnapshot<'_> {
    fn content(&self) -> Result<Value> {
        let state = self.state;
        let results = state.results.iter().cloned();
        Ok(serde_json::to_value(Header {
            results: results
                .map(|result| result.map_err(|halt| self.request.describe(&halt)))
                .collect(),
            scored_tokens: state.scored_tokens(),
            group: state.group.clone(),
            skipped: state.skipped.clone(),
            waiting: state.waiting.len(),
            stage: self.wave.map(|wave| wave.stage),
        })?)
    }

    /// Each run's divergences come first, then the waiting residual streams, and then the wave's stream.
    fn arrays(&self) -> Box<dyn Iterator<Item = &[u8]> + '_> {
        let results = self.state.results.iter().flatten();
        let divergences = results.map(|result| bytemuck::cast_slice(&result.divergences));
        let stream = self
            .wave
            .into_iter()
            .flat_map(|wave| wave.stream.matrices());
        let matrices = self.state.waiting.iter().chain(stream);
        Box::new(divergences.chain(matrices.flat_map(Matrix::bytes_by_row)))
    }
}
