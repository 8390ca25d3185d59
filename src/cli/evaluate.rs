//! `lim-imatrix evaluate`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::console;
use super::flags::{PipelineFlags, add_spellings_to_help};
use crate::pipeline::evaluate::{Evaluating, EvaluationOutputs, evaluate};
use crate::pipeline::file_name;
use crate::report::EvaluationReport;

/// Compare quantized files with their base: size, perplexity, KL divergence and top-token agreement
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  lim-imatrix evaluate -m model-BF16.gguf -f held-out.txt refined.gguf --against model-Q4_K_M.gguf"
)]
#[command(mut_args(add_spellings_to_help))]
#[command(mut_arg("model", |flag| flag.help("The base model, best in BF16 or F16")))]
pub struct EvaluateArgs {
    /// Quantized copies of the model; without any, the figures that --results has kept are shown
    #[arg(value_name = "QUANT", required_unless_present = "results")]
    quants: Vec<PathBuf>,
    /// Files to compare with, such as stock mixes; each other file gets its ratio to the one nearest in size
    #[arg(long, value_name = "FILE", num_args = 1..)]
    against: Vec<PathBuf>,
    /// The tokens that are scored
    #[arg(long, value_name = "TOKENS", default_value = "second-half")]
    score: Score,
    /// Keep the figures in this file, and run only the files that it lacks
    #[arg(long, value_name = "FILE")]
    results: Option<PathBuf>,
    /// Print a model card
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Print all figures as JSON
    #[arg(long)]
    json: bool,
    /// Also write the card as a page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the plot of divergence against size, which the card then shows
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Skip the second run of each file, which rounds activations as llama.cpp does
    #[arg(long)]
    weights_only: bool,
    /// Keep checkpoints in this folder, not in the current one
    #[arg(long, value_name = "FOLDER", hide_short_help = true)]
    checkpoint_dir: Option<PathBuf>,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Score {
    /// The second half of each chunk, as in llama-perplexity
    SecondHalf,
    /// The assistant's answers in conversations
    Assistant,
}

pub fn run(args: &EvaluateArgs, out: &mut dyn Write) -> Result<()> {
    let outputs = EvaluationOutputs {
        html: args.html.as_deref(),
        svg: args.svg.as_deref(),
        results: args.results.as_deref(),
    };
    if args.quants.is_empty() && args.against.is_empty() {
        let run = &args.pipeline.run;
        return outputs.show_kept(run.replace.rule(), run.dry_run, |report| {
            args.print(report, out)
        });
    }
    let job = Evaluating {
        quants: &args.quants,
        references: &args.against,
        scores_answers: args.score == Score::Assistant,
        rounds_activations: !args.weights_only,
        outputs,
        checkpoint_folder: args.checkpoint_dir.as_deref(),
    };
    evaluate(&args.pipeline.settings()?, &job, out, |report, out| {
        args.print(report, out)
    })
}

impl EvaluateArgs {
    fn print(&self, report: &EvaluationReport, out: &mut dyn Write) -> Result<()> {
        if self.json {
            report.write_json(out)?;
        } else if self.markdown {
            let plot = self.svg.as_deref().map(file_name);
            report.write_markdown(None, plot.as_deref(), out)?;
        } else {
            report.write_table(out)?;
        }
        out.flush()?;
        for note in report.notes_on_order() {
            console::note(&note);
        }
        Ok(())
    }
}
