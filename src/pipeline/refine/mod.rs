//! `refine`: rounds the files again, judges them, and only then gives them their names.

mod screening;
mod setup;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use self::screening::Screening;
use self::setup::Setup;
pub(super) use self::setup::Sources;
use super::outputs::{FileKind, Replace};
use super::running::{Phase, Runner};
use super::{Pipeline, Settings, console};
use crate::atomic;
use crate::engine::{Checkpoints, StoredCheckpoint, describe_halt};
use crate::jobs::{
    self, Judge, Kept, NoVerdict, RefineJob, RefineRequest, RefineSnapshot, RefineState, RefineWave,
};
use crate::kernels::Spill;
use crate::model::Halt;
use crate::report::write_refinement;

/// What `refine` is given besides the [`Settings`].
pub struct Refining<'a> {
    pub quants: &'a [PathBuf],
    /// The refined file or, for several, their folder.
    pub output: &'a Path,
}

/// The job from its start or its checkpoint to the published files.
struct Work<'a> {
    setup: &'a Setup<'a>,
    request: RefineRequest<'a>,
    state: RefineState,
    wave: Option<RefineWave>,
    screening: Screening,
}

pub fn refine(settings: &Settings, job: &Refining, out: &mut dyn Write) -> Result<()> {
    let (mut pipeline, inputs) = Pipeline::open(settings)?;
    let sources = Sources::load(&mut pipeline, inputs, job)?;
    run(&mut pipeline, &sources, out, print_summaries)
}

fn print_summaries(
    request: &RefineRequest,
    state: &RefineState,
    out: &mut dyn Write,
) -> Result<()> {
    for (place, (&file, verdict)) in state.verdicts.iter().enumerate() {
        if verdict.kept == Kept::Nothing {
            console::warn(&format!(
                "new codes did not bring {} nearer to the base, so its output is a plain copy",
                request.files[file].source().path().display()
            ));
        }
        if place > 0 {
            writeln!(out)?;
        }
        write_refinement(request, file, &state.outcomes[file], verdict, out)?;
    }
    Ok(out.flush()?)
}

