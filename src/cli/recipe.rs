//! `lim-imatrix recipe`: rules that make `llama-quantize` write the best file of a given size.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::console;
use crate::quant::GgmlType;
use crate::recipe::{Palette, Quantizer, Recipe, Ties, nearest_label, quantize_command, rules};
use crate::report::{Ranking, Report};
use crate::units::{format_bytes, parse_bytes};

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
    pub by: Ranking,

    /// The types to choose from, such as q3_K,q4_K [default: all but floats and trellis types]
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    pub types: Vec<String>,

    /// Which tensors share a type, so that a runtime can fuse them
    #[arg(long, value_name = "TENSORS", default_value = "gate-up")]
    pub tie: Ties,

    /// Leave out the rounding of the output matrix's input that llama.cpp does on a CPU
    #[arg(long)]
    pub weights_only: bool,

    /// The quantizer that will read the rules
    #[arg(long, default_value = "llama")]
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
    write_rules(args, out)?
        .iter()
        .for_each(|note| console::line(note));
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
        report
            .probes
            .iter_mut()
            .for_each(|probe| probe.input_rounding = None);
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
    writeln!(
        out,
        "{}",
        rules(&[&recipe.choices[..], &recipe.kept].concat(), args.format)
    )?;
    out.flush()?;

    let bytes = recipe.file_bytes;
    let mut notes = type_table(&recipe, &palette);
    let bits = planner.bits_per_weight(bytes);
    notes.push(format!(
        "size: {} (at most {bytes} bytes), {bits:.3} bits per weight",
        format_bytes(bytes)
    ));
    if args.by == Ranking::Sensitivity {
        notes.push(format!("predicted KL divergence: {:.5}", recipe.cost));
        notes.extend(rounding_note(&report, &recipe));
    }
    notes.extend(
        report
            .incompleteness()
            .map(|warning| format!("warning: {warning}")),
    );
    if bytes < limit - limit / 100 {
        notes.push(format!(
            "warning: the file is {:.1}% smaller than asked, because these types allow no size nearer to it",
            100.0 * (limit - bytes) as f64 / limit as f64
        ));
    }
    let requantize = recipe.choices.iter().any(|choice| choice.requantized);
    if requantize {
        notes.push(
            "warning: the calibrated file is quantized; use the original below if you have it"
                .to_owned(),
        );
    }
    // Shards each name their own imatrix, and the merged one's name is not known here.
    let imatrix = Some(report.calibration.imatrix.as_str()).filter(|name| !name.is_empty());
    notes.push("With the rules saved as recipe.txt, run:".to_owned());
    notes.push(quantize_command(
        args.format,
        imatrix.unwrap_or("imatrix.dat"),
        &report.model.file,
        requantize,
        nearest_label(&recipe.choices, bits),
    ));
    Ok(notes)
}

/// Explains why `evaluate` may find the recipe worse than a stock mix.
fn rounding_note(report: &Report, recipe: &Recipe) -> Option<String> {
    let [short_blocks, long_blocks] = report
        .probes
        .iter()
        .find_map(|probe| probe.input_rounding)?;
    (long_blocks - short_blocks > recipe.cost / 4.0).then(|| {
        format!(
            "note: on a CPU, llama.cpp's rounding of the output matrix's input adds up to {long_blocks:.3} to this \
             model's divergence. The recipe allows for that, which `evaluate` does not count; --weights-only \
             leaves it out."
        )
    })
}

fn type_table(recipe: &Recipe, palette: &Palette) -> Vec<String> {
    let mut totals = BTreeMap::<_, (usize, u64)>::new();
    for choice in &recipe.choices {
        let (tensors, bytes) = totals.entry(choice.ty.name()).or_default();
        *tensors += 1;
        *bytes += choice.bytes;
    }
    let row = |(name, (tensors, bytes))| {
        let asked_for = GgmlType::from_name(name).is_some_and(|ty| palette.contains(ty));
        let remark = if asked_for {
            ""
        } else {
            "  fallback: no allowed type suits these"
        };
        format!("{name:<8} {tensors:7} {:>11}{remark}", format_bytes(bytes))
    };
    let heading = format!("{:<8} {:>7} {:>11}", "type", "tensors", "size");
    [heading]
        .into_iter()
        .chain(totals.into_iter().map(row))
        .collect()
}
