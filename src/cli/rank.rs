//! `lim-imatrix rank`: one order of the layers, for people or for scripts.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;

use super::console;
use super::flags::enums;
use crate::report::{RankingSource, write_ranking};
use crate::stats::{Ranking, Scope};

/// Print the layers in order of importance
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  lim-imatrix rank report.json --by ffn --top 8 --regex")]
pub struct RankArgs {
    /// A report, or the imatrix or saved output of a run with --layer-similarity; or one per shard
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The score to rank by
    #[arg(long, value_name = "SCORE", default_value = "layer", value_parser = enums::ranking())]
    by: Ranking,
    /// Keep only the N most important layers
    #[arg(long, value_name = "N")]
    top: Option<NonZeroUsize>,
    /// Rank only the layers that have routed experts
    #[arg(long)]
    experts: bool,
    /// Print one layer number per line, the most important first
    #[arg(long, conflicts_with = "regex")]
    list: bool,
    /// Print a regex group such as (7|10|11), in ascending order
    #[arg(long)]
    regex: bool,
}

pub fn run(args: &RankArgs, out: &mut dyn Write) -> Result<()> {
    let source = RankingSource::read(&args.files)?;
    let scope = match args.experts {
        true => Scope::Experts,
        false => Scope::AllLayers,
    };
    let mut ranked = source.rank(args.by, scope)?;
    for warning in source.warnings(args.by) {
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
