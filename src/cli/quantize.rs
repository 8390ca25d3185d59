//! `lim-imatrix quantize`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::flags::{PipelineFlags, PlanFlags, add_spellings_to_help, values};
use crate::pipeline::quantize::{Quantizing, quantize};
use crate::recipe::Quantizer;
use crate::units::parse_bytes;

/// Make the best file of a given size: calibrate, choose the types, round and judge
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  lim-imatrix quantize -m model-BF16.gguf --dataset chats.jsonl -f prose.txt --size Q3_K_M,Q4_K_M -o out/"
)]
#[command(mut_args(add_spellings_to_help))]
#[command(mut_arg("model", |flag| flag.help("The base model, best in BF16 or F16")))]
pub struct QuantizeArgs {
    /// A .gguf file for one size, or a folder, which also gets the imatrix, the report and a card
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    #[command(flatten)]
    plan: PlanFlags,
    /// Files to compare the results with, such as stock mixes
    #[arg(long, value_name = "FILE", num_args = 1..)]
    against: Vec<PathBuf>,
    /// Take the sensitivities from this report, and skip the probes
    #[arg(long, value_name = "FILE")]
    report: Vec<PathBuf>,
    /// Spend N times as much on the probes
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::probe_effort)]
    probe_effort: f64,
    /// Split each file into shards with at most this much of tensors, such as 48GB
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    split_max_size: Option<u64>,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

pub fn run(args: &QuantizeArgs, out: &mut dyn Write) -> Result<()> {
    let is_gguf = args
        .output
        .extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("gguf"));
    let is_folder = !is_gguf || args.output.is_dir();
    let job = Quantizing {
        targets: args.plan.targets(is_folder)?,
        policy: args.plan.policy(Quantizer::Own)?,
        counts_input_rounding: !args.plan.weights_only,
        references: &args.against,
        reports: &args.report,
        probe_effort: args.probe_effort,
        shard_bytes: args.split_max_size,
        output: &args.output,
        is_folder,
    };
    quantize(&args.pipeline.settings()?, job, out)
}
