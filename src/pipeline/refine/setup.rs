//! All that `refine` reads and checks before the long work, and its plan in words.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::Refining;
use crate::atomic::folder_of;
use crate::engine::{Identity, Plan, StoredCheckpoint, UNSET};
use crate::gguf::Gguf;
use crate::imatrix::{chunks_fingerprint, model_fingerprint};
use crate::jobs::{
    ChunkSplit, Destinations, Judge, Overrides, RefineRequest, Refinement, TensorPair,
    check_made_from, open_each_once,
};
use crate::model::{Model, ModelOptions};
use crate::pipeline::loading::Inputs;
use crate::pipeline::loading::any_is_of;
use crate::pipeline::overview::{describe_datasets, describe_work};
use crate::pipeline::{Pipeline, file_name};
use crate::quant::Codebook;
use crate::text::Corpus;
use crate::units::format_bytes;

/// The key of the held-out chunks' fingerprint in a checkpoint's identity, from version 3 on.
const HELD_OUT_IN_IDENTITY: &str = "choice of held-out chunks";

/// The files and the text.
pub struct Sources {
    pub base: Model,
    /// The quantized files, with the places of their tensors in the base.
    pub quants: Vec<(Model, Vec<TensorPair>)>,
    pub corpus: Corpus,
    /// The name of each shard of each output.
    pub outputs: Vec<Vec<PathBuf>>,
    /// For `quantize`, whose files follow the base, the chunks that it has kept for the check.
    pub tenth: Option<Vec<usize>>,
}

/// All that also depends on which chunks are used.
pub struct Setup<'a> {
    pub sources: &'a Sources,
    overrides: &'a Overrides,
    threads: usize,
    pub split: ChunkSplit,
    pub identity: Identity,
    pub destinations: Destinations,
    /// Whether a checkpoint of version 2 is resumed, which has one held-out set in place of two.
    has_one_held_out_set: bool,
}

impl Sources {
    pub fn load(pipeline: &mut Pipeline, mut inputs: Inputs, job: &Refining) -> Result<Self> {
        let options = ModelOptions {
            records_output: true,
            ..ModelOptions::default()
        };
        pipeline.apply_overrides(&mut inputs);
        let (_, mut corpus) = pipeline.cut(&inputs, |corpus| {
            let is_in = |folder| any_is_of(&StoredCheckpoint::all_in(folder), corpus);
            is_in(job.output) || is_in(folder_of(job.output))
        })?;
        let base = pipeline.bind(inputs, &mut corpus, options)?;
        let mut quants = vec![];
        for (_, gguf) in open_each_once(job.quants) {
            quants.push(bind_quant(&pipeline.settings.overrides, &base, gguf?)?);
        }
        let files: Vec<_> = quants.iter().map(|(model, _)| &model.gguf).collect();
        let paths = files.iter().flat_map(|file| file.paths());
        pipeline
            .guard
            .protect(paths, "a quantized file that is read");
        let outputs = Destinations::outputs(job.output, &files, &mut pipeline.guard)?;
        Ok(Self {
            base,
            quants,
            corpus,
            outputs,
            tenth: None,
        })
    }
}

