//! The one way from settings to a finished job, behind every command that runs a model.
//!
//! A command takes the steps of a [`Pipeline`] in this order:
//!
//! 1. `open` reads the data, and opens or downloads the model.
//! 2. `load` applies the overrides, cuts the data into chunks, and binds the model.
//! 3. `plan` divides the memory for each phase of the work.
//! 4. `resume` reads a checkpoint, or says which ones are in the way.
//! 5. `announce` prints the plan, and a dry run ends there.
//! 6. `run` drives a job, with progress, checkpoints and stops. After a halt, `give_up` keeps the work.

pub mod calibrate;
pub mod console;
pub mod evaluate;
mod interrupted;
mod loading;
pub mod outputs;
mod overview;
mod progress;
pub mod quantize;
pub mod refine;
mod running;

use std::path::Path;
use std::time::Duration;

use self::console::Console;
pub use self::interrupted::Interrupted;
pub use self::loading::{MAX_CHUNK_LENGTH, file_name};
use self::outputs::Replace;
use crate::atomic::OutputGuard;
use crate::engine::{Checkpoints, Memory};
use crate::jobs::Overrides;
use crate::kernels::{Arithmetic, Kernel};
use crate::text::{ChunkOptions, Corpus, DataRequest};

/// The program's name and version, as reports record them.
pub const NAME_AND_VERSION: &str = concat!(env!("CARGO_PKG_NAME"), " ", env!("CARGO_PKG_VERSION"));

/// What every job is given.
#[derive(Clone)]
pub struct Settings<'a> {
    pub model: ModelSource<'a>,
    pub overrides: Overrides,
    pub data: DataRequest<'a>,
    /// Chunks that are cut already, in place of the data. The command that cut them gives the warnings.
    pub corpus: Option<&'a Corpus>,
    /// How the data are cut. A `chunk_size` of 0 stands for the model's training length.
    pub chunking: ChunkOptions,
    /// The threads wanted, or 0 for one on each CPU.
    pub threads: usize,
    /// The bound on resident bytes.
    pub memory_limit: Option<usize>,
    /// The arithmetic asked for. Without one, each job chooses.
    pub arithmetic: Option<Arithmetic>,
    /// A kernel's name, in place of the fastest.
    pub kernel: Option<&'a str>,
    pub console: Console,
    pub replace: Replace,
    pub is_dry_run: bool,
    pub resumes: bool,
    pub skips_bad_chunks: bool,
    /// The time between checkpoints, in place of one that follows from their cost.
    pub checkpoint_interval: Option<Duration>,
}

#[derive(Clone, Copy)]
pub enum ModelSource<'a> {
    File(&'a Path),
    Hub {
        /// `OWNER/NAME` or `OWNER/NAME:QUANT`.
        repo: &'a str,
        file: Option<&'a Path>,
        is_offline: bool,
    },
}

/// What a command has gathered on its way through the steps.
struct Pipeline<'a> {
    settings: &'a Settings<'a>,
    kernel: Kernel,
    /// 16 bits or `f32`, unless the main job has chosen 8 bits.
    arithmetic: Arithmetic,
    /// The files that the command reads and writes.
    guard: OutputGuard,
    /// The warnings that have not been printed yet.
    warnings: Vec<String>,
    /// The memory as it was at the first plan, so that all plans start from the same.
    memory: Option<Memory>,
    /// `None` until `resume`, and for a job that keeps none.
    checkpoints: Option<Checkpoints>,
    /// The plan's line on how far a resumed job has got.
    resumed: Option<String>,
}
