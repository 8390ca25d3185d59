//! The flags of `refine`.

use std::path::PathBuf;

use crate::cli::flags::{ComputeFlags, TextFlags, seconds};
use crate::cli::outputs::ReplaceFlags;

/// Round quantized files again with error feedback: the same types and size, and less error
#[derive(Debug, clap::Args)]
pub struct RefineArgs {
    /// The model that the files were quantized from, best in BF16 or F16
    #[arg(short, long, value_name = "BASE")]
    pub model: PathBuf,
    /// The quantized files, which are left as they are; of a split one, any shard
    #[arg(value_name = "QUANT", required = true)]
    pub quants: Vec<PathBuf>,
    /// The refined file; for several, a folder in which they keep their names
    #[arg(short, long, value_name = "PATH")]
    pub output: PathBuf,
    #[command(flatten)]
    pub replace: ReplaceFlags,
    #[command(flatten)]
    pub text: TextFlags,
    #[command(flatten)]
    pub compute: ComputeFlags,
    /// Print the plan (tokens, memory, disk, tensors) and stop
    #[arg(long)]
    pub dry_run: bool,
    /// Go on from the last checkpoint, if there is one
    #[arg(long)]
    pub resume: bool,
    /// Time between checkpoints [default: from what one costs]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, hide_short_help = true)]
    pub checkpoint_interval: Option<f64>,
}
