//! The main job: checks everything, says what it will do, runs it and writes the results.

mod files;
mod merge;
mod overview;
mod recorder;
mod results;
mod resume;
mod saving;
mod setup;

use std::io::Write;

use anyhow::{Result, anyhow, ensure};

use self::recorder::Recorder;
use self::resume::Start;
use self::setup::Setup;
use super::console::{self, Console, Stdout};
use super::flags::JobFlags;
use super::progress::{Progress, Unit};
use super::signals::Signals;
use super::{Usage, inputs, outputs, statistics};
use crate::atomic::Standard;
use crate::calibrate::{Checkpoints, Job, Plan, Runner, State, WeightScores};
use crate::gguf::Tensor;
use crate::model::{Engine, Halt};
use crate::quant;

pub fn run(flags: &JobFlags, out: &mut Stdout) -> Result<()> {
    let (console, output) = (Console::new(flags.run.compute.quiet), &flags.output);
    if output.show_statistics {
        let [path] = &output.in_files[..] else {
            return Err(Usage("--show-statistics needs exactly one --in-file".into()).into());
        };
        let warnings = statistics::show_statistics(path, flags.text.chunk_size_of_dat(), out)?;
        warnings.iter().for_each(|warning| console::warn(warning));
        return Ok(());
    } else if !output.in_files.is_empty() && flags.text.sources().is_empty() {
        return merge::run(flags, console);
    }

    let setup = Setup::new(flags, console)?;
    let pool = inputs::thread_pool(flags.run.compute.threads())?;
    let job = setup.job();
    let plan = setup.plan(&job, pool.current_num_threads())?;
    plan.enforce([&setup.model].into_iter());
    let start = Start::new(&setup, &job, &plan)?;
    let overview = overview::describe(&setup, &job, &plan, &start, pool.current_num_threads());
    let warnings = [
        &setup.warnings[..],
        &setup.warnings_about_in_files(),
        &start.warnings,
    ]
    .concat();
    setup
        .in_files
        .notes
        .iter()
        .for_each(|note| console::note(note));
    if flags.run.dry_run {
        warnings.iter().for_each(|warning| console::warn(warning));
        let mut lines = overview
            .into_iter()
            .chain(overview::uncovered(&setup.model));
        return Ok(lines.try_for_each(|line| writeln!(out, "{line}"))?);
    }
    overview.iter().for_each(|line| console.say(line));
    warnings
        .iter()
        .chain(&overview::uncovered(&setup.model))
        .for_each(|warning| console::warn(warning));

    let mut files = [
        Some(output.path()),
        flags.scores.report.as_deref(),
        flags.scores.html.as_deref(),
    ]
    .into_iter()
    .flatten();
    if files.any(|path| outputs::is_shared_with(Standard::Output, path)) {
        out.divert();
    }
    let signals = Signals::default();
    signals.catch()?;
    let Start {
        checkpoints, state, ..
    } = start;
    let mut run = Run {
        setup: &setup,
        job: &job,
        plan: &plan,
        signals: &signals,
        checkpoints,
        state,
    };
    pool.install(|| run.execute(out))
}

fn is_quantizable(tensor: &Tensor) -> bool {
    quant::is_quantizable(&tensor.name, &tensor.shape)
}

struct Run<'a> {
    setup: &'a Setup<'a>,
    job: &'a Job<'a>,
    plan: &'a Plan,
    signals: &'a Signals,
    checkpoints: Option<Checkpoints>,
    state: State,
}

