//! Has the driver run the jobs one after the other, and says what has been kept if one of them halts.

use anyhow::{Result, anyhow, ensure};

use super::recorder::Recorder;
use super::results;
use super::setup::Setup;
use crate::cli::checkpoints::keep;
use crate::cli::console::{self, Stdout};
use crate::cli::inputs::describe_halt;
use crate::cli::progress::{Progress, Unit};
use crate::cli::signals::Signals;
use crate::engine::{Checkpoints, Driver, Monitor, Plan};
use crate::jobs::{CalibrationJob, ProbeJob, State, StateSnapshot};
use crate::kernels::Compute;
use crate::model::Halt;
use crate::stats::WeightScores;

pub struct Execution<'a> {
    pub setup: &'a Setup<'a>,
    pub plan: &'a Plan,
    pub compute: Compute<'a>,
    pub signals: &'a Signals,
    pub checkpoints: Option<Checkpoints>,
    pub state: State,
}

impl Execution<'_> {
    pub fn run(&mut self, out: &mut Stdout) -> Result<()> {
        let weight_scores = match self.run_jobs(out) {
            Ok(weight_scores) => weight_scores,
            Err(Halt::Stopped) => {
                return Err(self.signals.interruption(self.keep("--resume")).into());
            }
            Err(halt) => return Err(self.fail(&halt, out)),
        };
        let findings = &self.state.findings;
        let totals = &findings.totals;
        ensure!(
            totals.has_chunks(),
            "every chunk gave NaN or infinity, so nothing is written"
        );
        if !totals.skipped.is_empty() {
            console::warn(&format!(
                "{} of {} chunks gave NaN or infinity and were skipped",
                totals.skipped.len(),
                totals.chunks
            ));
        }
        if let Err(error) = results::write(self.setup, findings, weight_scores.as_ref(), out) {
            return Err(anyhow!("{error:#}; {}", self.keep("--resume")));
        }
        self.checkpoints.iter().try_for_each(Checkpoints::remove)
    }

    fn run_jobs(&mut self, out: &mut Stdout) -> Result<Option<WeightScores>, Halt> {
        self.calibrate(out)?;
        if !self.state.findings.totals.has_chunks() {
            return Ok(None);
        }
        self.probe()?;
        if !self.setup.flags.scores.weight_scores {
            return Ok(None);
        }
        WeightScores::compute(&self.setup.model, self.compute.stop).map(Some)
    }

    fn calibrate(&mut self, out: &mut Stdout) -> Result<(), Halt> {
        let request = self.setup.request();
        let (done, total) = self.state.chunk_work(&request);
        let (_, probing) = self.state.probe_work(&request);
        let progress = Progress::new(self.setup.console, "calibrating", Unit::Tokens, done, total)
            .before_probes(probing);
        let State {
            findings,
            chunk_wave,
            ..
        } = &mut self.state;
        let mut recorder = Recorder::new(self.setup, out, &progress, &findings.totals);

        let mut job = CalibrationJob::new(request, self.plan, findings, &mut recorder);
        let mut driver = Driver {
            plan: self.plan,
            compute: self.compute,
            monitor: &progress,
            checkpoints: self.checkpoints.as_mut(),
        };
        let outcome = driver.run(&mut job, chunk_wave);

        let is_complete = outcome.is_ok() && findings.totals.has_chunks();
        recorder.end(&findings.totals, is_complete);
        if is_complete {
            if request.probes.is_some() {
                // Probes take a while, and the imatrix is of use already.
                recorder.save_on_the_way(&findings.totals);
            }
            progress.finish();
        }
        outcome
    }

    fn probe(&mut self) -> Result<(), Halt> {
        let request = self.setup.request();
        let Some(set) = request.probes else {
            return Ok(());
        };
        let (done, total) = self.state.probe_work(&request);
        let progress = Progress::new(self.setup.console, "probing", Unit::Tokens, done, total);
        let on_skip = |halt: &Halt| {
            let cause = describe_halt(halt, |_| "a sequence of the probes".into());
            progress.warn(&format!("{cause}; the probes go on without it"));
        };
        let mut job = ProbeJob::new(request, set, self.plan, &mut self.state.findings, &on_skip);
        let mut driver = Driver {
            plan: self.plan,
            compute: self.compute,
            monitor: &progress,
            checkpoints: self.checkpoints.as_mut(),
        };
        driver.run(&mut job, &mut self.state.probe_wave)?;
        progress.finish();
        Ok(())
    }

    /// Writes a checkpoint, and says how that went. `flags` are those that would get the job going again.
    fn keep(&mut self, flags: &str) -> String {
        let Some(checkpoints) = &mut self.checkpoints else {
            return "this output has no checkpoints".into();
        };
        let snapshot = StateSnapshot::of(&self.setup.model, &self.state);
        keep(checkpoints, &snapshot, flags)
    }

    /// Keeps all that was good before a bad value or a change to the model, and says so after the cause.
    fn fail(&mut self, halt: &Halt, out: &mut Stdout) -> anyhow::Error {
        let findings = &self.state.findings;
        let cause = if findings.is_probing(&self.setup.request()) {
            describe_halt(halt, |_| "a probe of --sensitivity".into())
        } else {
            describe_halt(halt, |chunk| self.setup.chunk_name(chunk))
        };
        let chunks = findings.totals.held().count();
        let written = if chunks == 0 {
            "no chunk was finished, so nothing is written".into()
        } else {
            match results::write_unfinished(self.setup, findings, out) {
                Ok(path) => format!(
                    "{} holds the {chunks} good chunks before it",
                    path.display()
                ),
                Err(error) => format!("{error:#}"),
            }
        };
        let has_work = chunks > 0 || self.state.stage().is_some_and(|stage| stage > 0);
        let advice = match halt {
            Halt::Changed(_) if has_work => {
                format!("once the file is as it was, {}", self.keep("--resume"))
            }
            Halt::NotFinite {
                in_weights: false, ..
            } if has_work => self.keep("--resume --skip-bad-chunks"),
            Halt::NotFinite {
                in_weights: false, ..
            } => "--skip-bad-chunks leaves out such chunks".into(),
            // With bad weights, a checkpoint could only lead to the same end.
            _ => return anyhow!("{cause}; {written}"),
        };
        anyhow!("{cause}; {written}; {advice}")
    }
}
