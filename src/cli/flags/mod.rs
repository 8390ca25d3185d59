//! The main job's flags as typed, and the pass that lets clap read `llama-imatrix` command lines.

pub(super) mod enums;
mod normalize;
mod rope;
mod suggest;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod values;

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};

pub use normalize::{Normalized, normalize};
pub use rope::{RopeFlags, RopeScaling};
pub use table::long_help;
pub use text::{DataFlags, TextFlags};
pub use values::{MAX_CHUNK_LENGTH, Unsettable, seconds};

use super::outputs::ReplaceFlags;
use crate::atomic;
use crate::gguf::Value;
use crate::imatrix::Format;
use crate::units::parse_bytes;

pub const USUAL_OUTPUT_FREQUENCY: usize = 10;

#[derive(Args, Clone, Debug)]
#[command(args_override_self = true, disable_version_flag = true)]
#[command(mut_args(table::add_spellings_to_help), after_long_help = long_help())]
pub struct JobFlags {
    /// Print the version and the kernel in use
    #[arg(short = 'V', long)]
    pub version: bool,
    #[command(flatten, next_help_heading = "Model")]
    pub model: ModelFlags,
    #[command(flatten, next_help_heading = "Calibration text")]
    pub text: TextFlags,
    #[command(flatten, next_help_heading = "Importance matrix")]
    pub output: OutputFlags,
    #[command(flatten, next_help_heading = "Scores and reports")]
    pub scores: ScoreFlags,
    #[command(flatten, next_help_heading = "Running")]
    pub run: RunFlags,
    #[command(flatten, next_help_heading = "Rotary positions")]
    pub rope: RopeFlags,
}

#[derive(Args, Clone, Debug)]
pub struct ModelFlags {
    /// The GGUF model, or any shard of a split one; with -hf, the file to fetch
    #[arg(id = "model", short, long = "model", value_name = "FILE")]
    pub path: Option<PathBuf>,
    /// Fetch the model from Hugging Face
    #[arg(long, value_name = "REPO[:QUANT]")]
    pub hf_repo: Option<String>,
    /// The file to fetch from that repository, in place of QUANT
    #[arg(
        long,
        value_name = "FILE",
        requires = "hf_repo",
        hide_short_help = true
    )]
    pub hf_file: Option<String>,
    /// A file that holds the model's prediction layers apart; implies --nextn
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    pub model_draft: Option<PathBuf>,
    /// Take the repository's model from the cache, without the network
    #[arg(long, hide_short_help = true)]
    pub offline: bool,
    /// Replace a metadata key; TYPE is int, float, bool or str. Repeat it or use commas for several
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_delimiter = ',', value_parser = values::key_override)]
    pub override_kv: Vec<(String, Value)>,
}

#[derive(Args, Clone, Debug)]
pub struct OutputFlags {
    /// Where to write the imatrix [default: imatrix.dat]
    #[arg(
        id = "output",
        short,
        long = "output",
        alias = "output-file",
        value_name = "FILE"
    )]
    named: Option<PathBuf>,
    #[command(flatten)]
    pub replace: ReplaceFlags,
    /// Its format [default: gguf if the name ends in .gguf, else dat]
    #[arg(
        long = "output-format",
        value_name = "FORMAT",
        hide_possible_values = true,
        value_parser = enums::output_format()
    )]
    pub format: Option<Format>,
    /// Rewrite the output once N more chunks are done; 0 writes it only at the end
    #[arg(long, value_name = "N", default_value_t = USUAL_OUTPUT_FREQUENCY, hide_short_help = true)]
    pub output_frequency: usize,
    /// Keep a copy named OUTPUT.at_N every N chunks; 0 keeps none
    #[arg(long, value_name = "N", default_value_t = 0, hide_short_help = true)]
    pub save_frequency: usize,
    /// Also write entries for the layers that predict further tokens (NextN, MTP)
    #[arg(long)]
    pub nextn: bool,
    /// Also write an entry for the output tensor
    #[arg(long)]
    pub process_output: bool,
    /// The name of the output tensor: token_embd.weight for a model with tied embeddings
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    pub output_tensor_name: Option<String>,
    /// Add an imatrix of either format; with no text, merge or convert. Repeat it or use commas for
    /// several
    #[arg(long = "in-file", value_name = "FILE", value_delimiter = ',')]
    pub in_files: Vec<PathBuf>,
    /// Print the statistics of one --in-file and stop
    #[arg(long)]
    pub show_statistics: bool,
}