fn bind_quant(overrides: &Overrides, base: &Model, gguf: Gguf) -> Result<(Model, Vec<TensorPair>)> {
    let source = overrides.bind_like(base, gguf)?;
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

impl<'a> Setup<'a> {
    /// Divides the chunks that are not `skipped`.
    pub fn new(
        pipeline: &Pipeline<'a>,
        sources: &'a Sources,
        skipped: &BTreeSet<usize>,
    ) -> Result<Self> {
        let Sources {
            base,
            quants,
            corpus,
            outputs,
            tenth,
        } = sources;
        let fingerprints = quants
            .iter()
            .map(|(model, _)| model_fingerprint(&model.gguf));
        // Stored checkpoints hold these names and values, and the drafts' folder is named after them.
        let own = [
            (
                "command",
                if tenth.is_some() {
                    "quantize"
                } else {
                    "refine"
                }
                .into(),
            ),
            (
                "list of quantized files",
                fingerprints.collect::<Result<Vec<_>>>()?.join(","),
            ),
            (
                "list of skipped chunks",
                if skipped.is_empty() {
                    UNSET.into()
                } else {
                    format!("{skipped:?}")
                },
            ),
            (HELD_OUT_IN_IDENTITY, UNSET.into()),
        ];
        let mut identity = pipeline.identity(&base.gguf, corpus, own)?;
        let stored = StoredCheckpoint::all_beside(&outputs[0][0]);
        let has_one_held_out_set =
            pipeline.settings.resumes && stored.iter().any(|it| it.is_of(&identity));
        let split = if has_one_held_out_set {
            ChunkSplit::of_version_2(corpus)
        } else {
            let split = ChunkSplit::new(corpus, skipped, tenth.as_deref())?;
            let held_out = [&split.tuning[..], &split.check].concat();
            identity.insert(HELD_OUT_IN_IDENTITY.into(), chunks_fingerprint(&held_out));
            split
        };
        let setup = Self {
            sources,
            overrides: &pipeline.settings.overrides,
            threads: pipeline.threads(),
            split,
            destinations: Destinations::new(outputs.clone(), &identity)?,
            identity,
            has_one_held_out_set,
        };
        let types: Vec<_> = Codebook::types().map(|ty| ty.name()).collect();
        ensure!(
            tenth.is_some() || setup.request().slots().next().is_some(),
            "there is nothing to refine: no weight has been quantized to {}",
            types.join(", ")
        );
        Ok(setup)
    }

    pub fn request(&self) -> RefineRequest<'_> {
        let quants = self.sources.quants.iter().zip(&self.destinations.drafts);
        let files = quants.map(|((model, pairs), draft)| Refinement {
            model,
            pairs,
            draft,
        });
        RefineRequest {
            base: &self.sources.base,
            overrides: self.overrides,
            files: files.collect(),
            split: &self.split,
            threads: self.threads,
            follows: self.sources.tenth.is_some(),
        }
    }

    /// Plans the rounding, and then the last check.
    pub fn plan(&self, pipeline: &mut Pipeline) -> Result<[Plan; 2]> {
        let request = self.request();
        let memory = pipeline.memory();
        pipeline.plan([
            request.needs(request.files.len()),
            Judge::needs(&request, memory),
        ])
    }

    /// Binds the drafts that follow the base.
    pub fn followers(&self) -> Result<Vec<Model>> {
        let drafts = self
            .destinations
            .drafts
            .iter()
            .filter(|_| self.request().has_followers());
        drafts
            .map(|draft| {
                self.overrides
                    .bind_like(&self.sources.base, Gguf::open(&draft.paths[0])?)
            })
            .collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = vec![];
        if self.has_one_held_out_set {
            warnings.push(
                "the checkpoint was begun by a version whose last check uses the tuning chunks, and the run goes on \
                 in that way, so its share is a little too hopeful"
                    .into(),
            );
        }
        if let Some(wanted) = self.request().tokens_wanted() {
            warnings.push(format!(
                "the text is short for this model's widths: {} tokens are left after holding some out, and the widest \
                 input needs {wanted}; the gain will be small",
                self.split.first_held_out_row
            ));
        }
        warnings
    }

    pub fn describe(&self, pipeline: &Pipeline, plans: [&Plan; 2]) -> Vec<String> {
        let request = self.request();
        let Sources { base, corpus, .. } = self.sources;
        let tokens = self.split.sequences.rows();
        let mut lines = describe_work(base, &file_name(base.gguf.path()), &corpus.chunks);
        *lines.last_mut().expect("the last line is on chunks") += &format!(
            ", of which {} are held out for tuning and {} for the last check",
            self.split.tuning.len(),
            self.split.check.len()
        );
        lines.extend(describe_datasets(corpus));
        let mut output_bytes = 0;
        for (index, file) in request.files.iter().enumerate() {
            let tensors: Vec<_> = request.refinable_in(index).collect();
            let bytes: usize = tensors
                .iter()
                .map(|tensor| tensor.quantized.data.bytes().len())
                .sum();
            lines.push(format!(
                "to refine: {} tensors of {}, {} of its {}",
                tensors.len(),
                file_name(file.source().path()).escape_debug(),
                format_bytes(bytes as u64),
                format_bytes(file.source().file_bytes())
            ));
            output_bytes += file.source().file_bytes();
        }
        // The old checkpoint stays until the new one is whole.
        let checkpoint_bytes = 2 * tokens * base.stream_widths().sum::<usize>() * size_of::<f32>();
        lines.extend(pipeline.describe_resources(&plans));
        lines.push(format!(
            "disk: {} for the output, and up to {} for checkpoints",
            format_bytes(output_bytes),
            format_bytes(checkpoint_bytes as u64)
        ));
        lines
    }
}
