//! `lim-imatrix evaluate`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::console;
use super::flags::{PipelineFlags, add_spellings_to_help};
use crate::pipeline::evaluate::{Evaluating, evaluate};

/// Compare quantized files with their base: size, perplexity, KL divergence and top-token agreement
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  lim-imatrix evaluate -m model-BF16.gguf -f held-out.txt model-Q4_K_M.gguf refined.gguf"
)]
#[command(mut_args(add_spellings_to_help))]
#[command(mut_arg("model", |flag| flag.help("The base model, best in BF16 or F16")))]
pub struct EvaluateArgs {
    /// Quantized copies of the model
    #[arg(value_name = "QUANT", required = true)]
    quants: Vec<PathBuf>,
    /// Print all figures as a table for a model card
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Print all figures as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with all figures, and divergence against size
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Skip the second run of each file, which rounds activations as llama.cpp does
    #[arg(long)]
    weights_only: bool,
    /// Keep checkpoints in this folder, not in the current one
    #[arg(long, value_name = "FOLDER", hide_short_help = true)]
    checkpoint_dir: Option<PathBuf>,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

pub fn run(args: &EvaluateArgs, out: &mut dyn Write) -> Result<()> {
    let job = Evaluating {
        quants: &args.quants,
        rounds_activations: !args.weights_only,
        html: args.html.as_deref(),
        checkpoint_folder: args.checkpoint_dir.as_deref(),
    };
    evaluate(&args.pipeline.settings()?, &job, out, |report, out| {
        if args.json {
            report.write_json(out)?;
        } else if args.markdown {
            report.write_markdown(out)?;
        } else {
            report.write_table(out)?;
        }
        out.flush()?;
        for note in report.notes_on_order() {
            console::note(&note);
        }
        Ok(())
    })
}
