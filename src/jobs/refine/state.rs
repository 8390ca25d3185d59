//! How far refining has got, in memory and in a checkpoint. The rounded weights themselves are in the drafts.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::request::RefineRequest;
use crate::engine::{ArrayReader, DAMAGED, Snapshot, Wave};
use crate::kernels::Workspace;
use crate::model::Stream;
use crate::rounding::Outcome;

/// Each refined tensor of a file has its outcome here, under its name.
pub type Outcomes = BTreeMap<String, Outcome>;

/// Released checkpoints have these fields under these names.
#[derive(Serialize, Deserialize)]
pub struct RefineState {
    /// This many stages are finished.
    pub stages: usize,
    /// There is one for each file.
    pub outcomes: Vec<Outcomes>,
}

pub struct RefineSnapshot<'a> {
    pub state: &'a RefineState,
    /// There is none before the first stage and after the last.
    pub stream: Option<&'a Stream>,
}

impl RefineState {
    pub fn new(files: usize) -> Self {
        Self {
            stages: 0,
            outcomes: vec![Outcomes::new(); files],
        }
    }

    /// Counts the finished stages in a checkpoint.
    pub fn progress_of(content: &Value) -> f64 {
        Self::deserialize(content).map_or(0.0, |state| state.stages as f64)
    }

    pub fn restore(
        content: Value,
        mut arrays: ArrayReader,
        request: &RefineRequest,
        workspace: &Workspace,
    ) -> Result<(Self, Option<Wave<()>>)> {
        let state = Self::deserialize(content).context(DAMAGED)?;
        let stage_count = request.base.stage_count();
        ensure!(
            state.stages <= stage_count && state.outcomes.len() == request.files.len(),
            DAMAGED
        );
        let mut wave = None;
        if (1..stage_count).contains(&state.stages) {
            let sequences = request.split.sequences.clone();
            wave = Some(Wave {
                stage: state.stages,
                stream: arrays.stream(request.base, workspace, sequences.rows())?,
                sequences,
                cargo: (),
            });
        }
        ensure!(arrays.bytes_left() == 0, DAMAGED);
        Ok((state, wave))
    }
}

impl<'a> RefineSnapshot<'a> {
    pub fn of(state: &'a RefineState, wave: Option<&'a Wave<()>>) -> Self {
        let stream = wave.filter(|wave| wave.stage > 0).map(|wave| &wave.stream);
        Self { state, stream }
    }
}

impl Snapshot for RefineSnapshot<'_> {
    fn content(&self) -> Result<Value> {
        Ok(serde_json::to_value(self.state)?)
    }

    fn arrays(&self) -> Box<dyn Iterator<Item = &[u8]> + '_> {
        let matrices = self.stream.into_iter().flat_map(Stream::matrices);
        Box::new(matrices.flat_map(|matrix| matrix.bytes_by_row()))
    }
}
