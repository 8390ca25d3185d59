//! The main job: checks everything, says what it will do, runs it and writes the results.

mod overview;
mod recorder;
mod results;
mod setup;

use std::io::Write;

use anyhow::{Result, anyhow};

use self::recorder::Recorder;
use self::setup::Setup;
use super::console::{self, Console, Stdout};
use super::flags::JobFlags;
use super::progress::{Progress, Unit};
use super::signals::Signals;
use super::{Usage, inputs, merge};
use crate::calibrate::{Checkpoints, Job, Plan, Runner, State, WeightScores};
use crate::gguf::Tensor;
use crate::model::{Engine, Halt};
use crate::recipe;

pub fn run(flags: &JobFlags, out: &mut Stdout) -> Result<()> {
    let (console, output) = (Console::new(flags.run.compute.quiet), &flags.output);
    let chunk_size = flags.text.ctx_size as u32;
    if output.show_statistics {
        let [path] = &output.in_files[..] else {
            return Err(Usage("--show-statistics needs exactly one --in-file".into()).into());
        };
        return merge::show_statistics(&merge::read_all(&output.in_files, chunk_size)?, path, out);
    } else if !output.in_files.is_empty() && flags.text.sources().is_empty() {
        return setup::merge_only(flags, console);
    }

    let setup = Setup::new(flags, console)?;
    let pool = inputs::thread_pool(flags.run.compute.threads())?;
    let job = setup.job();
    let plan = setup.plan(&job, pool.current_num_threads())?;
    let overview = overview::describe(&setup, &job, &plan, pool.current_num_threads());
    if flags.run.dry_run {
        setup.warnings.iter().for_each(|warning| console::warn(warning));
        let mut lines = overview.into_iter().chain(overview::uncovered(&setup.model));
        return Ok(lines.try_for_each(|line| writeln!(out, "{line}"))?);
    }
    plan.enforce([&setup.model].into_iter());
    let checkpoints = setup.checkpoints();
    let (state, notes) = starting_state(flags, &job, &plan, checkpoints.as_ref())?;
    overview.iter().for_each(|line| console.say(line));
    let warnings = setup.warnings.iter().cloned().chain(overview::uncovered(&setup.model)).chain(notes);
    warnings.for_each(|warning| console::warn(&warning));

    let signals = Signals::default();
    signals.catch()?;
    let mut run = Run { setup: &setup, job: &job, plan: &plan, signals: &signals, checkpoints, state };
    pool.install(|| run.execute(out))
}

/// Also returns warnings.
fn starting_state(
    flags: &JobFlags,
    job: &Job,
    plan: &Plan,
    checkpoints: Option<&Checkpoints>,
) -> Result<(State, Vec<String>)> {
    let Some(checkpoints) = checkpoints.filter(|checkpoints| checkpoints.path().exists()) else {
        return Ok((State::new(job), vec![]));
    };
    let path = checkpoints.path().display();
    if !flags.run.resume {
        return Ok((State::new(job), vec![format!("{path} will be replaced; --resume would go on from it")]));
    }
    let (state, is_cut) = checkpoints.load(job, plan)?;
    let layer = state.layer().map_or(String::new(), |layer| format!(", and a wave at layer {layer}"));
    let (chunks, probes) = (state.totals.chunks, state.probes.len());
    Console::new(flags.run.compute.quiet)
        .say(&format!("resuming from {path}: {chunks} chunks and {probes} probes are done{layer}"));
    let warning =
        "the unfinished wave in the checkpoint does not fit in this memory limit, so it starts again";
    Ok((state, is_cut.then(|| warning.to_owned()).into_iter().collect()))
}

