//! `lim-imatrix recipe`: rules that make `llama-quantize` write the best file of a given size.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::console;
use super::flags::enums;
use crate::recipe::{Palette, Quantizer, Ties, rules};
use crate::report::{Ranking, RecipeSummary, Report};
use crate::units::parse_bytes;

/// Choose a type for each tensor, for a given file size
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("target").args(["size", "bpw"]).required(true))]
pub struct RecipeArgs {
    /// A file written by --report, or one per shard
    #[arg(value_name = "REPORT", required = true)]
    pub reports: Vec<PathBuf>,

    /// The most that the whole quantized file may take, such as 12GiB or a number of bytes
    #[arg(long, value_parser = parse_bytes)]
    pub size: Option<u64>,

    /// The most bits per weight, as llama.cpp counts them
    #[arg(long, value_name = "BITS", value_parser = parse_bits)]
    pub bpw: Option<f64>,

    /// What decides which tensors get more bits
    #[arg(long, value_name = "SCORE", default_value = "sensitivity")]
    #[arg(value_parser = enums::ranking())]
    pub by: Ranking,

    /// The types to choose from, such as q3_K,q4_K [default: all but floats and trellis types]
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    pub types: Vec<String>,

    /// Which tensors share a type, so that a runtime can fuse them
    #[arg(long, value_name = "TENSORS", default_value = "gate-up", value_parser = enums::ties())]
    pub tie: Ties,

    /// Leave out the rounding of the output matrix's input that llama.cpp does on a CPU
    #[arg(long)]
    pub weights_only: bool,

    /// The quantizer that will read the rules
    #[arg(long, default_value = "llama", value_parser = enums::quantizer())]
    pub format: Quantizer,
}

fn parse_bits(text: &str) -> Result<f64> {
    let bits = text.parse().unwrap_or(f64::NAN);
    ensure!(
        bits > 0.0 && bits <= 1000.0,
        "expected a number of bits such as 3.5"
    );
    Ok(bits)
}

/// The rules go to `out`; a summary and the quantize command go to stderr.
pub fn run(args: &RecipeArgs, out: &mut dyn Write) -> Result<()> {
    for line in write_rules(args, out)? {
        console::line(&line);
    }
    Ok(())
}

/// Returns the lines for stderr.
pub fn write_rules(args: &RecipeArgs, out: &mut dyn Write) -> Result<Vec<String>> {
    let palette = if args.types.is_empty() {
        Palette::standard(args.format)
    } else {
        Palette::of(args.format, &args.types)?
    };
    let mut report = Report::read_all(&args.reports)?;
    if args.weights_only {
        for probe in &mut report.probes {
            probe.input_rounding = None;
        }
    }
    let planner = report.planner(args.by, &palette, args.tie)?;
    let limit = args
        .size
        .unwrap_or_else(|| planner.file_bytes(args.bpw.unwrap_or(0.0)));
    let recipe = planner.plan(limit)?;
    ensure!(
        !recipe.choices.is_empty(),
        "the model has no tensor that can be quantized"
    );
    let choices = [&recipe.choices[..], &recipe.kept].concat();
    writeln!(out, "{}", rules(&choices, args.format))?;
    out.flush()?;

    let summary = RecipeSummary {
        report: &report,
        by: args.by,
        palette: &palette,
        limit,
        recipe: &recipe,
        bits_per_weight: planner.bits_per_weight(recipe.file_bytes),
    };
    Ok(summary.lines())
}