/// Rounds, judges and publishes the files. The checkpoint stays until `conclude` has dealt with the verdicts.
pub(super) fn run(
    pipeline: &mut Pipeline,
    sources: &Sources,
    out: &mut dyn Write,
    conclude: impl FnOnce(&RefineRequest, &RefineState, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let settings = pipeline.settings;
    let mut setup = Setup::new(pipeline, sources, &BTreeSet::new())?;
    let mut plans = setup.plan(pipeline)?;
    if !settings.is_dry_run {
        setup.destinations.lock(&mut pipeline.guard)?;
    }
    let mut screening = Screening::default();
    if settings.skips_bad_chunks {
        if StoredCheckpoint::all_beside(setup.destinations.first_output()).is_empty() {
            // A refusal should not have to wait for the screening.
            Work::new(&setup, Screening::default()).check_outputs(settings.replace)?;
        }
        screening = screening::screen(pipeline, sources)?;
        setup = Setup::new(pipeline, sources, &screening.bad_chunks)?;
        plans = setup.plan(pipeline)?;
    }
    let [mut rounding, judging] = plans.map(|plan| Phase::new(plan, [&sources.base]));
    if rounding.plan.spilled_bytes > 0 {
        let folder = atomic::folder_of(&setup.destinations.draft_folder);
        let spill = Spill::new(folder.to_owned(), rounding.plan.threads);
        rounding
            .workspace
            .spill_to(spill, rounding.plan.spilled_bytes);
    }
    let mut work = Work::new(&setup, screening);
    work.resume(pipeline, &rounding)?;
    work.check_outputs(settings.replace)?;

    pipeline.warnings.extend(setup.warnings());
    // `quantize` has given its own plan.
    let lines = match work.request.follows {
        true => vec![],
        false => setup.describe(pipeline, [&rounding.plan, &judging.plan]),
    };
    pipeline.announce(&rounding.plan, lines, out)?;
    if settings.is_dry_run {
        return Ok(());
    }

    work.prepare_drafts(pipeline)?;
    if let Err(halt) = pipeline.run(&rounding, |runner| work.round(runner)) {
        let halt = halt.renumbered(|sequence| setup.split.order[sequence]);
        return Err(work.give_up(pipeline, &halt, screening::describe(sources, &halt)));
    }
    if let Err(halt) = pipeline.run(&judging, |runner| work.judge(runner)) {
        return Err(work.give_up(pipeline, &halt, describe_in_check(&halt)));
    }
    if let Err(error) = work.publish(pipeline) {
        let cause = format!("{error:#}");
        return Err(work.give_up(pipeline, &Halt::failed(error), cause));
    }
    conclude(&work.request, &work.state, out)?;
    work.finish(pipeline)
}

fn describe_in_check(halt: &Halt) -> String {
    describe_halt(halt, |_| "a held-out chunk".into())
}

impl<'a> Work<'a> {
    fn new(setup: &'a Setup, screening: Screening) -> Self {
        let request = setup.request();
        Self {
            setup,
            state: RefineState::new(request.files.len()),
            request,
            wave: None,
            screening,
        }
    }

    fn resume(&mut self, pipeline: &mut Pipeline, phase: &Phase) -> Result<()> {
        let Setup {
            destinations,
            identity,
            ..
        } = self.setup;
        let request = &self.request;
        pipeline.keep_checkpoints(
            destinations.first_output(),
            identity.clone(),
            request.base,
            RefineState::progress_of,
        );
        let restore = |content, arrays| {
            let (state, wave) = RefineState::restore(content, arrays, request, &phase.workspace)?;
            ensure!(
                state.has_drafts(request),
                "the files that it belongs to are missing from {}, or cut short",
                destinations.draft_folder.display()
            );
            Ok((state, wave))
        };
        let layers = request.base.layers.len();
        let restored = pipeline.resume(restore, |(state, _)| {
            format!("{} of {layers} layers are done", state.stages.min(layers))
        })?;
        if let Some(restored) = restored {
            (self.state, self.wave) = restored;
        }
        Ok(())
    }

    /// Refuses to replace anything but earlier results, and the shards that this job has published.
    fn check_outputs(&self, replace: Replace) -> Result<()> {
        for (index, file) in self.request.files.iter().enumerate() {
            if self.state.failures.contains_key(&index) {
                continue;
            }
            let is_earlier_result = file.has_earlier_result(&self.request.base.gguf);
            for (draft, output) in file.draft.paths.iter().zip(&file.draft.outputs) {
                let is_published = self.state.verdicts.contains_key(&index) && !draft.exists();
                replace.check(output, FileKind::Model, || {
                    is_earlier_result || is_published
                })?;
            }
        }
        Ok(())
    }

    /// Copies the quantized files, unless a checkpoint relies on the copies that are there. A run that starts again
    /// writes the same bytes into those.
    fn prepare_drafts(&self, pipeline: &Pipeline) -> Result<()> {
        let destinations = &self.setup.destinations;
        for folder in destinations.remove_abandoned_drafts(&pipeline.guard) {
            console::warn(&format!(
                "{} holds the drafts of another job, and is kept; if you have given that job up, remove it",
                folder.display()
            ));
        }
        let has_checkpoint = pipeline
            .checkpoints
            .iter()
            .any(|it| !it.stored().0.is_empty());
        if has_checkpoint && self.state.has_drafts(&self.request) {
            return Ok(());
        }
        // A checkpoint that stayed would take the plain copies for its work.
        pipeline.remove_checkpoints()?;
        destinations.start_drafts(self.request.files.iter().map(|file| file.source()))
    }

    fn round(&mut self, runner: &mut Runner) -> Result<(), Halt> {
        let drafts = self.setup.followers().map_err(Halt::failed)?;
        runner
            .plan
            .limit_pages(&Vec::from_iter(drafts.iter().chain([self.request.base])));
        let label = if self.request.follows {
            "rounding"
        } else {
            "refining"
        };
        let mut job = RefineJob {
            drafts: &drafts,
            request: &self.request,
            state: &mut self.state,
        };
        let progress = runner.progress(label, job.work());
        runner.drive(&mut job, &mut self.wave, &progress)?;
        progress.finish();
        Ok(())
    }

    /// Gives every file a verdict or a failure.
    fn judge(&mut self, runner: &Runner) -> Result<(), Halt> {
        let judge = Judge {
            request: &self.request,
            plan: runner.plan,
            compute: runner.compute,
        };
        for file in self.state.pending_files() {
            let progress = runner.progress("judging", (0.0, judge.work(file)));
            match judge.run(file, &progress) {
                Ok(verdict) => drop(self.state.verdicts.insert(file, verdict)),
                Err(NoVerdict::BadFile(halt)) => {
                    drop(self.state.failures.insert(file, describe_in_check(&halt)))
                }
                Err(NoVerdict::Halted(halt)) => return Err(halt),
            }
            progress.finish();
        }
        Ok(())
    }

    /// The verdicts are saved first, because a draft cannot be judged again once it has been changed or moved.
    fn publish(&self, pipeline: &mut Pipeline) -> Result<()> {
        pipeline.save_checkpoint(&RefineSnapshot::of(&self.state, None))?;
        self.check_outputs(pipeline.settings.replace)?;
        for (&index, verdict) in &self.state.verdicts {
            let file = &self.request.files[index];
            jobs::publish(&self.request, file, &self.state.outcomes[index], verdict)?;
        }
        Ok(())
    }

    /// Clears up. It fails if a file was given up.
    fn finish(self, pipeline: &Pipeline) -> Result<()> {
        let name = |file: usize| self.request.files[file].source().path().display();
        self.discard(pipeline)?;
        let failures = self.state.failures.iter();
        let causes: Vec<_> = failures
            .map(|(&file, cause)| format!("{} has no output: {cause}", name(file)))
            .collect();
        ensure!(causes.is_empty(), causes.join("; "));
        Ok(())
    }

    /// Keeps the work if it can ever be finished, and says so after the `cause`.
    fn give_up(&self, pipeline: &mut Pipeline, halt: &Halt, cause: String) -> anyhow::Error {
        if let Halt::NotFinite { .. } = halt {
            // Only the base's NaN ends the job, and another base or other chunks are another job.
            let _ = self.discard(pipeline);
            let base = self.request.base.gguf.path().display();
            let cause = format!("cannot use {base}: {cause}; nothing is written");
            return match pipeline.settings.skips_bad_chunks {
                true => anyhow!(cause),
                false => pipeline.give_up(halt, cause, None),
            };
        }
        let snapshot = RefineSnapshot::of(&self.state, self.wave.as_ref());
        pipeline.give_up(halt, cause, Some(&snapshot))
    }

    fn discard(&self, pipeline: &Pipeline) -> Result<()> {
        self.setup.destinations.discard_drafts();
        pipeline.remove_checkpoints()?;
        self.screening
            .checkpoints
            .iter()
            .try_for_each(Checkpoints::remove)
    }
}
