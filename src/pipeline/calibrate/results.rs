//! The files and tables of the main job, whether it has finished or halted.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::setup::Setup;
use crate::atomic::{self, OutputGuard};
use crate::engine::{Snapshot, describe_halt};
use crate::jobs::{Findings, State, StateSnapshot};
use crate::model::Halt;
use crate::pipeline::{NAME_AND_VERSION, Pipeline, console, file_name};
use crate::report::{self, ReportSources};
use crate::stats::{Ranking, Scope, Totals, WeightScores};

/// Fails if every chunk was skipped, and warns if some were.
pub fn check_chunks(totals: &Totals) -> Result<()> {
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
    Ok(())
}

/// Prints the tables first, so that a failed write does not lose them. The imatrix comes last, because once it
/// has been added to an `--in-file` of the same name, the job counts as done.
pub fn write(
    setup: &Setup,
    findings: &Findings,
    weight_scores: Option<&WeightScores>,
    out: &mut dyn Write,
) -> Result<()> {
    let output = &setup.job.output;
    let name = output.path().display();
    let written = write_scores(setup, findings, weight_scores, out);
    if setup.is_in_output_already() && setup.in_files.added == 0 {
        setup.settings.console.say(&format!("left {name} as it is"));
    } else if written.is_ok() || setup.saves_on_the_way() {
        output.write(&setup.imatrix(&findings.totals)?)?;
        setup.settings.console.say(&format!("wrote {name}"));
    }
    written
}

/// Keeps all that was good before a halt, and makes the error that says so.
pub fn after_halt(
    pipeline: &mut Pipeline,
    setup: &Setup,
    state: &State,
    halt: &Halt,
    out: &mut dyn Write,
) -> anyhow::Error {
    let snapshot = StateSnapshot::of(&setup.model, state);
    let findings = &state.findings;
    let cause = match findings.is_probing(&setup.request()) {
        true => describe_halt(halt, |_| "a probe of --sensitivity".into()),
        false => setup.describe(halt),
    };
    if *halt == Halt::Stopped {
        return pipeline.give_up(halt, cause, Some(&snapshot));
    }
    let chunks = findings.totals.held().count();
    let written = if chunks == 0 {
        "no chunk was finished, so nothing is written".into()
    } else {
        match write_unfinished(setup, &pipeline.guard, findings, out) {
            Ok(path) => format!(
                "{} holds the {chunks} good chunks before it",
                path.display()
            ),
            Err(error) => format!("{error:#}"),
        }
    };
    let has_work = chunks > 0 || state.stage().is_some_and(|stage| stage > 0);
    let work = has_work.then_some(&snapshot as &dyn Snapshot);
    pipeline.give_up(halt, format!("{cause}; {written}"), work)
}

/// Writes what a run that cannot go on has found, and returns the name of its imatrix.
fn write_unfinished(
    setup: &Setup,
    guard: &OutputGuard,
    findings: &Findings,
    out: &mut dyn Write,
) -> Result<PathBuf> {
    let output = &setup.job.output;
    if let Err(error) = write_scores(setup, findings, None, out) {
        console::warn(&format!("{error:#}"));
    }
    // An output that is added to must stay as it is, or the resumed run would count these chunks twice.
    let path = match setup.in_files.output {
        Some(_) => output.copy_path(findings.totals.chunks),
        None => output.path().to_owned(),
    };
    if path != output.path() {
        setup.check_copy(guard, &path)?;
    }
    setup
        .imatrix(&findings.totals)?
        .write(&path, output.format())?;
    Ok(path)
}

/// Writes the tables and reports, without the scores that are not there.
fn write_scores(
    setup: &Setup,
    findings: &Findings,
    weight_scores: Option<&WeightScores>,
    out: &mut dyn Write,
) -> Result<()> {
    let scores = &setup.job.scores;
    let sources = ReportSources {
        generator: NAME_AND_VERSION,
        model: &setup.summary,
        imatrix: file_name(setup.job.output.path()),
        own_tensors: setup.own_tensors,
        shard: &setup.shard,
        request: setup.request(),
        findings,
        weight_scores,
    };
    let report = sources.assemble();
    if scores.layer_similarity {
        report::write_similarity(&report, out)?;
    }
    if scores.lim_scores {
        report::write_lim_scores(&report, out)?;
    }
    if weight_scores.is_some() {
        report::write_weight_scores(&report, out)?;
    }
    if setup
        .probes
        .as_ref()
        .is_some_and(|set| findings.probes.len() == set.own.len())
        && setup.shard.count == 1
    {
        writeln!(out)?;
        let ranked = report.rank(Ranking::Sensitivity, Scope::AllLayers)?;
        report::write_ranking(Ranking::Sensitivity, &ranked, out)?;
    }
    if let Some(path) = scores.report {
        report.write(path)?;
    }
    if let Some(path) = scores.html {
        atomic::replace(path, |out| report::write_html(&report, out))?;
    }
    Ok(())
}
