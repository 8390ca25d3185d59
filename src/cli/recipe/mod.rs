//! `lim-imatrix recipe`: rules that make `llama-quantize` write the best file of a given size.

mod ladder;
mod targets;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::targets::{SizeTarget, parse_bits};
use super::console;
use super::flags::ReplaceFlags;
use super::flags::enums;
use crate::atomic::OutputGuard;
use crate::cli::Usage;
use crate::recipe::{Palette, Pin, Quantizer, Ties, TypePolicy};
use crate::report::{Ranking, RecipeSummary, Report};

/// Choose a type for each tensor, for a given file size
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("target").args(["size", "bpw"]).required(true).multiple(true))]
pub struct RecipeArgs {
    /// A file written by --report, or one per shard
    #[arg(value_name = "REPORT", required = true)]
    pub reports: Vec<PathBuf>,

    /// The most that the whole quantized file may take, such as 12GiB, or a GGUF file to match
    #[arg(long, value_name = "SIZE,...")]
    pub size: Vec<String>,

    /// The most bits per weight, as llama.cpp counts them
    #[arg(long, value_name = "BITS,...", value_delimiter = ',', value_parser = parse_bits)]
    pub bpw: Vec<f64>,

    /// Write a recipe for each size into this folder, and print a table of them
    #[arg(short, long, value_name = "FOLDER")]
    pub output: Option<PathBuf>,

    #[command(flatten)]
    replace: ReplaceFlags,

    /// Give the tensors that REGEX matches one of these types, inside the size; the first match wins
    #[arg(long, value_name = "REGEX=TYPE,...")]
    pub pin: Vec<String>,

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

/// The rules, or a ladder's table, go to `out`. A summary and the quantize commands go to stderr.
pub fn run(args: &RecipeArgs, out: &mut dyn Write) -> Result<()> {
    for line in write_rules(args, out)? {
        console::line(&line);
    }
    Ok(())
}

/// Returns the lines for stderr.
pub fn write_rules(args: &RecipeArgs, out: &mut dyn Write) -> Result<Vec<String>> {
    let targets = args.targets()?;
    let policy = args.policy()?;
    let mut report = Report::read_all(&args.reports)?;
    if args.weights_only {
        for probe in &mut report.probes {
            probe.input_rounding = None;
        }
    }
    let planner = report.planner(args.by, &policy)?;
    let mut summaries = vec![];
    for target in &targets {
        let limit = target.file_bytes(&planner);
        let recipe = planner.plan(limit)?;
        ensure!(
            !recipe.choices.is_empty(),
            "the model has no tensor that can be quantized"
        );
        summaries.push(RecipeSummary {
            report: &report,
            by: args.by,
            policy: &policy,
            limit,
            bits_per_weight: planner.bits_per_weight(recipe.file_bytes),
            recipe,
        });
    }
    if let Some(folder) = &args.output {
        let mut guard = OutputGuard::default();
        guard.protect(&args.reports, "a report to read");
        guard.protect(
            targets.iter().flat_map(|target| &target.files),
            "a file to match",
        );
        return ladder::write(folder, args.replace, guard, &targets, summaries, out);
    }
    writeln!(out, "{}", summaries[0].rules())?;
    out.flush()?;
    Ok(summaries[0].lines())
}

impl RecipeArgs {
    fn targets(&self) -> Result<Vec<SizeTarget>> {
        let mut targets: Vec<_> = self.bpw.iter().copied().map(SizeTarget::of_bits).collect();
        for sizes in &self.size {
            targets.extend(SizeTarget::parse_all(sizes)?);
        }
        // Each shard of one file gives the same target.
        targets.dedup_by(|next, first| !next.files.is_empty() && next.files == first.files);
        if targets.len() > 1 && self.output.is_none() {
            let cause =
                "several sizes need -o FOLDER; a comma separates sizes, and a fraction has a point";
            return Err(Usage(cause.into()).into());
        }
        Ok(targets)
    }

    fn policy(&self) -> Result<TypePolicy> {
        let palette = if self.types.is_empty() {
            Palette::standard(self.format)
        } else {
            Palette::of(self.format, &self.types)?
        };
        let pins = self.pin.iter().map(|pin| Pin::parse(pin, self.format));
        Ok(TypePolicy {
            palette,
            pins: pins.collect::<Result<_>>()?,
            ties: self.tie,
        })
    }
}
