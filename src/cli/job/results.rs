//! The files and tables of a job.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::files;
use super::setup::Setup;
use crate::atomic;
use crate::cli::program::NAME_AND_VERSION;
use crate::cli::{console, inputs};
use crate::jobs::Findings;
use crate::report::{self, Ranking, ReportSources, Scope};
use crate::stats::WeightScores;

/// Prints the tables first, so that a failed write does not lose them. The imatrix comes last, because once it
/// has been added to an `--in-file` of the same name, the job counts as done.
pub fn write(
    setup: &Setup,
    findings: &Findings,
    weight_scores: Option<&WeightScores>,
    out: &mut dyn Write,
) -> Result<()> {
    let output = &setup.flags.output;
    let name = output.path().display();
    let written = write_scores(setup, findings, weight_scores, out);
    if setup.is_in_output_already() && setup.in_files.added == 0 {
        setup.console.say(&format!("left {name} as it is"));
    } else if written.is_ok() || setup.saves_on_the_way() {
        files::write_imatrix(&setup.imatrix(&findings.totals)?, output)?;
        setup.console.say(&format!("wrote {name}"));
    }
    written
}

/// Writes what a run that cannot go on has found, and returns the name of its imatrix.
pub fn write_unfinished(
    setup: &Setup,
    findings: &Findings,
    out: &mut dyn Write,
) -> Result<PathBuf> {
    let output = &setup.flags.output;
    if let Err(error) = write_scores(setup, findings, None, out) {
        console::warn(&format!("{error:#}"));
    }
    // An output that is added to must stay as it is, or the resumed run would count these chunks twice.
    let path = match setup.in_files.output {
        Some(_) => output.snapshot_path(findings.totals.chunks),
        None => output.path().to_owned(),
    };
    if path != output.path() {
        setup.check_copy(&path)?;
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
    let scores = &setup.flags.scores;
    let sources = ReportSources {
        generator: NAME_AND_VERSION,
        model: &setup.summary,
        imatrix: inputs::file_name(setup.flags.output.path()),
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
    if let Some(path) = &scores.report {
        report.write(path)?;
    }
    if let Some(path) = &scores.html {
        atomic::replace(path, |out| report::write_html(&report, out))?;
    }
    Ok(())
}
