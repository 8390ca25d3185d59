//! From settings to a bound model and its chunks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::console::{self, Console};
use super::progress::{Progress, Unit};
use super::running::CHUNKS_IN_IDENTITY;
use super::{ModelSource, Pipeline, Settings};
use crate::atomic::OutputGuard;
use crate::engine::{Identity, Memory, StoredCheckpoint};
use crate::gguf::Gguf;
use crate::hub;
use crate::imatrix::chunks_fingerprint;
use crate::kernels::{Arithmetic, Kernel};
use crate::model::{Model, ModelOptions};
use crate::text::{CalibrationData, ChunkOptions, Corpus, Tokenizer};

pub const MAX_CHUNK_LENGTH: usize = 1 << 24;

/// A model's file and the data, opened but not yet read.
pub struct Inputs {
    /// The model as it was named, which may be any of its shards.
    pub path: PathBuf,
    pub gguf: Gguf,
    pub data: CalibrationData,
}

impl<'a> Pipeline<'a> {
    pub fn open(settings: &'a Settings) -> Result<(Self, Inputs)> {
        // The text comes first, because its error is the one that explains swapped -m and -f.
        let data = CalibrationData::load(&settings.data)?;
        let kernel = Kernel::select(settings.kernel)?;
        let path = model_path(settings.model, settings.console)?;
        let gguf = Gguf::open(&path)?;
        let mut guard = OutputGuard::default();
        guard.protect(&data.paths, "the text");
        guard.protect(gguf.paths(), "the model");
        let pipeline = Self {
            settings,
            kernel,
            arithmetic: settings
                .arithmetic
                .map_or(Arithmetic::I16, Arithmetic::without_balance),
            guard,
            warnings: vec![],
            memory: None,
            checkpoints: None,
            resumed: None,
        };
        Ok((pipeline, Inputs { path, gguf, data }))
    }

    pub fn apply_overrides(&mut self, inputs: &mut Inputs) {
        for key in self.settings.overrides.apply(&mut inputs.gguf) {
            self.warnings.push(format!(
                "--override-kv adds {key}, which the model did not have"
            ));
        }
    }

    /// Cuts the data into chunks. Earlier releases tokenized some texts differently, and a run that resumes their
    /// work does as they did. `is_begun` tells whether there is work on such chunks.
    pub fn cut(
        &self,
        inputs: &Inputs,
        is_begun: impl Fn(&Corpus) -> bool,
    ) -> Result<(Tokenizer, Corpus)> {
        let tokenizer = inputs.tokenizer()?;
        let corpus = self.cut_with(inputs, &tokenizer)?;
        for note in corpus
            .notes
            .iter()
            .filter(|_| self.settings.corpus.is_none())
        {
            console::note(note);
        }
        if self.settings.resumes
            && !is_begun(&corpus)
            && let Some(tokenizer) = Tokenizer::former(&inputs.gguf.metadata)?
            && let Ok(mut former) = self.cut_with(inputs, &tokenizer)
            && is_begun(&former)
        {
            former.warnings.push(
                "the checkpoint was begun by a version that tokenized some text, such as `~`, accents or long \
                 numbers, unlike the model, and the run goes on in that way"
                    .into(),
            );
            return Ok((tokenizer, former));
        }
        Ok((tokenizer, corpus))
    }

    fn cut_with(&self, inputs: &Inputs, tokenizer: &Tokenizer) -> Result<Corpus> {
        if let Some(corpus) = self.settings.corpus {
            return Ok(corpus.clone());
        }
        let mut options: ChunkOptions = self.settings.chunking.clone();
        if options.chunk_size == 0 {
            options.chunk_size = trained_context(&inputs.gguf)?
                .filter(|tokens| (1..=MAX_CHUNK_LENGTH).contains(tokens))
                .context("-c 0 asks for the model's training length, but it gives no usable one")?;
        }
        options.memory = room_for_text(self.settings.memory_limit);
        Corpus::cut(&inputs.data, tokenizer, &inputs.gguf.metadata, &options)
    }

    /// Binds the model for the corpus's chunks, and takes over the warnings of both.
    pub fn bind(
        &mut self,
        inputs: Inputs,
        corpus: &mut Corpus,
        options: ModelOptions,
    ) -> Result<Model> {
        let context = corpus.chunks.iter().map(Vec::len).max().unwrap_or(1);
        let options = ModelOptions {
            context,
            rope: self.settings.overrides.rope,
            ..options
        };
        let model = Model::bind(inputs.gguf, &options).with_context(|| cannot_use(&inputs.path))?;
        let tokens = corpus.vocabulary_len;
        let rows = model.vocabulary();
        ensure!(
            tokens <= rows,
            "{}: its vocabulary has {tokens} tokens, but token_embd.weight only {rows} rows",
            cannot_use(&inputs.path)
        );
        if self.settings.corpus.is_some() {
            return Ok(model);
        }

        self.warnings.append(&mut corpus.warnings);
        if let Some(trained) = trained_context(&model.gguf)?.filter(|&trained| trained < context) {
            self.warnings.push(format!(
                "the model was trained on {trained} tokens of context, and chunks have {context}"
            ));
        }
        if !model.is_causal {
            self.warnings.push(format!(
                "key {}.attention.causal is false, so each token also sees those after it, and perplexity means nothing",
                model.architecture
            ));
        }
        Ok(model)
    }
}

impl Inputs {
    /// Fails early on a file that is no model.
    fn tokenizer(&self) -> Result<Tokenizer> {
        Model::check_kind(&self.gguf)
            .and_then(|()| Tokenizer::from_metadata(&self.gguf.metadata))
            .with_context(|| cannot_use(&self.path))
    }
}

/// Whether one of these checkpoints is of a job on these chunks.
pub fn any_is_of(stored: &[StoredCheckpoint], corpus: &Corpus) -> bool {
    let chunks = (
        CHUNKS_IN_IDENTITY.into(),
        chunks_fingerprint(&corpus.chunks),
    );
    let identity = Identity::from([chunks]);
    stored.iter().any(|checkpoint| checkpoint.is_of(&identity))
}

/// Downloads the model if it has to.
fn model_path(source: ModelSource, console: Console) -> Result<PathBuf> {
    let (repo, file, is_offline) = match source {
        ModelSource::File(path) => return Ok(path.to_owned()),
        ModelSource::Hub {
            repo,
            file,
            is_offline,
        } => (repo, file.map(Path::to_string_lossy), is_offline),
    };
    let mut current: Option<(String, Progress)> = None;
    hub::fetch_model(repo, file.as_deref(), is_offline, &mut |event| {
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
    })
}

pub(super) fn room_for_text(memory_limit: Option<usize>) -> usize {
    // A limit that leaves less than this is too small for the run too, and the plan says by how much.
    const LEAST: usize = 16 << 20;
    let memory = Memory::measure();
    let limit = memory_limit.unwrap_or(memory.available);
    limit.saturating_sub(memory.resident).max(LEAST)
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

pub fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
