//! The long part of `refine`, from its start or its checkpoint to the published files.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::setup::RefineSetup;
use crate::atomic::Claims;
use crate::cli::checkpoints::{self, REWRITTEN_MODEL};
use crate::cli::console::{self, Console};
use crate::cli::inputs::describe_halt;
use crate::cli::outputs::FileKind;
use crate::cli::progress::{Progress, Unit};
use crate::cli::signals::Signals;
use crate::engine::{Checkpoints, Driver, Plan, Wave};
use crate::jobs::{
    self, Judge, Kept, NoVerdict, RefineJob, RefineRequest, RefineSnapshot, RefineState,
};
use crate::kernels::{Compute, Workspace};
use crate::model::Halt;
use crate::report::write_refinement;

pub struct RefineWork<'a> {
    setup: &'a RefineSetup<'a>,
    request: &'a RefineRequest<'a>,
    checkpoints: Checkpoints,
    state: RefineState,
    wave: Option<Wave<()>>,
    /// How far the job has got, if it is resumed.
    pub line: Option<String>,
}

impl<'a> RefineWork<'a> {
    pub fn new(setup: &'a RefineSetup, request: &'a RefineRequest<'a>) -> Self {
        let checkpoints = Checkpoints::beside(
            setup.destinations.first_output(),
            setup.identity.clone(),
            &setup.base.gguf,
            RefineState::progress_of,
            setup.args.checkpoint_interval.map(Duration::from_secs_f64),
        );
        Self {
            setup,
            request,
            checkpoints,
            state: RefineState::new(request.files.len()),
            wave: None,
            line: None,
        }
    }

    /// Reads the checkpoint under `--resume`, and gives warnings.
    pub fn start(&mut self, workspace: &Workspace) -> Result<Vec<String>> {
        let args = self.setup.args;
        if !args.resume {
            return Ok(checkpoints::warnings_about_kept(&self.checkpoints));
        }
        let restore = |content, arrays| {
            let (state, wave) = RefineState::restore(content, arrays, self.request, workspace)?;
            ensure!(
                state.has_drafts(self.request),
                "the files that it belongs to are missing from {}, or cut short",
                self.setup.destinations.draft_folder.display()
            );
            Ok((state, wave))
        };
        let opened = match self.checkpoints.resume(restore) {
            Ok(Some(opened)) => opened,
            Ok(None) => return Ok(vec![]),
            Err(error) if args.dry_run => return Ok(vec![format!("a run would fail: {error:#}")]),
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

    /// Refuses to replace anything but earlier results, and the shards that this job has published.
    pub fn check_outputs(&self) -> Result<()> {
        for (index, file) in self.request.files.iter().enumerate() {
            if self.state.failures.contains_key(&index) {
                continue;
            }
            let is_earlier_result = file.has_earlier_result(&self.request.base.gguf);
            for (draft, output) in file.draft.paths.iter().zip(&file.draft.outputs) {
                let is_published = self.state.verdicts.contains_key(&index) && !draft.exists();
                let replace = self.setup.args.replace;
                replace.check(output, FileKind::Model, || {
                    is_earlier_result || is_published
                })?;
            }
        }
        Ok(())
    }

    /// Copies the quantized files, unless a checkpoint relies on the copies that are there. A run that starts again
    /// writes the same bytes into those.
    pub fn prepare_drafts(&self, claims: &Claims) -> Result<()> {
        let destinations = &self.setup.destinations;
        for folder in destinations.remove_abandoned_drafts(claims) {
            console::warn(&format!(
                "{} holds the drafts of another job, and is kept; if you have given that job up, remove it",
                folder.display()
            ));
        }
        let (own, _) = self.checkpoints.stored();
        if !own.is_empty() && self.state.has_drafts(self.request) {
            return Ok(());
        }
        // A checkpoint that stayed would take the plain copies for its work.
        self.checkpoints.remove()?;
        destinations.start_drafts(self.request.files.iter().map(|file| file.source()))
    }

    pub fn round(&mut self, plan: &Plan, compute: Compute, console: Console) -> Result<(), Halt> {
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

    /// Gives every file a verdict or a failure.
    pub fn judge(&mut self, judge: &Judge, console: Console) -> Result<(), Halt> {
        for file in self.state.pending_files() {
            let progress = Progress::new(console, "judging", Unit::Tokens, 0.0, judge.work(file));
            match judge.run(file, &progress) {
                Ok(verdict) => drop(self.state.verdicts.insert(file, verdict)),
                Err(NoVerdict::BadFile(halt)) => {
                    let cause = describe_halt(&halt, |_| "a held-out chunk".into());
                    self.state.failures.insert(file, cause.to_string());
                }
                Err(NoVerdict::Halted(halt)) => return Err(halt),
            }
            progress.finish();
        }
        Ok(())
    }

    /// The verdicts are saved first, because a draft cannot be judged again once it has been changed or moved.
    pub fn publish(&mut self) -> Result<()> {
        self.checkpoints
            .save(&RefineSnapshot::of(&self.state, None))?;
        self.check_outputs()?;
        for (&index, verdict) in &self.state.verdicts {
            let file = &self.request.files[index];
            jobs::publish(
                self.request.base,
                file,
                &self.state.outcomes[index],
                verdict,
            )?;
        }
        Ok(())
    }

    /// Prints the summaries and clears up. It fails if a file was given up.
    pub fn finish(self, out: &mut dyn Write) -> Result<()> {
        let name = |file: usize| self.request.files[file].source().path().display();
        for (place, (&file, verdict)) in self.state.verdicts.iter().enumerate() {
            if verdict.kept == Kept::Nothing {
                console::warn(&format!(
                    "new codes did not bring {} nearer to the base, so its output is a plain copy",
                    name(file)
                ));
            }
            if place > 0 {
                writeln!(out)?;
            }
            write_refinement(self.request, file, &self.state.outcomes[file], verdict, out)?;
        }
        out.flush()?;
        self.discard()?;
        let failures = self.state.failures.iter();
        let causes: Vec<_> = failures
            .map(|(&file, cause)| format!("{} has no output: {cause}", name(file)))
            .collect();
        ensure!(causes.is_empty(), causes.join("; "));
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
            Halt::Changed(_) => anyhow!("{cause:#}; once the file is as it was, {}", self.keep()),
            Halt::Failed(_) => anyhow!("{cause:#}; once that is mended, {}", self.keep()),
            // Only the base's NaN ends the job, and another base or text is another job.
            Halt::NotFinite { .. } => {
                let _ = self.discard();
                let base = self.request.base.gguf.path().display();
                anyhow!("cannot use {base}: {cause:#}; nothing is written")
            }
        }
    }

    pub fn keep(&mut self) -> String {
        let snapshot = RefineSnapshot::of(&self.state, self.wave.as_ref());
        checkpoints::keep(&mut self.checkpoints, &snapshot, "--resume")
    }

    fn discard(&self) -> Result<()> {
        self.setup.destinations.discard_drafts();
        self.checkpoints.remove()
    }
}
