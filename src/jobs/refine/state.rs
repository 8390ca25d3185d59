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
use crate::stats::RunResult;

/// The base's stream, with that of each file that follows it as the payload.
pub type RefineWave = Wave<Vec<Stream>>;

/// The outcome of each refined tensor of a file, by its name.
pub type Outcomes = BTreeMap<String, Outcome>;

/// Released checkpoints have these fields under these names.
#[derive(Serialize, Deserialize)]
pub struct RefineState {
    /// Finished stages.
    pub stages: usize,
    /// Each file's outcomes.
    pub outcomes: Vec<Outcomes>,
    /// The cause for each file that has been given up, by its position.
    #[serde(default)]
    pub failures: BTreeMap<usize, String>,
    /// The verdict on each other file that has been judged, by its position.
    #[serde(default)]
    pub verdicts: BTreeMap<usize, Verdict>,
}

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    /// The quantized file's mean KL divergence from the base, on the chunks of the check.
    pub before: f64,
    /// The same for the output.
    pub after: f64,
    pub kept: Kept,
    /// The output's fingerprint, by which a resumed run knows a file that is published already.
    pub fingerprint: String,
    /// For `quantize`, all figures of the base, of the output, and of the output with 8-bit activations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub figures: Option<[RunResult; 3]>,
}

/// Which of the new codes an output has.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    All,
    AllButEmbedding,
    Nothing,
}

pub struct RefineSnapshot<'a> {
    pub state: &'a RefineState,
    /// `None` before the first stage and after the last.
    wave: Option<&'a RefineWave>,
}

impl RefineState {
    pub fn new(files: usize) -> Self {
        Self {
            stages: 0,
            outcomes: vec![Outcomes::new(); files],
            failures: BTreeMap::new(),
            verdicts: BTreeMap::new(),
        }
    }

    pub fn have_all_failed(&self) -> bool {
        self.failures.len() == self.outcomes.len()
    }

    /// Lists the files that have neither failed nor been judged. No draft is changed or moved until there is none.
    pub fn pending_files(&self) -> Vec<usize> {
        let is_pending =
            |file: &usize| !self.failures.contains_key(file) && !self.verdicts.contains_key(file);
        (0..self.outcomes.len()).filter(is_pending).collect()
    }

    /// Whether the drafts are there that the rest of the job needs.
    pub fn has_drafts(&self, request: &RefineRequest) -> bool {
        let is_publishing = self.pending_files().is_empty();
        request
            .files
            .iter()
            .enumerate()
            .all(|(index, file)| match is_publishing {
                true => {
                    self.failures.contains_key(&index)
                        || file.draft.is_copy_or_published(file.source())
                }
                false => file.draft.is_copy_of(file.source()),
            })
    }

    /// Counts the finished stages and the finished files in a checkpoint.
    pub fn progress_of(content: &Value) -> f64 {
        Self::deserialize(content).map_or(0.0, |state| {
            (state.stages + state.failures.len() + state.verdicts.len()) as f64
        })
    }

    pub fn restore(
        content: Value,
        mut arrays: ArrayReader,
        request: &RefineRequest,
        workspace: &Workspace,
    ) -> Result<(Self, Option<RefineWave>)> {
        let state = Self::deserialize(content).context(DAMAGED)?;
        let stage_count = request.base.stage_count();
        ensure!(
            state.stages <= stage_count && state.outcomes.len() == request.files.len(),
            DAMAGED
        );
        let mut finished = state.failures.keys().chain(state.verdicts.keys());
        ensure!(finished.all(|&file| file < request.files.len()), DAMAGED);
        let mut wave = None;
        if (1..stage_count).contains(&state.stages) && !state.have_all_failed() {
            let sequences = request.split.sequences.clone();
            let mut read = || arrays.stream(request.base, workspace, sequences.rows());
            let followers = request.files.iter().filter(|_| request.has_followers());
            wave = Some(Wave {
                stage: state.stages,
                stream: read()?,
                payload: followers.map(|_| read()).collect::<Result<_>>()?,
                sequences,
            });
        }
        ensure!(arrays.bytes_left() == 0, DAMAGED);
        Ok((state, wave))
    }
}

impl<'a> RefineSnapshot<'a> {
    pub fn of(state: &'a RefineState, wave: Option<&'a RefineWave>) -> Self {
        let wave = wave.filter(|wave| wave.stage > 0);
        Self { state, wave }
    }
}

impl Snapshot for RefineSnapshot<'_> {
    fn content(&self) -> Result<Value> {
        Ok(serde_json::to_value(self.state)?)
    }

    fn arrays(&self) -> Box<dyn Iterator<Item = &[u8]> + '_> {
        let streams = self
            .wave
            .iter()
            .flat_map(|wave| [&wave.stream].into_iter().chain(&wave.payload));
        let matrices = streams.flat_map(Stream::matrices);
        Box::new(matrices.flat_map(|matrix| matrix.bytes_by_row()))
    }
}
