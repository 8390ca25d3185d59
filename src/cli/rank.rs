//! `lim-imatrix rank`: one order of the layers, for people or for scripts.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;

use super::console;
use super::flags::enums;
use crate::report::{Ranking, Report, Scope, write_ranking};

/// Print the layers in order of importance
#[derive(Debug, clap::Args)]
pub struct RankArgs {
    /// A file written by --report, or one per shard
    #[arg(value_name = "REPORT", required = true)]
    pub reports: Vec<PathBuf>,

    /// The score to rank by
    #[arg(long, value_name = "SCORE", default_value = "layer", value_parser = enums::ranking())]
    pub by: Ranking,

    /// Keep only the N most important layers
    #[arg(long, value_name = "N")]
    pub top: Option<NonZeroUsize>,

    /// Rank only the layers that have routed experts
    #[arg(long)]
    pub experts: bool,

    /// Print one layer number per line, the most important first
    #[arg(long, conflicts_with = "regex")]
    pub list: bool,

    /// Print a regex group such as (7|10|11), in ascending order
    #[arg(long)]
    pub regex: bool,
}

pub fn run(args: &RankArgs, out: &mut dyn Write) -> Result<()> {
    let report = Report::read_all(&args.reports)?;
    let scope = if args.experts {
        Scope::Experts
    } else {
        Scope::AllLayers
    };
    let mut ranked = report.rank(args.by, scope)?;
    if let Some(warning) = report.incompleteness() {
        console::warn(&warning);
    }
    if let Some(top) = args.top {
        ranked.truncate(top.get());
    }

    if args.regex {
        ranked.sort_by_key(|row| row.layer);
        let layers: Vec<_> = ranked.iter().map(|row| row.layer.to_string()).collect();
        writeln!(out, "({})", layers.join("|"))?;
    } else if args.list {
        for row in &ranked {
            writeln!(out, "{}", row.layer)?;
        }
    } else {
        write_ranking(args.by, &ranked, out)?;
    }
    Ok(())
}
