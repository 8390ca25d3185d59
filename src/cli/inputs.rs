//! From flags to a model and chunks, for every command that runs one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::console::{self, Console};
use super::flags::{
    ComputeFlags, DataFlags, MAX_CHUNK_LENGTH, ModelFlags, Precision, RopeFlags, RopeScaling,
    TextFlags,
};
use super::progress::{Progress, Unit};
use super::threads;
use super::usage::Usage;
use crate::engine::{Memory, PlanOptions, allowed_cpus};
use crate::gguf::{Gguf, Value};
use crate::hub;
use crate::kernels::Arithmetic;
use crate::model::{Halt, Model, ModelOptions, RopeOverrides, Scaling};
use crate::text::{CalibrationData, ChunkOptions, Corpus, Tokenizer};

/// Cuts the text with a vocabulary of the model in `gguf`.
pub fn cut_text(
    tokenizer: &Tokenizer,
    gguf: &Gguf,
    data: &CalibrationData,
    flags: &TextFlags,
    memory_limit: Option<u64>,
) -> Result<Corpus> {
    let chunk_size = match flags.ctx_size {
        Some(tokens) => tokens,
        None => trained_context(gguf)?
            .filter(|tokens| (1..=MAX_CHUNK_LENGTH).contains(tokens))
            .context("-c 0 asks for the model's training length, but it gives no usable one")?,
    };
    let options = ChunkOptions {
        chunk_size,
        skip: flags.from_chunk,
        limit: flags.chunks,
        parse_special: flags.data.parse_special,
        split_on: flags.data.marker(),
        memory: room_for_text(memory_limit),
    };
    let corpus = Corpus::cut(data, tokenizer, &gguf.metadata, &options)?;
    for note in &corpus.notes {
        console::note(note);
    }
    Ok(corpus)
}

fn room_for_text(memory_limit: Option<u64>) -> usize {
    // A limit that leaves less than this is too small for the run too, and the plan says by how much.
    const LEAST: usize = 16 << 20;
    let memory = Memory::measure();
    let limit = memory_limit.map_or(memory.available, |bytes| bytes as usize);
    limit.saturating_sub(memory.resident).max(LEAST)
}

pub fn load_data(flags: &DataFlags) -> Result<CalibrationData> {
    if flags.is_empty() {
        return Err(Usage("there is no text; name a file with -f or --dataset".into()).into());
    }
    CalibrationData::load(&flags.request())
}

pub fn check_model_is_named(flags: &ModelFlags) -> Result<()> {
    if flags.path.is_none() && flags.hf_repo.is_none() {
        return Err(Usage("there is no model; name one with -m or -hf".into()).into());
    }
    Ok(())
}

/// Downloads the model if it has to.
pub fn model_path(flags: &ModelFlags, console: Console) -> Result<PathBuf> {
    let Some(repo) = &flags.hf_repo else {
        return Ok(flags.path.clone().unwrap_or_default());
    };
    let mut current: Option<(String, Progress)> = None;
    // As in ik_llama.cpp, -m names the file in the repository unless -hff does.
    let named = flags.path.as_deref().map(Path::to_string_lossy);
    if flags.hf_file.is_some() && named.is_some() {
        console::note(
            "no effect here: -m, because the file that -hff names goes into Hugging Face's cache",
        );
    }
    hub::fetch_model(
        repo,
        flags.hf_file.as_deref().or(named.as_deref()),
        flags.offline,
        &mut |event| {
            let (name, done, total) = match event {
                hub::Event::Bytes { file, done, total } => (file, done, total),
                hub::Event::Note(note) => {
                    current = None;
                    return console.say(note);
                }
            };
            current.take_if(|(shown, _)| shown != name);
            let (_, progress) = current.get_or_insert_with(|| {
                let progress = Progress::new(console, name, Unit::Bytes, done as f64, total as f64);
                (name.to_owned(), progress)
            });
            progress.advance(done as f64 - progress.done());
        },
    )
}

/// Returns a warning for each key that the model did not have.
pub fn override_keys(gguf: &mut Gguf, overrides: &[(String, Value)]) -> Vec<String> {
    let added = overrides
        .iter()
        .filter(|(key, value)| gguf.metadata.set(key, value.clone()).is_none());
    added
        .map(|(key, _)| format!("--override-kv adds {key}, which the model did not have"))
        .collect()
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

fn trained_context(gguf: &Gguf) -> Result<Option<usize>> {
    let architecture = gguf
        .metadata
        .str("general.architecture")?
        .unwrap_or_default();
    gguf.metadata
        .usize(&format!("{architecture}.context_length"))
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use {}", path.display())
}

/// Fails early on a file that is no model.
pub fn tokenizer_of(gguf: &Gguf, path: &Path) -> Result<Tokenizer> {
    Model::check_kind(gguf)
        .and_then(|()| Tokenizer::from_metadata(&gguf.metadata))
        .with_context(|| cannot_use(path))
}

/// Binds the model for the corpus's chunks, and adds any warnings to the corpus's own.
pub fn bind(gguf: Gguf, path: &Path, corpus: &mut Corpus, options: ModelOptions) -> Result<Model> {
    let context = corpus.chunks.iter().map(Vec::len).max().unwrap_or(1);
    let model = Model::bind(gguf, &ModelOptions { context, ..options })
        .with_context(|| cannot_use(path))?;
    let tokens = corpus.vocabulary_len;
    let rows = model.vocabulary();
    ensure!(
        tokens <= rows,
        "{}: its vocabulary has {tokens} tokens, but token_embd.weight only {rows} rows",
        cannot_use(path)
    );
    if let Some(trained) = trained_context(&model.gguf)?.filter(|&trained| trained < context) {
        corpus.warnings.push(format!(
            "the model was trained on {trained} tokens of context, and chunks have {context}"
        ));
    }
    if !model.is_causal {
        corpus.warnings.push(format!(
            "key {}.attention.causal is false, so each token also sees those after it, and perplexity means nothing",
            model.architecture
        ));
    }
    corpus.warnings.extend(model.warnings.iter().cloned());
    Ok(model)
}

/// Gives the options of a plan that every job takes from its flags.
pub fn plan_options(flags: &ComputeFlags) -> PlanOptions {
    PlanOptions {
        limit: flags.memory_limit.map(|bytes| bytes as usize),
        threads: threads::wanted(flags),
        cpus: Some(allowed_cpus()),
        ..PlanOptions::default()
    }
}

pub fn arithmetic(precision: Precision) -> Arithmetic {
    if precision == Precision::F32 {
        Arithmetic::F32
    } else {
        Arithmetic::I16
    }
}

/// Says why a pass ended. `place` names a sequence.
pub fn describe_halt(halt: &Halt, place: impl Fn(usize) -> String) -> anyhow::Error {
    match halt {
        Halt::Stopped => anyhow!("the run was stopped"),
        Halt::Changed(change) => anyhow!("{change}"),
        Halt::Failed(cause) => anyhow!("{cause}"),
        Halt::NotFinite {
            tensor,
            in_weights,
            sequence,
        } => {
            let part = if *in_weights { "weights" } else { "input" };
            anyhow!(
                "NaN or infinity in the {part} of {tensor}, in {}",
                place(*sequence)
            )
        }
    }
}

pub fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
