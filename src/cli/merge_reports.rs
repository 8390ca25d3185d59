//! `lim-imatrix merge-reports`: one report from those of a job's shards.

use std::path::PathBuf;

use anyhow::Result;

use super::console;
use super::flags::ReplaceFlags;
use crate::atomic::{self, OutputGuard};
use crate::report::write_html;
use crate::stats::Report;

/// Join the reports of a job's shards
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  lim-imatrix merge-reports shard-*.json -o report.json")]
pub struct MergeReportsArgs {
    #[arg(value_name = "REPORT", required = true)]
    reports: Vec<PathBuf>,
    /// Where to write the joined report
    #[arg(short, long, value_name = "FILE", required_unless_present = "html")]
    output: Option<PathBuf>,
    /// Where to write it as a page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    replace: ReplaceFlags,
}

pub fn run(args: &MergeReportsArgs) -> Result<()> {
    let mut guard = OutputGuard::default();
    if let Some(path) = &args.output {
        guard.add_output(path)?;
        guard.lock(path)?;
    }
    // The reports are protected only now, so that the joined one may replace one of them.
    guard.protect(&args.reports, "a report to read");
    if let Some(path) = &args.html {
        guard.add_output(path)?;
        guard.lock(path)?;
    }

    let report = Report::read_all(&args.reports)?;
    args.replace.rule().check_scores(
        args.output.as_deref(),
        args.html.as_deref(),
        &report.model,
    )?;
    if let Some(warning) = report.incompleteness() {
        console::warn(&warning);
    }
    if let Some(path) = &args.html {
        atomic::replace(path, |out| write_html(&report, out))?;
    }
    // Written last: once it has replaced one of its inputs, the command cannot be repeated.
    args.output.iter().try_for_each(|path| report.write(path))
}
