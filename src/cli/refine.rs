//! `lim-imatrix refine`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::flags::{PipelineFlags, add_spellings_to_help};
use crate::pipeline::refine::{Refining, refine};

/// Round quantized files again with error feedback: the same types and size, and less error
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  lim-imatrix refine -m model-BF16.gguf -f calib.txt model-Q4_K_M.gguf -o refined.gguf"
)]
#[command(mut_args(add_spellings_to_help))]
#[command(mut_arg("model", |flag| flag.help("The model that the files were quantized from, best in BF16 or F16")))]
pub struct RefineArgs {
    /// The quantized files, which are left as they are; of a split one, any shard
    #[arg(value_name = "QUANT", required = true)]
    quants: Vec<PathBuf>,
    /// The refined file; for several, a folder in which they keep their names
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    #[command(flatten)]
    pipeline: PipelineFlags,
}

pub fn run(args: &RefineArgs, out: &mut dyn Write) -> Result<()> {
    let job = Refining {
        quants: &args.quants,
        output: &args.output,
    };
    refine(&args.pipeline.settings()?, &job, out)
}