#[derive(Args, Clone, Debug)]
pub struct ScoreFlags {
    /// Rank layers, attention and FFN by cosine similarity
    #[arg(long)]
    pub layer_similarity: bool,
    /// Print LIM scores for each layer and each kind of tensor
    #[arg(long)]
    pub lim_scores: bool,
    /// Score layers from their weights: ZD and the spectral norm
    #[arg(long)]
    pub weight_scores: bool,
    /// Measure what quantizing each tensor costs, for `recipe`
    #[arg(long)]
    pub sensitivity: bool,
    /// Spend N times as much on --sensitivity: 0.25 for a quick look, 4 for less noise
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::probe_effort)]
    pub probe_effort: f64,
    /// Write all scores as JSON, for `rank` and `recipe`
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Write all scores as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Skip the perplexity
    #[arg(long, overrides_with = "ppl")]
    pub no_ppl: bool,
    /// Compute the perplexity (the default)
    #[arg(long, hide_short_help = true)]
    ppl: bool,
}

#[derive(Args, Clone, Debug)]
pub struct RunFlags {
    #[command(flatten)]
    pub compute: ComputeFlags,
    /// Print the plan (tokens, waves, memory, coverage) and stop
    #[arg(long)]
    pub dry_run: bool,
    /// Go on from the last checkpoint, if there is one
    #[arg(long)]
    pub resume: bool,
    /// Leave out a chunk that gives NaN or infinity, and go on
    #[arg(long, hide_short_help = true)]
    pub skip_bad_chunks: bool,
    /// Time between checkpoints [default: from what one costs]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, hide_short_help = true)]
    pub checkpoint_interval: Option<f64>,
    /// Do share I of N of the chunks, counted from 1
    #[arg(long, value_name = "I/N", value_parser = values::shard)]
    pub shard: Option<(usize, usize)>,
}

#[derive(Args, Clone, Debug)]
pub struct ComputeFlags {
    /// Threads to use; 0 or less is all cores
    #[arg(short, long, value_name = "N", default_value = "0", value_parser = values::threads)]
    threads: usize,
    /// The same as --threads, and wins over it
    #[arg(long, value_name = "N", value_parser = values::threads, hide_short_help = true)]
    threads_batch: Option<usize>,
    /// Bound resident memory, such as 4GiB [default: from the memory available]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    pub memory_limit: Option<u64>,
    /// Arithmetic of the products; f32 is the slower reference
    #[arg(long, value_name = "TYPE", default_value = "i16")]
    pub precision: Precision,
    /// Use this kernel, not the fastest that the CPU supports
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    pub kernel: Option<String>,
    /// Print no progress
    #[arg(short, long, visible_alias = "log-disable")]
    pub quiet: bool,
}

impl OutputFlags {
    pub fn path(&self) -> &Path {
        self.named.as_deref().unwrap_or(Path::new("imatrix.dat"))
    }

    pub fn is_named(&self) -> bool {
        self.named.is_some()
    }

    pub fn format(&self) -> Format {
        self.format.unwrap_or_else(|| Format::for_path(self.path()))
    }

    /// Returns the name of the copy that `--save-frequency` keeps at this many chunks, if it keeps
    /// one.
    pub fn snapshot_after(&self, chunks: usize) -> Option<PathBuf> {
        let is_due = self.save_frequency > 0 && chunks.is_multiple_of(self.save_frequency);
        if !is_due || atomic::is_stream(self.path()) {
            return None;
        }
        Some(self.snapshot_path(chunks))
    }

    pub fn snapshot_path(&self, chunks: usize) -> PathBuf {
        self.path().with_added_extension(format!("at_{chunks}"))
    }
}

impl ScoreFlags {
    pub fn needs_similarity(&self) -> bool {
        self.layer_similarity || self.lim_scores || self.report.is_some() || self.html.is_some()
    }
}

impl ComputeFlags {
    /// Returns the number of threads asked for. 0 is all cores.
    pub fn threads(&self) -> usize {
        self.threads_batch.unwrap_or(self.threads)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Precision {
    I16,
    F32,
}
