//! The main job: sums the squared inputs over the chunks, probes if asked, and writes the imatrix and the scores.

pub mod in_files;
mod merge;
mod output;
mod overview;
mod recorder;
mod results;
mod resume;
mod setup;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

pub use self::merge::{Merging, merge};
pub use self::output::{Output, USUAL_OUTPUT_FREQUENCY};
use self::recorder::Recorder;
use self::setup::Setup;
use super::console::Stdout;
use super::running::{Phase, Runner};
use super::{Pipeline, Settings};
use crate::engine::{Monitor, describe_halt};
use crate::gguf::Gguf;
use crate::jobs::{Balances, BalancingJob, CalibrationJob, ProbeJob, State, StateSnapshot};
use crate::model::Halt;
use crate::stats::WeightScores;

/// What the main job is given besides the [`Settings`].
pub struct Calibration<'a> {
    /// A file that holds the model's prediction layers apart.
    pub draft: Option<&'a Path>,
    /// Files that hold further tensors of the model, such as its table of per-layer embeddings.
    pub further_files: &'a [PathBuf],
    pub runs_prediction_layers: bool,
    /// Whether the output matrix is to get an entry.
    pub records_output: bool,
    /// This run's share of the chunks: its number, from 1, and the number of shares.
    pub shard: (usize, usize),
    /// Imatrices that this run's sums are added to.
    pub in_files: &'a [PathBuf],
    pub output: Output<'a>,
    pub scores: Scores<'a>,
}

impl Calibration<'_> {
    /// Completes the model with the tensors that are kept apart.
    fn add_further_files(&self, gguf: &mut Gguf) -> Result<()> {
        for path in self.further_files {
            gguf.add_file(path)?;
        }
        let Some(draft) = self.draft else {
            return Ok(());
        };
        let added = gguf.add_prediction_layers(Gguf::open(draft)?);
        added.with_context(|| format!("cannot use {} with -md", draft.display()))
    }
}

/// What is measured besides the imatrix, and where it goes.
pub struct Scores<'a> {
    pub perplexity: bool,
    pub layer_similarity: bool,
    pub lim_scores: bool,
    pub weight_scores: bool,
    /// The factor on the probes' budget, if sensitivities are wanted.
    pub probe_effort: Option<f64>,
    pub report: Option<&'a Path>,
    pub html: Option<&'a Path>,
}

impl Scores<'_> {
    pub fn needs_similarity(&self) -> bool {
        self.layer_similarity || self.lim_scores || self.files().next().is_some()
    }

    fn files(&self) -> impl Iterator<Item = &Path> {
        self.report.into_iter().chain(self.html)
    }
}

pub fn calibrate(settings: &Settings, job: &Calibration, out: &mut Stdout) -> Result<()> {
    // Read and check everything, so that no mistake shows only after hours.
    let (mut pipeline, inputs) = Pipeline::open(settings)?;
    let setup = Setup::new(&mut pipeline, inputs, job)?;
    let plans = setup.plan(pipeline.plan_options(), pipeline.memory())?;
    let [chunks, probes] = plans.map(|plan| Phase::new(plan, [&setup.model]));
    let mut state = resume::starting_state(&mut pipeline, &setup, [&chunks, &probes])?;
    setup.check_outputs(&pipeline.guard)?;

    overview::announce(
        &mut pipeline,
        &setup,
        [&chunks.plan, &probes.plan],
        &state,
        out,
    )?;
    if settings.is_dry_run {
        return Ok(());
    }
    if job.writes_a_file_to_stdout() {
        out.divert();
    }

    // Do the work. A stop or a bad value keeps all that is finished.
    let weight_scores = pipeline
        .run(&chunks, |runner| {
            run_chunks(runner, &setup, &mut state, out)
        })
        .and_then(|()| pipeline.run(&probes, |runner| run_scores(runner, &setup, &mut state)))
        .map_err(|halt| results::after_halt(&mut pipeline, &setup, &state, &halt, out))?;

    // Write the results. The checkpoint goes only when they are safe.
    results::check_chunks(&state.findings.totals)?;
    if let Err(error) = results::write(&setup, &state.findings, weight_scores.as_ref(), out) {
        let advice = pipeline.keep(&StateSnapshot::of(&setup.model, &state), "--resume");
        return Err(anyhow!("{error:#}; {advice}"));
    }
    pipeline.remove_checkpoints()
}

/// Takes the chunks through the model, with running perplexities and periodic saves.
fn run_chunks(
    runner: &mut Runner,
    setup: &Setup,
    state: &mut State,
    out: &mut Stdout,
) -> Result<(), Halt> {
    let request = setup.request();
    let balances = match setup.is_8_bit && !state.findings.is_probing(&request) {
        true => Some(balances(runner, setup, state)?),
        false => None,
    };
    let (_, probing) = state.probe_work(&request);
    let progress = runner
        .progress("calibrating", state.chunk_work(&request))
        .before_probes(probing);
    let mut recorder = Recorder::new(setup, out, &progress, &state.findings.totals);
    let mut job = CalibrationJob::new(request, runner.plan, &mut state.findings, &mut recorder)
        .balanced(balances);
    let outcome = runner.drive(&mut job, &mut state.chunk_wave, &progress);

    let totals = &state.findings.totals;
    let is_complete = outcome.is_ok() && totals.has_chunks();
    recorder.end(totals, is_complete);
    if is_complete {
        if request.probes.is_some() {
            // Probes take a while, and the imatrix is of use already.
            recorder.save_on_the_way(totals);
        }
        progress.finish();
    }
    outcome
}

/// Starts the balances that 8-bit products need, and finds them now unless the first wave can.
fn balances<'a>(
    runner: &mut Runner,
    setup: &'a Setup,
    state: &State,
) -> Result<Balances<'a>, Halt> {
    let mut job = BalancingJob::new(&setup.model, &setup.shard, state);
    if Balances::need_own_pass(&setup.shard, state) {
        let progress = runner.progress("balancing", (0.0, job.work()));
        runner.drive(&mut job, &mut None, &progress)?;
        progress.finish();
    }
    Ok(job.balances)
}

/// Runs the probes and scores the weights, as far as either was asked for.
fn run_scores(
    runner: &mut Runner,
    setup: &Setup,
    state: &mut State,
) -> Result<Option<WeightScores>, Halt> {
    if !state.findings.totals.has_chunks() {
        return Ok(None);
    }
    let request = setup.request();
    runner.compute.arithmetic = runner.compute.arithmetic.without_balance();
    if let Some(set) = request.probes {
        let progress = runner.progress("probing", state.probe_work(&request));
        let on_skip = |halt: &Halt| {
            let cause = describe_halt(halt, |_| "a sequence of the probes".into());
            progress.warn(&format!("{cause}; the probes go on without it"));
        };
        let mut job = ProbeJob::new(request, set, runner.plan, &mut state.findings, &on_skip);
        runner.drive(&mut job, &mut state.probe_wave, &progress)?;
        progress.finish();
    }
    let compute = || WeightScores::compute(&setup.model, runner.compute.stop);
    setup.job.scores.weight_scores.then(compute).transpose()
}
