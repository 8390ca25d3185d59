//! The command without a name: calibrates, or else merges or describes imatrices.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::console::{self, Stdout};
use super::flags::{self, PipelineFlags, enums, values};
use super::{Usage, statistics};
use crate::imatrix::Format;
use crate::pipeline::calibrate::{
    Calibration, Merging, Output, Scores, USUAL_OUTPUT_FREQUENCY, calibrate, merge,
};

#[derive(Args, Clone, Debug)]
#[command(
    args_override_self = true,
    disable_version_flag = true,
    mut_args(flags::add_spellings_to_help)
)]
pub struct JobFlags {
    /// Print the version and the kernel in use
    #[arg(short = 'V', long)]
    pub version: bool,
    #[command(flatten)]
    pub pipeline: PipelineFlags,
    #[command(flatten, next_help_heading = "Importance matrix")]
    output: OutputFlags,
    #[command(flatten, next_help_heading = "Scores and reports")]
    scores: ScoreFlags,
}

#[derive(Args, Clone, Debug)]
struct OutputFlags {
    /// Where to write the imatrix [default: imatrix.dat]
    #[arg(
        id = "output",
        short,
        long = "output",
        alias = "output-file",
        value_name = "FILE"
    )]
    named: Option<PathBuf>,
    /// Its format [default: gguf if the name ends in .gguf, else dat]
    #[arg(
        long = "output-format",
        value_name = "FORMAT",
        hide_possible_values = true,
        value_parser = enums::output_format()
    )]
    format: Option<Format>,
    /// Rewrite the output once N more chunks are done; 0 writes it only at the end
    #[arg(long, value_name = "N", default_value_t = USUAL_OUTPUT_FREQUENCY, hide_short_help = true)]
    output_frequency: usize,
    /// Keep a copy named OUTPUT.at_N every N chunks; 0 keeps none
    #[arg(long, value_name = "N", default_value_t = 0, hide_short_help = true)]
    save_frequency: usize,
    /// Also write entries for the layers that predict further tokens (NextN, MTP)
    #[arg(long)]
    nextn: bool,
    /// A file that holds the model's prediction layers apart; implies --nextn
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    model_draft: Option<PathBuf>,
    /// A file that holds the model's table of per-layer embeddings apart. Repeat it or use commas for several
    #[arg(
        long,
        value_name = "FILE",
        value_delimiter = ',',
        hide_short_help = true
    )]
    ple: Vec<PathBuf>,
    /// Also write an entry for the output tensor
    #[arg(long)]
    process_output: bool,
    /// Add an imatrix of either format; with no text, merge or convert. Repeat it or use commas for
    /// several
    #[arg(long = "in-file", value_name = "FILE", value_delimiter = ',')]
    in_files: Vec<PathBuf>,
    /// Do share I of N of the chunks, counted from 1
    #[arg(long, value_name = "I/N", value_parser = values::shard)]
    shard: Option<(usize, usize)>,
    /// Print the statistics of one --in-file and stop
    #[arg(long)]
    show_statistics: bool,
}

#[derive(Args, Clone, Debug)]
struct ScoreFlags {
    /// Rank layers, attention and FFN by cosine similarity
    #[arg(long)]
    layer_similarity: bool,
    /// Print LIM scores for each layer and each kind of tensor
    #[arg(long)]
    lim_scores: bool,
    /// Score layers from their weights: ZD and the spectral norm
    #[arg(long)]
    weight_scores: bool,
    /// Measure what quantizing each tensor costs, for `recipe`
    #[arg(long)]
    sensitivity: bool,
    /// Spend N times as much on --sensitivity: 0.25 for a quick look, 4 for less noise
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::probe_effort)]
    probe_effort: f64,
    /// Write all scores as JSON, for `rank` and `recipe`
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write all scores as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Skip the perplexity
    #[arg(long, overrides_with = "ppl")]
    no_ppl: bool,
    /// Compute the perplexity (the default)
    #[arg(long, hide_short_help = true)]
    ppl: bool,
}

impl JobFlags {
    pub fn calibration(&self) -> Calibration<'_> {
        let Self { output, scores, .. } = self;
        Calibration {
            draft: output.model_draft.as_deref(),
            further_files: &output.ple,
            runs_prediction_layers: output.nextn,
            records_output: output.process_output,
            shard: output.shard.unwrap_or((1, 1)),
            in_files: &output.in_files,
            output: Output {
                named: output.named.as_deref(),
                format: output.format,
                frequency: output.output_frequency,
                copy_frequency: output.save_frequency,
            },
            scores: Scores {
                perplexity: !scores.no_ppl,
                layer_similarity: scores.layer_similarity,
                lim_scores: scores.lim_scores,
                weight_scores: scores.weight_scores,
                probe_effort: scores.sensitivity.then_some(scores.probe_effort),
                report: scores.report.as_deref(),
                html: scores.html.as_deref(),
            },
        }
    }
}

pub fn run(flags: &JobFlags, out: &mut Stdout) -> Result<()> {
    let job = flags.calibration();
    if flags.output.show_statistics {
        show_statistics(&flags.pipeline, &job, out)
    } else if !job.in_files.is_empty() && flags.pipeline.text.data.is_empty() {
        merge_files(&flags.pipeline, &job)
    } else {
        calibrate(&flags.pipeline.settings()?, &job, out)
    }
}

fn show_statistics(flags: &PipelineFlags, job: &Calibration, out: &mut Stdout) -> Result<()> {
    let [path] = job.in_files else {
        return Err(Usage("--show-statistics needs exactly one --in-file".into()).into());
    };
    for warning in statistics::show_statistics(path, flags.text.chunk_size_of_dat(), out)? {
        console::warn(&warning);
    }
    Ok(())
}

fn merge_files(flags: &PipelineFlags, job: &Calibration) -> Result<()> {
    let scores = &job.scores;
    if scores.needs_similarity() || scores.weight_scores || scores.probe_effort.is_some() {
        let cause = "scores and reports need a model and a text; merge-reports joins reports";
        return Err(Usage(cause.into()).into());
    }
    let settings = Merging {
        model: flags.model.source(),
        overrides: flags.overrides(),
        chunk_size_of_dat: flags.text.chunk_size_of_dat(),
        console: flags.run.console(),
        replace: flags.run.replace.rule(),
        is_dry_run: flags.run.dry_run,
    };
    merge(&settings, job)
}
