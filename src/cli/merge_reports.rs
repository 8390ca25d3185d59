//! `lim-imatrix merge-reports`: one report from those of a job's shards.

use std::path::PathBuf;

use anyhow::Result;

use super::console;
use super::outputs::{Claims, FileKind};
use crate::atomic;
use crate::report::{Report, write_html};

/// Join the reports of a job's shards
#[derive(Debug, clap::Args)]
pub struct MergeReportsArgs {
    #[arg(value_name = "REPORT", required = true)]
    reports: Vec<PathBuf>,
    /// Where to write the joined report
    #[arg(short, long, value_name = "FILE", required_unless_present = "html")]
    output: Option<PathBuf>,
    /// Where to write it as a page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(
    MergeReportsArgs {
        reports,
        output,
        html,
    }: &MergeReportsArgs,
) -> Result<()> {
    let mut claims = Claims::default();
    output
        .iter()
        .try_for_each(|path| claims.add_output(path, FileKind::Report))?;
    // Only the joined report may replace one that it holds.
    claims.protect(reports, "a report to read");
    html.iter()
        .try_for_each(|path| claims.add_output(path, FileKind::Page))?;

    let report = Report::read_all(reports)?;
    report
        .incompleteness()
        .inspect(|warning| console::warn(warning));
    output.iter().try_for_each(|path| report.write(path))?;
    html.iter()
        .try_for_each(|path| atomic::replace(path, |out| write_html(&report, out)))
}
