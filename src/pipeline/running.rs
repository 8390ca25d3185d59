//! Plans a job, resumes it, drives it, and keeps its work if it halts.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use rayon::{ThreadBuilder, ThreadPoolBuilder};
use serde_json::Value;

use super::console::Console;
use super::progress::{Progress, Unit};
use super::{Interrupted, Pipeline};
use crate::engine::{
    ArrayReader, Checkpoints, Driver, Identity, Job, Memory, Needs, Plan, PlanOptions, Snapshot,
    StoredCheckpoint, UNSET, Wave, allowed_cpus,
};
use crate::gguf::Gguf;
use crate::imatrix::{chunks_fingerprint, model_fingerprint};
use crate::kernels::{Compute, Workspace};
use crate::model::{Halt, Model, RopeOverrides};
use crate::system;
use crate::text::Corpus;

/// The key of the chunks' fingerprint in a checkpoint's identity.
pub const CHUNKS_IN_IDENTITY: &str = "text or choice of chunks";
pub const PRECISION_IN_IDENTITY: &str = "precision";
pub const ROPE_IN_IDENTITY: &str = "RoPE setting";

/// One job of a command, with the memory that it gets.
pub struct Phase<'a> {
    pub plan: Plan,
    pub workspace: Workspace,
    /// The models that are read, which share the plan's resident pages.
    models: Vec<&'a Model>,
}

impl<'a> Phase<'a> {
    pub fn new(plan: Plan, models: impl IntoIterator<Item = &'a Model>) -> Self {
        Self {
            workspace: plan.workspace(),
            plan,
            models: models.into_iter().collect(),
        }
    }
}

/// What a job has while its phase runs.
pub struct Runner<'a> {
    pub plan: &'a Plan,
    pub compute: Compute<'a>,
    pub console: Console,
    checkpoints: Option<&'a mut Checkpoints>,
}

impl Runner<'_> {
    /// Starts a progress bar. The work that is done and all of it are in tokens through the whole model.
    pub fn progress(&self, label: &str, (done, total): (f64, f64)) -> Progress {
        Progress::new(self.console, label, Unit::Tokens, done, total)
    }

    /// The same for work that has no tokens.
    pub fn progress_in_shares(&self, label: &str, total: f64) -> Progress {
        Progress::new(self.console, label, Unit::Shares, 0.0, total)
    }

    /// Runs the job to its end, from the unfinished `wave` if there is one.
    pub fn drive<'model, J: Job<'model>>(
        &mut self,
        job: &mut J,
        wave: &mut Option<Wave<J::Payload>>,
        progress: &Progress,
    ) -> Result<(), Halt> {
        let mut driver = Driver {
            plan: self.plan,
            compute: self.compute,
            monitor: progress,
            checkpoints: self.checkpoints.as_deref_mut(),
        };
        driver.run(job, wave)
    }
}

