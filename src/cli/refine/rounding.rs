//! The long part of `refine`, from its start or its checkpoint to drafts with all their new codes.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::destinations::Destinations;
use super::setup::RefineSetup;
use crate::cli::checkpoints::{self, REWRITTEN_MODEL};
use crate::cli::console::Console;
use crate::cli::progress::{Progress, Unit};
use crate::cli::signals::Signals;
use crate::engine::{Checkpoints, Driver, Plan, Wave};
use crate::jobs::{RefineJob, RefineRequest, RefineSnapshot, RefineState};
use crate::kernels::{Compute, Workspace};
use crate::model::Halt;

pub struct Rounding<'a> {
    request: &'a RefineRequest<'a>,
    destinations: &'a Destinations,
    pub checkpoints: Checkpoints,
    pub state: RefineState,
    wave: Option<Wave<()>>,
    /// This says how far the job has got, if it is resumed.
    pub line: Option<String>,
}

impl<'a> Rounding<'a> {
    pub fn new(setup: &'a RefineSetup, request: &'a RefineRequest<'a>) -> Self {
        let destinations = &setup.destinations;
        let checkpoints = Checkpoints::beside(
            &destinations.outputs[0][0],
            setup.identity.clone(),
            &setup.base.gguf,
            RefineState::progress_of,
            setup.args.checkpoint_interval.map(Duration::from_secs_f64),
        );
        Self {
            request,
            destinations,
            checkpoints,
            state: RefineState::new(request.files.len()),
            wave: None,
            line: None,
        }
    }

    /// Reads the checkpoint if it `resumes`, and gives warnings.
    pub fn start(
        &mut self,
        resumes: bool,
        is_dry_run: bool,
        workspace: &Workspace,
    ) -> Result<Vec<String>> {
        if !resumes {
            return Ok(checkpoints::warnings_about_kept(&self.checkpoints));
        }
        let has_drafts = self.has_drafts();
        let restore = |content, arrays| {
            let folder = self.destinations.draft_folder.display();
            ensure!(
                has_drafts,
                "the files that it belongs to are missing from {folder}, or cut short"
            );
            RefineState::restore(content, arrays, self.request, workspace)
        };
        let opened = match self.checkpoints.resume(restore) {
            Ok(Some(opened)) => opened,
            Ok(None) => return Ok(vec![]),
            Err(error) if is_dry_run => return Ok(vec![format!("a run would fail: {error:#}")]),
            Err(error) => return Err(error),
        };
        (self.state, self.wave) = opened.content;
        let layers = self.request.base.layers.len();
        self.line = Some(format!(
            "resuming from {}: {} of {layers} layers are done",
            opened.path.display(),
            self.state.stages.min(layers)
        ));
        Ok(Vec::from_iter(
            opened
                .is_model_rewritten
                .then(|| REWRITTEN_MODEL.to_owned()),
        ))
    }

    fn has_drafts(&self) -> bool {
        self.request
            .files
            .iter()
            .all(|file| file.draft.is_copy_of(file.source))
    }

    /// Copies the quantized files, unless a checkpoint relies on the copies that are there. A run that starts again
    /// writes the same bytes into those.
    pub fn prepare_drafts(&self) -> Result<()> {
        let (own, _) = self.checkpoints.stored();
        if !own.is_empty() && self.has_drafts() {
            return Ok(());
        }
        self.checkpoints.remove();
        let folder = &self.destinations.draft_folder;
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let copied = self
            .request
            .files
            .iter()
            .try_for_each(|file| file.draft.copy_from(file.source));
        copied.inspect_err(|_| self.destinations.discard_drafts())
    }

    pub fn run(&mut self, plan: &Plan, compute: Compute, console: Console) -> Result<(), Halt> {
        let mut job = RefineJob {
            request: self.request,
            state: &mut self.state,
        };
        let (done, total) = job.work();
        let progress = Progress::new(console, "refining", Unit::Tokens, done, total);
        let mut driver = Driver {
            plan,
            compute,
            monitor: &progress,
            checkpoints: Some(&mut self.checkpoints),
        };
        driver.run(&mut job, &mut self.wave)?;
        progress.finish();
        Ok(())
    }

    /// Keeps the work if it can ever be finished, and says so after the `cause`.
    pub fn give_up(
        &mut self,
        halt: &Halt,
        cause: anyhow::Error,
        signals: &Signals,
    ) -> anyhow::Error {
        match halt {
            Halt::Stopped => signals.interruption(self.keep()).into(),
            Halt::Changed(_) | Halt::Failed(_) => {
                anyhow!("{cause:#}; once that is mended, {}", self.keep())
            }
            Halt::NotFinite { .. } => {
                self.checkpoints.remove();
                self.destinations.discard_drafts();
                anyhow!("{cause:#}; nothing is written")
            }
        }
    }

    pub fn keep(&mut self) -> String {
        let snapshot = RefineSnapshot::of(&self.state, self.wave.as_ref());
        checkpoints::keep(&mut self.checkpoints, &snapshot, "--resume")
    }
}