impl Run<'_> {
    fn execute(&mut self, out: &mut Stdout) -> Result<()> {
        let weight_scores = match self.compute(out) {
            Ok(weight_scores) => weight_scores,
            Err(Halt::Stopped) => {
                return Err(self.signals.interruption(self.keep("--resume")).into());
            }
            Err(halt) => return Err(self.fail(&halt, out)),
        };
        let totals = &self.state.totals;
        ensure!(
            totals.held().next().is_some(),
            "every chunk gave NaN or infinity, so nothing is written"
        );
        if !totals.skipped.is_empty() {
            console::warn(&format!(
                "{} of {} chunks gave NaN or infinity and were skipped",
                totals.skipped.len(),
                totals.chunks
            ));
        }
        match results::write(self.setup, &self.state, weight_scores.as_ref(), out) {
            Ok(()) => {
                self.checkpoints.iter().for_each(Checkpoints::remove);
                Ok(())
            }
            Err(error) => Err(anyhow!("{error:#}; {}", self.keep("--resume"))),
        }
    }

    /// Runs the chunks, the probes and the scores from the weights.
    fn compute(&mut self, out: &mut Stdout) -> Result<Option<WeightScores>, Halt> {
        let (setup, job) = (self.setup, self.job);
        let total = job.tokens(0..job.chunks.len()) as f64;
        let resumed = self.state.chunk_work_done(job).min(total);
        let (probed, probing) = self.state.probe_work(job);
        let progress = Progress::new(setup.console, "calibrating", Unit::Tokens, resumed, total);
        let mut recorder = Recorder::new(
            setup,
            out,
            progress.before_probes(probing),
            &self.state.totals,
        );
        let outcome = self.with_runner(&mut recorder, |runner, state| runner.run_chunks(state));
        let has_chunks = self.state.totals.held().next().is_some();
        recorder.end_chunks(&self.state.totals, outcome.is_ok() && has_chunks);
        outcome?;
        if !has_chunks {
            return Ok(None);
        }

        if let Some(probes) = job.probes {
            // Probes take a while, and the imatrix is of use already.
            recorder.save_on_the_way(&self.state.totals);
            recorder.switch_to(|| {
                Progress::new(setup.console, "probing", Unit::Tokens, probed, probing)
            });
            self.with_runner(&mut recorder, |runner, state| {
                runner.run_probes(state, probes)
            })?;
        }
        recorder.finish();
        if !setup.flags.scores.weight_scores {
            return Ok(None);
        }
        WeightScores::compute(job.model, is_quantizable, &self.signals.stop).map(Some)
    }

    fn with_runner(
        &mut self,
        listener: &mut Recorder,
        run: impl FnOnce(&mut Runner, &mut State) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let Setup {
            kernel, arithmetic, ..
        } = *self.setup;
        let engine = Engine {
            kernel,
            arithmetic,
            batch_rows: self.plan.batch_rows,
            stop: &self.signals.stop,
        };
        let checkpoints = self.checkpoints.as_mut();
        run(
            &mut Runner {
                job: self.job,
                plan: self.plan,
                engine,
                checkpoints,
                listener,
            },
            &mut self.state,
        )
    }

    /// Writes a checkpoint, and says how that went. `flags` are those that would get the job going again.
    fn keep(&mut self, flags: &str) -> String {
        let Some(checkpoints) = &mut self.checkpoints else {
            return "this output has no checkpoints".into();
        };
        match checkpoints.save(self.job, &self.state) {
            Ok(path) => format!(
                "the same command with {flags} goes on from {}",
                path.display()
            ),
            Err(error) => format!("{error:#}"),
        }
    }

    /// Keeps all that was good before a bad value or a change to the model, and says so after the cause.
    fn fail(&mut self, halt: &Halt, out: &mut Stdout) -> anyhow::Error {
        let is_probing = self.state.is_probing(self.job);
        let place = |chunk| {
            if is_probing {
                "a probe of --sensitivity".into()
            } else {
                self.setup.chunk_name(chunk)
            }
        };
        let mut parts = vec![inputs::describe_halt(halt, place).to_string()];
        let chunks = self.state.totals.held().count();
        parts.push(match chunks {
            0 => "no chunk was finished, so nothing is written".into(),
            _ => match results::write_unfinished(self.setup, &self.state, out) {
                Ok(path) => format!(
                    "{} holds the {chunks} good chunks before it",
                    path.display()
                ),
                Err(error) => format!("{error:#}"),
            },
        });
        let has_work = chunks > 0 || self.state.layer().is_some_and(|layer| layer > 0);
        match halt {
            Halt::Changed(_) if has_work => parts.push(format!(
                "once the file is as it was, {}",
                self.keep("--resume")
            )),
            Halt::NotFinite {
                in_weights: false, ..
            } if has_work => parts.push(self.keep("--resume --skip-bad-chunks")),
            Halt::NotFinite {
                in_weights: false, ..
            } => parts.push("--skip-bad-chunks leaves out such chunks".into()),
            // With bad weights, a checkpoint could only lead to the same end.
            _ => {}
        }
        anyhow!(parts.join("; "))
    }
}