impl Pipeline<'_> {
    pub fn threads(&self) -> usize {
        match self.settings.threads {
            0 => allowed_cpus(),
            asked => asked,
        }
    }

    pub fn memory(&mut self) -> Memory {
        *self.memory.get_or_insert_with(Memory::measure)
    }

    pub fn plan_options(&self) -> PlanOptions {
        PlanOptions {
            limit: self.settings.memory_limit,
            threads: self.threads(),
            cpus: Some(allowed_cpus()),
            ..PlanOptions::default()
        }
    }

    /// Plans jobs that run one after the other.
    pub fn plan<const N: usize>(&mut self, jobs: [Needs; N]) -> Result<[Plan; N]> {
        Plan::for_each(&jobs, &self.plan_options(), self.memory())
    }

    /// The settings that decide any job's results, and the job's `own`. Stored checkpoints hold these names and
    /// values, so they must never change.
    pub fn identity(
        &self,
        model: &Gguf,
        corpus: &Corpus,
        own: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<Identity> {
        let mut rope = self.settings.overrides.rope.describe();
        if rope == RopeOverrides::default().describe() {
            rope = UNSET.into();
        }
        let shared = [
            ("model", model_fingerprint(model)?),
            (CHUNKS_IN_IDENTITY, chunks_fingerprint(&corpus.chunks)),
            (PRECISION_IN_IDENTITY, self.arithmetic.name().into()),
            (ROPE_IN_IDENTITY, rope),
        ];
        let entries = shared.into_iter().chain(own);
        Ok(entries.map(|(name, value)| (name.into(), value)).collect())
    }

    /// Keeps checkpoints beside `output` from now on. `progress_of` tells which of two has got further.
    pub fn keep_checkpoints(
        &mut self,
        output: &Path,
        identity: Identity,
        model: &Model,
        progress_of: fn(&Value) -> f64,
    ) {
        let interval = self.settings.checkpoint_interval;
        self.checkpoints = Some(Checkpoints::beside(
            output,
            identity,
            &model.gguf,
            progress_of,
            interval,
        ));
    }

    /// Has the job `restore` its checkpoint, if there is one and the run is to resume. `describe` says how far it got.
    pub fn resume<T>(
        &mut self,
        restore: impl FnOnce(Value, ArrayReader) -> Result<T>,
        describe: impl FnOnce(&T) -> String,
    ) -> Result<Option<T>> {
        let Some(checkpoints) = &mut self.checkpoints else {
            return Ok(None);
        };
        if !self.settings.resumes {
            self.warnings.extend(warnings_about_kept(checkpoints));
            return Ok(None);
        }
        let opened = match checkpoints.resume(restore) {
            Ok(Some(opened)) => opened,
            Ok(None) => return Ok(None),
            Err(error) if self.settings.is_dry_run => {
                self.warnings.push(format!("a run would fail: {error:#}"));
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        if opened.is_model_rewritten {
            self.warnings.push(
                "the model's file has been written or copied since the checkpoint; its keys and samples of its \
                 weights are the same, but if any weight was changed, start again without --resume"
                    .into(),
            );
        }
        let path = opened.path.display();
        self.resumed = Some(format!(
            "resuming from {path}: {}",
            describe(&opened.content)
        ));
        Ok(Some(opened.content))
    }

    /// Does `work` on the phase's threads and within its memory. From here on, a signal asks the job to stop.
    pub fn run<T: Send>(
        &mut self,
        phase: &Phase,
        work: impl FnOnce(&mut Runner) -> Result<T, Halt> + Send,
    ) -> Result<T, Halt> {
        system::catch_stop_requests()
            .context("cannot catch signals")
            .map_err(Halt::failed)?;
        phase.plan.limit_pages(&phase.models);
        let mut runner = Runner {
            plan: &phase.plan,
            compute: Compute {
                kernel: self.kernel,
                arithmetic: self.arithmetic,
                workspace: &phase.workspace,
                stop: &system::STOP,
            },
            console: self.settings.console,
            checkpoints: self.checkpoints.as_mut(),
        };
        // The threads and the buffers are gone before the next phase takes its own.
        let outcome = ThreadPoolBuilder::new()
            .num_threads(phase.plan.threads)
            .build_scoped(ThreadBuilder::run, |pool| {
                pool.install(|| work(&mut runner))
            });
        phase.workspace.release_idle();
        outcome
            .context("cannot start the threads")
            .map_err(Halt::failed)?
    }

    /// Makes the error for a halt: its `cause`, and how to go on. `work` is what a checkpoint should hold, if any.
    pub fn give_up(
        &mut self,
        halt: &Halt,
        cause: String,
        work: Option<&dyn Snapshot>,
    ) -> anyhow::Error {
        let mut keep = |flags| match work {
            Some(work) => self.keep(work, flags),
            None => "run the command again".into(),
        };
        match halt {
            Halt::Stopped => {
                let advice = keep("--resume");
                Interrupted { outcome: advice }.into()
            }
            Halt::Changed(_) => {
                anyhow!("{cause}; once the file is as it was, {}", keep("--resume"))
            }
            Halt::Failed(_) => anyhow!("{cause}; once that is mended, {}", keep("--resume")),
            // With bad weights, a checkpoint could only lead to the same end.
            Halt::NotFinite {
                in_weights: true, ..
            } => anyhow!(cause),
            Halt::NotFinite { .. } if work.is_some() => {
                anyhow!("{cause}; {}", keep("--resume --skip-bad-chunks"))
            }
            Halt::NotFinite { .. } => anyhow!("{cause}; --skip-bad-chunks leaves out such chunks"),
        }
    }

    /// Writes a checkpoint, and says how that went. `flags` are those that would get the job going again.
    pub fn keep(&mut self, work: &dyn Snapshot, flags: &str) -> String {
        match self.checkpoints.as_mut().map(|it| it.save(work)) {
            Some(Ok(path)) => format!(
                "the same command with {flags} goes on from {}",
                path.display()
            ),
            Some(Err(error)) => format!("{error:#}"),
            None => "this output has no checkpoints".into(),
        }
    }

    pub fn save_checkpoint(&mut self, work: &dyn Snapshot) -> Result<()> {
        self.checkpoints
            .iter_mut()
            .try_for_each(|it| it.save(work).map(drop))
    }

    pub fn remove_checkpoints(&self) -> Result<()> {
        self.checkpoints.iter().try_for_each(Checkpoints::remove)
    }
}

/// Says how to go on from each checkpoint that a run without `--resume` finds.
fn warnings_about_kept(checkpoints: &Checkpoints) -> Vec<String> {
    let (own, others) = checkpoints.stored();
    let own = own.into_iter().map(|StoredCheckpoint { path, .. }| {
        format!(
            "{} is kept until this run has got further; stop now and add --resume to go on from it",
            path.display()
        )
    });
    let others = others.into_iter().map(|StoredCheckpoint { path, .. }| {
        format!(
            "{} is of another job and is kept; that job's command with --resume goes on from it, or you can remove it",
            path.display()
        )
    });
    own.chain(others).collect()
}
