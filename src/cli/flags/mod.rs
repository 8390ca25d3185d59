//! The flags of every command that runs a model, and the pass that lets clap read `llama-imatrix` command lines.

pub(super) mod enums;
mod normalize;
mod plan;
mod rope;
mod table;
#[cfg(test)]
mod tests;
mod text;
pub(super) mod values;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};

pub use self::normalize::{Normalized, normalize};
pub use self::plan::PlanFlags;
use self::rope::RopeFlags;
pub use self::table::{add_spellings_to_help, long_help};
pub use self::text::DataFlags;
use self::text::TextFlags;
use super::Usage;
use crate::gguf::Value;
use crate::jobs::Overrides;
use crate::kernels::Arithmetic;
use crate::pipeline::console::{self, Console};
use crate::pipeline::outputs::Replace;
use crate::pipeline::{ModelSource, Settings};
use crate::text::ChunkOptions;
use crate::units::parse_bytes;

#[derive(Args, Clone, Debug)]
pub struct PipelineFlags {
    #[command(flatten, next_help_heading = "Model")]
    pub model: ModelFlags,
    #[command(flatten, next_help_heading = "Text")]
    pub text: TextFlags,
    #[command(flatten, next_help_heading = "Running")]
    pub run: RunFlags,
    #[command(flatten, next_help_heading = "Rotary positions")]
    rope: RopeFlags,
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
    /// Take the repository's model from the cache, without the network
    #[arg(long, hide_short_help = true)]
    pub offline: bool,
    /// Replace a metadata key; TYPE is int, float, bool or str. Repeat it or use commas for several
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_delimiter = ',', value_parser = values::key_override)]
    pub override_kv: Vec<(String, Value)>,
}

#[derive(Args, Clone, Debug)]
pub struct RunFlags {
    /// Threads to use; 0 or less is all cores
    #[arg(short, long, value_name = "N", default_value = "0", value_parser = values::threads)]
    threads: usize,
    /// The same as --threads, and wins over it
    #[arg(long, value_name = "N", value_parser = values::threads, hide_short_help = true)]
    threads_batch: Option<usize>,
    /// Bound resident memory, such as 4GiB [default: from the memory available]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    pub memory_limit: Option<u64>,
    /// Arithmetic of the products; auto calibrates a quantized model in i8 where that is faster
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    pub precision: Precision,
    /// Use this kernel, not the fastest that the CPU supports
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    pub kernel: Option<String>,
    /// Print no progress
    #[arg(short, long, visible_alias = "log-disable")]
    pub quiet: bool,
    /// Print the plan (tokens, waves, memory, disk) and stop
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
    #[command(flatten)]
    pub replace: ReplaceFlags,
}

#[derive(Args, Clone, Copy, Debug)]
pub struct ReplaceFlags {
    /// Replace an output even if it is no earlier result for this model
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Precision {
    Auto,
    I8,
    I16,
    F32,
}

impl PipelineFlags {
    pub fn settings(&self) -> Result<Settings<'_>> {
        let Self {
            model, text, run, ..
        } = self;
        let no_model = || Usage("there is no model; name one with -m or -hf".into());
        if model.hf_file.is_some() && model.path.is_some() {
            console::note(
                "no effect here: -m, because the file that -hff names goes into Hugging Face's cache",
            );
        }
        Ok(Settings {
            model: model.source().ok_or_else(no_model)?,
            overrides: self.overrides(),
            data: text.data.request()?,
            corpus: None,
            chunking: ChunkOptions {
                chunk_size: text.ctx_size.unwrap_or(0),
                skip: text.from_chunk,
                limit: text.chunks,
                ..text.data.unchunked()
            },
            threads: run.threads_batch.unwrap_or(run.threads),
            memory_limit: run.memory_limit.map(|bytes| bytes as usize),
            arithmetic: match run.precision {
                Precision::Auto => None,
                Precision::I8 => Some(Arithmetic::I8),
                Precision::I16 => Some(Arithmetic::I16),
                Precision::F32 => Some(Arithmetic::F32),
            },
            kernel: run.kernel.as_deref(),
            console: run.console(),
            replace: run.replace.rule(),
            is_dry_run: run.dry_run,
            resumes: run.resume,
            skips_bad_chunks: run.skip_bad_chunks,
            checkpoint_interval: run.checkpoint_interval.map(Duration::from_secs_f64),
        })
    }

    pub fn overrides(&self) -> Overrides {
        Overrides {
            keys: self.model.override_kv.clone(),
            rope: self.rope.overrides(),
        }
    }
}

impl ModelFlags {
    pub fn source(&self) -> Option<ModelSource<'_>> {
        let Some(repo) = &self.hf_repo else {
            return self.path.as_deref().map(ModelSource::File);
        };
        Some(ModelSource::Hub {
            repo,
            // As in ik_llama.cpp, -m names the file in the repository unless -hff does.
            file: self
                .hf_file
                .as_deref()
                .map(Path::new)
                .or(self.path.as_deref()),
            is_offline: self.offline,
        })
    }
}

impl RunFlags {
    pub fn console(&self) -> Console {
        Console {
            is_quiet: self.quiet,
        }
    }
}

impl ReplaceFlags {
    pub fn rule(self) -> Replace {
        Replace { force: self.force }
    }
}
