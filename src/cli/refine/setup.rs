//! All that `refine` reads and checks before the long work starts.

use anyhow::{Context, Result, ensure};

use super::args::RefineArgs;
use crate::atomic::Claims;
use crate::cli::checkpoints::{CHUNKS_IN_IDENTITY, precision_name};
use crate::cli::{inputs, threads};
use crate::engine::{Identity, StoredCheckpoint, UNSET};
use crate::gguf::Gguf;
use crate::imatrix::{chunks_fingerprint, model_fingerprint};
use crate::jobs::{
    ChunkSplit, Destinations, RefineRequest, Refinement, TensorPair, bind_like, check_made_from,
    open_each_once,
};
use crate::kernels::{Arithmetic, Kernel};
use crate::model::{Model, ModelOptions};
use crate::quant::Codebook;
use crate::text::{CalibrationData, Corpus};

/// A checkpoint holds the fingerprint of its held-out chunks under this name, from version 3 on.
const HELD_OUT_IN_IDENTITY: &str = "choice of held-out chunks";

pub struct RefineSetup<'a> {
    pub args: &'a RefineArgs,
    pub base: Model,
    /// The quantized files, with the places of their tensors in the base.
    sources: Vec<(Model, Vec<TensorPair>)>,
    pub corpus: Corpus,
    split: ChunkSplit,
    pub kernel: Kernel,
    pub arithmetic: Arithmetic,
    pub identity: Identity,
    pub destinations: Destinations,
}

impl<'a> RefineSetup<'a> {
    /// Adds the inputs and the outputs to `claims`.
    pub fn new(args: &'a RefineArgs, claims: &mut Claims) -> Result<Self> {
        let data = inputs::load_data(&args.text.data)?;
        let kernel = Kernel::select(args.compute.kernel.as_deref())?;
        let arithmetic = inputs::arithmetic(args.compute.precision);
        let (mut corpus, base) = bind_base(args, &data)?;
        let mut sources = vec![];
        for (_, gguf) in open_each_once(&args.quants) {
            sources.push(bind_source(&base, gguf?)?);
        }
        let files: Vec<_> = sources.iter().map(|(source, _)| &source.gguf).collect();
        claims.protect(&data.paths, "the text");
        claims.protect(base.gguf.paths(), "the base");
        claims.protect(
            files.iter().flat_map(|file| file.paths()),
            "a quantized file that is read",
        );

        let outputs = Destinations::outputs(&args.output, &files, claims)?;
        let mut identity = identity(&base, &files, &corpus, arithmetic)?;
        let stored = StoredCheckpoint::all_beside(&outputs[0][0]);
        let split = if args.resume && stored.iter().any(|it| it.is_of(&identity)) {
            corpus.warnings.push(
                "the checkpoint was begun by a version whose last check uses the tuning chunks, and the run goes on \
                 in that way, so its share is a little too hopeful"
                    .into(),
            );
            ChunkSplit::of_version_2(&corpus)
        } else {
            let split = ChunkSplit::new(&corpus)?;
            let held_out = [&split.tuning[..], &split.check].concat();
            identity.insert(HELD_OUT_IN_IDENTITY.into(), chunks_fingerprint(&held_out));
            split
        };
        let setup = Self {
            args,
            split,
            destinations: Destinations::new(outputs, &identity)?,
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
        let sources = self.sources.iter().zip(&self.destinations.drafts);
        let files = sources.map(|((model, pairs), draft)| Refinement {
            model,
            pairs,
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

fn bind_source(base: &Model, gguf: Gguf) -> Result<(Model, Vec<TensorPair>)> {
    let source = bind_like(base, gguf)?;
    let not_made_from = || {
        let [name, base_name] = [&source, base].map(|model| model.gguf.path().display());
        format!("{name} was not made from {base_name}")
    };
    let pairs = TensorPair::all(base, &source).with_context(not_made_from)?;
    let direction =
        check_made_from(&base.gguf, &source.gguf, &pairs).with_context(not_made_from)?;
    direction.check(&base.gguf, &source.gguf)?;
    Ok((source, pairs))
}

/// Gives the identity that a checkpoint of version 2 has. Released files hold these names and values, and
/// the drafts' folder is named after them.
fn identity(
    base: &Model,
    sources: &[&Gguf],
    corpus: &Corpus,
    arithmetic: Arithmetic,
) -> Result<Identity> {
    let mut fingerprints = vec![];
    for source in sources {
        fingerprints.push(model_fingerprint(source)?);
    }
    let entries = [
        ("command", "refine".to_owned()),
        ("model", model_fingerprint(&base.gguf)?),
        ("list of quantized files", fingerprints.join(",")),
        (CHUNKS_IN_IDENTITY, chunks_fingerprint(&corpus.chunks)),
        (HELD_OUT_IN_IDENTITY, UNSET.to_owned()),
        ("precision", precision_name(arithmetic).to_owned()),
    ];
    Ok(entries.map(|(name, value)| (name.to_owned(), value)).into())
}