fn is_quantizable(tensor: &Tensor) -> bool {
    recipe::is_quantizable(&tensor.name, &tensor.shape)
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
        let (setup, job) = (self.setup, self.job);
        let resumed = job.tokens(0..self.state.totals.chunks) as f64 + self.state.tokens_in_flight(job);
        let total = job.tokens(0..job.chunks.len()) as f64;
        let progress = Progress::new(setup.console, "calibrating", Unit::Tokens, resumed.min(total), total);
        let mut recorder = Recorder::new(setup, out, progress, &self.state.totals);
        let outcome = self.with_runner(&mut recorder, |runner, state| runner.run_chunks(state));
        recorder.end_chunks(&self.state.totals, outcome.is_ok());
        if let Err(halt) = outcome {
            drop(recorder);
            return Err(self.halt_in_chunks(&halt));
        }

        if let Some(probes) = job.probes {
            // Probes take a while, and the imatrix is of use already.
            recorder.save_on_the_way(&self.state.totals);
            let (resumed, total) =
                (probes.tokens(&probes.own[..self.state.probes.len()]), probes.tokens(&probes.own));
            recorder.switch_to(|| Progress::new(setup.console, "probing", Unit::Tokens, resumed, total));
            if let Err(halt) =
                self.with_runner(&mut recorder, |runner, state| runner.run_probes(state, probes))
            {
                drop(recorder);
                return Err(self.halt(&halt, |_| "a probe of --sensitivity".into()));
            }
        }
        recorder.finish();
        let weight_scores = setup
            .flags
            .scores
            .weight_scores
            .then(|| WeightScores::compute(job.model, is_quantizable, &self.signals.stop));
        let weight_scores = weight_scores.transpose().map_err(|halt| self.halt(&halt, |_| String::new()))?;
        match results::write(setup, &self.state, weight_scores.as_ref(), out) {
            Ok(()) => {
                self.checkpoints.iter().for_each(Checkpoints::remove);
                Ok(())
            }
            Err(error) => Err(anyhow!("{error:#}; {}", self.keep())),
        }
    }

    fn with_runner(
        &mut self,
        listener: &mut Recorder,
        run: impl FnOnce(&mut Runner, &mut State) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        let Setup { kernel, arithmetic, .. } = *self.setup;
        let engine =
            Engine { kernel, arithmetic, batch_rows: self.plan.batch_rows, stop: &self.signals.stop };
        let checkpoints = self.checkpoints.as_mut();
        run(&mut Runner { job: self.job, plan: self.plan, engine, checkpoints, listener }, &mut self.state)
    }

    /// Writes a checkpoint, and says how that went.
    fn keep(&mut self) -> String {
        let Some(checkpoints) = &mut self.checkpoints else { return "this output has no checkpoints".into() };
        match checkpoints.save(self.job, &self.state) {
            Ok(()) => format!("the same command with --resume goes on from {}", checkpoints.path().display()),
            Err(error) => format!("{error:#}"),
        }
    }

    fn halt(&mut self, halt: &Halt, place: impl Fn(usize) -> String) -> anyhow::Error {
        match halt {
            Halt::Stopped => self.signals.interruption(self.keep()).into(),
            Halt::Changed(change) => anyhow!("{change}"),
            Halt::NotFinite { .. } => {
                anyhow!("{}; {}", inputs::describe_halt(halt, place), self.keep_good_chunks())
            }
        }
    }

    fn halt_in_chunks(&mut self, halt: &Halt) -> anyhow::Error {
        let first = self.setup.flags.text.from_chunk + self.setup.share.start + 1;
        self.halt(halt, |sequence| format!("chunk {}", first + sequence))
    }

    fn keep_good_chunks(&self) -> String {
        let (chunks, path) = (self.state.totals.chunks, &self.setup.flags.output.path);
        if chunks == 0 {
            return "no chunk was finished, so nothing is written".into();
        }
        match self.setup.save(&self.state.totals, path) {
            Ok(_) => {
                self.checkpoints.iter().for_each(Checkpoints::remove);
                format!("{} holds the {chunks} good chunks before it", path.display())
            }
            Err(error) => format!("{error:#}"),
        }
    }
}
