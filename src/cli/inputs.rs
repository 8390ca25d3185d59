//! From flags to a model, chunks and threads, for the main job and for `evaluate`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::Usage;
use super::console::Console;
use super::flags::{ModelFlags, Precision, RopeFlags, RopeScaling, TextFlags};
use super::progress::{Progress, Unit};
use crate::gguf::{Gguf, Value};
use crate::hub;
use crate::kernels::Arithmetic;
use crate::model::{Halt, Model, ModelOptions, RopeOverrides, Scaling};
use crate::tokenizer::{self, ChunkOptions, Text, Tokenizer};

pub struct Corpus {
    pub chunks: Vec<Vec<u32>>,
    pub names: Vec<String>,
    pub bos: Option<u32>,
    pub warnings: Vec<String>,
}

pub fn load_text(flags: &TextFlags) -> Result<Text> {
    if flags.sources().is_empty() {
        return Err(Usage("there is no text; name a file with -f".into()).into());
    }
    Text::load(flags.sources(), flags.escape)
}

pub fn check_model_is_named(flags: &ModelFlags) -> Result<()> {
    let is_named = flags.path.is_some() || flags.hf_repo.is_some();
    is_named.then_some(()).ok_or_else(|| Usage("there is no model; name one with -m or -hf".into()).into())
}

/// Downloads the model if it has to.
pub fn model_path(flags: &ModelFlags, console: Console) -> Result<PathBuf> {
    let Some(repo) = &flags.hf_repo else { return Ok(flags.path.clone().unwrap_or_default()) };
    let mut current: Option<(String, Progress)> = None;
    hub::fetch_model(repo, flags.hf_file.as_deref(), flags.offline, &mut |event| {
        let (name, done, total) = match event {
            hub::Event::Bytes { file, done, total } => (file, done, total),
            hub::Event::Note(note) => {
                current = None;
                return console.say(note);
            }
        };
        current.take_if(|(shown, _)| shown != name);
        let start =
            || (name.to_owned(), Progress::new(console, name, Unit::Bytes, done as f64, total as f64));
        let (_, progress) = current.get_or_insert_with(start);
        progress.advance(done as f64 - progress.done());
    })
}

/// Returns a warning for each key that the model did not have.
pub fn override_keys(gguf: &mut Gguf, overrides: &[(String, Value)]) -> Vec<String> {
    let added = overrides.iter().filter(|(key, value)| gguf.metadata.set(key, value.clone()).is_none());
    added.map(|(key, _)| format!("--override-kv adds {key}, which the model did not have")).collect()
}

pub fn rope_overrides(flags: &RopeFlags) -> RopeOverrides {
    RopeOverrides {
        scaling: flags.rope_scaling.map(|scaling| match scaling {
            RopeScaling::None => Scaling::None,
            RopeScaling::Linear => Scaling::Linear,
            RopeScaling::Yarn => Scaling::Yarn,
        }),
        base: flags.rope_freq_base,
        frequency_scale: flags.freq_scale(),
        original_context: flags.yarn_orig_ctx,
        extrapolation: flags.yarn_ext_factor,
        magnitude: flags.yarn_attn_factor,
        beta_fast: flags.yarn_beta_fast,
        beta_slow: flags.yarn_beta_slow,
    }
}

/// Cuts the text with the model's vocabulary, and binds the model for chunks of that length.
pub fn load(
    gguf: Gguf,
    path: &Path,
    text: &Text,
    flags: &TextFlags,
    options: ModelOptions,
) -> Result<(Model, Corpus)> {
    let unusable = || format!("cannot use {}", path.display());
    Model::check_kind(&gguf).with_context(unusable)?;
    let tokenizer = Tokenizer::from_metadata(&gguf.metadata).with_context(unusable)?;
    let cutting = ChunkOptions {
        chunk_size: flags.ctx_size,
        skip: flags.from_chunk,
        limit: flags.chunks,
        parse_special: flags.parse_special,
        split_on: flags.split_on.clone(),
    };
    let cut = tokenizer::chunks(&tokenizer, text, &cutting)?;
    let mut warnings = [&text.warnings[..], &cut.warnings].concat();
    let context = cut.chunks.iter().map(Vec::len).max().unwrap_or(1);
    let model = Model::bind(gguf, &ModelOptions { context, ..options }).with_context(unusable)?;
    let (tokens, rows) = (tokenizer.vocab_len(), model.vocabulary());
    ensure!(
        tokens <= rows,
        "{}: its vocabulary has {tokens} tokens, but token_embd.weight only {rows} rows",
        unusable()
    );
    let trained = model.gguf.metadata.usize(&format!("{}.context_length", model.architecture))?;
    if let Some(trained) = trained.filter(|&trained| trained < context) {
        warnings
            .push(format!("the model was trained on {trained} tokens of context, and chunks have {context}"));
    }
    Ok((model, Corpus { chunks: cut.chunks, names: text.names.clone(), bos: tokenizer.bos(), warnings }))
}

pub fn arithmetic(precision: Precision) -> Arithmetic {
    if precision == Precision::F32 { Arithmetic::F32 } else { Arithmetic::I16 }
}

/// 0 is all cores.
pub fn thread_pool(threads: usize) -> Result<ThreadPool> {
    ThreadPoolBuilder::new().num_threads(threads).build().context("cannot start the threads")
}

/// `place` names the sequence.
pub fn describe_halt(halt: &Halt, place: impl Fn(usize) -> String) -> anyhow::Error {
    match halt {
        Halt::Stopped => anyhow!("the run was stopped"),
        Halt::Changed(change) => anyhow!("{change}"),
        Halt::NotFinite { tensor, in_weights, sequence } => {
            let part = if *in_weights { "weights" } else { "input" };
            anyhow!("NaN or infinity in the {part} of {tensor}, in {}", place(*sequence))
        }
    }
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
