//! All that `refine` reads and checks before the long work starts.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::args::RefineArgs;
use super::destinations::Destinations;
use crate::cli::checkpoints::{CHUNKS_IN_IDENTITY, precision_name};
use crate::cli::{inputs, threads};
use crate::engine::Identity;
use crate::gguf::Gguf;
use crate::imatrix::{chunks_fingerprint, model_fingerprint};
use crate::jobs::{ChunkSplit, RefineRequest, Refinement, check_made_from};
use crate::kernels::{Arithmetic, Kernel};
use crate::model::{Model, ModelOptions};
use crate::quant::Codebook;
use crate::text::{CalibrationData, Corpus};

pub struct RefineSetup<'a> {
    pub args: &'a RefineArgs,
    pub base: Model,
    /// These are the quantized files.
    pub sources: Vec<Model>,
    pub corpus: Corpus,
    pub split: ChunkSplit,
    pub kernel: Kernel,
    pub arithmetic: Arithmetic,
    pub identity: Identity,
    pub destinations: Destinations,
}

impl<'a> RefineSetup<'a> {
    pub fn new(args: &'a RefineArgs) -> Result<Self> {
        let data = inputs::load_data(&args.text.data)?;
        let kernel = Kernel::select(args.compute.kernel.as_deref())?;
        let arithmetic = inputs::arithmetic(args.compute.precision);
        let (corpus, base) = bind_base(args, &data)?;
        let mut sources = vec![];
        for path in &args.quants {
            sources.push(bind_source(&base, path)?);
        }
        let identity = identity(&base, &sources, &corpus, arithmetic)?;
        let setup = Self {
            args,
            split: ChunkSplit::new(&corpus.chunks)?,
            destinations: Destinations::new(args, &data.paths, &identity, &base, &sources)?,
            base,
            sources,
            corpus,
            kernel,
            arithmetic,
            identity,
        };
        let types: Vec<_> = Codebook::types().map(|ty| ty.name()).collect();
        ensure!(
            setup.request().slots().next().is_some(),
            "there is nothing to refine: no weight has been quantized to {}",
            types.join(", ")
        );
        Ok(setup)
    }

    pub fn request(&self) -> RefineRequest<'_> {
        let pairs = self.sources.iter().zip(&self.destinations.drafts);
        let files = pairs.map(|(source, draft)| Refinement {
            source: &source.gguf,
            draft,
        });
        RefineRequest {
            base: &self.base,
            files: files.collect(),
            split: &self.split,
            threads: threads::wanted(&self.args.compute),
        }
    }

    /// Names a sequence of the wave by its place in the text.
    pub fn chunk_name(&self, sequence: usize) -> String {
        format!(
            "chunk {}",
            self.corpus.skipped + self.split.order[sequence] + 1
        )
    }

    /// Takes all models out of the resident set.
    pub fn release_models(&self) {
        for model in [&self.base].into_iter().chain(&self.sources) {
            model.gguf.release();
        }
    }
}

fn bind_base(args: &RefineArgs, data: &CalibrationData) -> Result<(Corpus, Model)> {
    let gguf = Gguf::open(&args.model)?;
    let tokenizer = inputs::tokenizer_of(&gguf, &args.model)?;
    let limit = args.compute.memory_limit;
    let mut corpus = inputs::cut_text(&tokenizer, &gguf, data, &args.text, limit)?;
    let mut outputs = ["output.weight", "token_embd.weight"].into_iter();
    let output = outputs.find(|name| gguf.tensor(name).is_some());
    let options = ModelOptions {
        recorded_output: output.map(str::to_owned),
        ..ModelOptions::default()
    };
    let base = inputs::bind(gguf, &args.model, &mut corpus, options)?;
    Ok((corpus, base))
}

fn bind_source(base: &Model, path: &Path) -> Result<Model> {
    let gguf = Gguf::open(path)?;
    check_made_from(&base.gguf, &gguf).with_context(|| {
        format!(
            "{} was not made from {}",
            path.display(),
            base.gguf.path().display()
        )
    })?;
    inputs::bind_like(base, gguf, path)
}

/// Released checkpoints hold these names and values, and the drafts' folder is named after them.
fn identity(
    base: &Model,
    sources: &[Model],
    corpus: &Corpus,
    arithmetic: Arithmetic,
) -> Result<Identity> {
    let mut fingerprints = vec![];
    for source in sources {
        fingerprints.push(model_fingerprint(&source.gguf)?);
    }
    let entries = [
        ("command", "refine".to_owned()),
        ("model", model_fingerprint(&base.gguf)?),
        ("list of quantized files", fingerprints.join(",")),
        (CHUNKS_IN_IDENTITY, chunks_fingerprint(&corpus.chunks)),
        ("precision", precision_name(arithmetic).to_owned()),
    ];
    Ok(entries.map(|(name, value)| (name.to_owned(), value)).into())
}
