//! All that is read and checked before the long work starts.

use std::path::Path;

use anyhow::{Context, Result};

use super::files;
use super::identity::OUTPUT_IN_IDENTITY;
use crate::atomic::{self, Claims};
use crate::cli::checkpoints::CHUNKS_IN_IDENTITY;
use crate::cli::console::Console;
use crate::cli::flags::{JobFlags, USUAL_OUTPUT_FREQUENCY};
use crate::cli::in_files::{InFiles, TargetModel};
use crate::cli::inputs;
use crate::engine::{Identity, Memory, Plan, PlanOptions, StoredCheckpoint};
use crate::gguf::Gguf;
use crate::imatrix::{ModelId, chunks_fingerprint, model_fingerprint};
use crate::jobs::{ProbeSet, Request, Shard};
use crate::kernels::{Arithmetic, Kernel};
use crate::model::{Model, ModelOptions};
use crate::report::{self, ModelSummary};
use crate::text::{CalibrationData, Corpus, Tokenizer};

pub struct Setup<'a> {
    pub flags: &'a JobFlags,
    pub console: Console,
    pub model: Model,
    pub model_id: ModelId,
    pub summary: ModelSummary,
    /// This many of the model's tensors are in its own file. Those of `-md` follow them.
    pub own_tensors: usize,
    pub shard: Shard,
    pub probes: Option<ProbeSet>,
    pub kernel: Kernel,
    pub arithmetic: Arithmetic,
    pub in_files: InFiles,
    pub claims: Claims,
    pub warnings: Vec<String>,
}

impl<'a> Setup<'a> {
    pub fn new(flags: &'a JobFlags, console: Console) -> Result<Self> {
        let output = &flags.output;
        inputs::check_model_is_named(&flags.model)?;
        // The text comes first, because its error is the one that explains swapped -m and -f.
        let data = inputs::load_data(&flags.text.data)?;
        let kernel = Kernel::select(flags.run.compute.kernel.as_deref())?;
        let path = inputs::model_path(&flags.model, console)?;
        let mut gguf = Gguf::open(&path)?;
        // A quantizer copies the keys as they are stored, so they are measured before any is overridden.
        let header_bytes = report::quantized_header_bytes(&gguf);
        let own_tensors = gguf.tensors().len();
        if let Some(draft) = &flags.model.model_draft {
            let added = gguf.add_prediction_layers(Gguf::open(draft)?);
            added.with_context(|| format!("cannot use {} with -md", draft.display()))?;
        }
        let claims = files::claim_outputs(flags, &data.paths, gguf.paths())?;
        let mut warnings = inputs::override_keys(&mut gguf, &flags.model.override_kv);

        let mut corpus = cut_text(flags, &gguf, &path, &data)?;
        let options = model_options(flags, &gguf, &mut warnings);
        let model = inputs::bind(gguf, &path, &mut corpus, options)?;
        warnings.append(&mut corpus.warnings);
        warnings.extend(warnings_about_flags(flags, &model));
        let (number, count) = flags.run.shard.unwrap_or((1, 1));
        let shard = Shard::new(corpus, number, count)?;

        let target = TargetModel::new(&model.gguf, &path, false);
        let chunk_size = shard.corpus.chunk_size as u32;
        let mut in_files =
            InFiles::read(&output.in_files, output.path(), chunk_size, Some(&target))?;
        warnings.append(&mut in_files.warnings);
        let mut probes = None;
        if flags.scores.sensitivity {
            probes = Some(ProbeSet::new(&model, &shard, flags.scores.probe_effort)?);
        }
        Ok(Self {
            flags,
            console,
            model_id: target.id,
            summary: summarize(&model, &path, header_bytes)?,
            model,
            own_tensors,
            shard,
            probes,
            kernel,
            arithmetic: inputs::arithmetic(flags.run.compute.precision),
            in_files,
            claims,
            warnings,
        })
    }

    pub fn request(&self) -> Request<'_> {
        let scores = &self.flags.scores;
        Request {
            model: &self.model,
            chunks: self.shard.chunks(),
            perplexity: !scores.no_ppl,
            similarity: scores.needs_similarity(),
            input_cosines: scores.lim_scores || scores.report.is_some(),
            probes: self.probes.as_ref(),
            skips_bad_chunks: self.flags.run.skip_bad_chunks,
        }
    }

    /// Names a chunk of this shard by its place in the text.
    pub fn chunk_name(&self, chunk: usize) -> String {
        format!("chunk {}", self.shard.place_in_text(chunk) + 1)
    }

    pub fn plan(&self, limit: Option<u64>, memory: Memory) -> Result<Plan> {
        let request = self.request();
        let merged_entries = self.in_files.merged.entries.values();
        let needs = request.needs(
            merged_entries
                .map(|entry| size_of_val(&entry.sums[..]))
                .sum(),
        );
        let output = &self.flags.output;
        let wants_frequent_saves = (1..USUAL_OUTPUT_FREQUENCY).contains(&output.output_frequency);
        let options = PlanOptions {
            limit: limit.map(|bytes| bytes as usize),
            boundaries: (output.save_frequency > 0).then_some(output.save_frequency),
            wants_early_result: request.perplexity,
            preferred_wave_chunks: wants_frequent_saves.then_some(output.output_frequency),
            ..inputs::plan_options(&self.flags.run.compute)
        };
        Plan::new(&needs, &options, memory)
    }
}

/// Names the output matrix if it is to get an entry. A recipe needs one, tied or not.
fn recorded_output(flags: &JobFlags, gguf: &Gguf, warnings: &mut Vec<String>) -> Option<String> {
    let JobFlags { output, scores, .. } = flags;
    let name = output
        .output_tensor_name
        .as_deref()
        .unwrap_or("output.weight");
    let asked = output.process_output.then(|| name.to_owned());
    if !scores.sensitivity && scores.report.is_none() {
        return asked;
    }
    // The sums that a checkpoint lacks for its finished chunks cannot be made up.
    let without_entry = Identity::from([(OUTPUT_IN_IDENTITY.into(), "off".into())]);
    let stored = StoredCheckpoint::all_beside(output.path());
    if flags.run.resume
        && !stored.is_empty()
        && stored
            .iter()
            .all(|checkpoint| checkpoint.is_of(&without_entry))
    {
        warnings.push(
            "the checkpoint has no sums for the output matrix, so that gets no entry; a run without --resume gives it one".into(),
        );
        return asked;
    }
    let is_tied = gguf.tensor("output.weight").is_none();
    Some(
        if is_tied {
            "token_embd.weight"
        } else {
            "output.weight"
        }
        .into(),
    )
}

fn model_options(flags: &JobFlags, gguf: &Gguf, warnings: &mut Vec<String>) -> ModelOptions {
    ModelOptions {
        rope: inputs::rope_overrides(&flags.rope),
        recorded_output: recorded_output(flags, gguf, warnings),
        runs_prediction_layers: flags.output.nextn || flags.model.model_draft.is_some(),
        ..ModelOptions::default()
    }
}

/// Warns of flags that will not do what their user may expect.
fn warnings_about_flags(flags: &JobFlags, model: &Model) -> Vec<String> {
    let JobFlags { output, scores, .. } = flags;
    let mut warnings = vec![];
    if output.process_output && !model.has_output_entry() {
        let name = &model.head.weight.name;
        warnings.push(format!(
            "the output tensor is {name}, which gets an entry only with --output-tensor-name {name}"
        ));
    }
    if output.nextn && model.predictions.is_empty() {
        warnings.push("--nextn has no effect, because the model holds no prediction layers; -md names a file with them".into());
    }
    if scores.sensitivity && scores.report.is_none() && scores.html.is_none() {
        warnings.push(
            "without --report the sensitivities are only printed, and `recipe` cannot use them"
                .into(),
        );
    }
    if output.save_frequency > 0 && atomic::is_stream(output.path()) {
        warnings.push(
            "--save-frequency keeps no copies, because the output is not a file of its own".into(),
        );
    }
    warnings
}

fn summarize(model: &Model, path: &Path, header_bytes: u64) -> Result<ModelSummary> {
    let name = model.gguf.metadata.str("general.name").ok().flatten();
    Ok(ModelSummary {
        name: name.unwrap_or_default().to_owned(),
        file: inputs::file_name(path),
        architecture: model.architecture.to_owned(),
        fingerprint: model_fingerprint(&model.gguf)?,
        header_bytes,
    })
}

/// Version 0.1.0 cut some texts differently. To resume one of its checkpoints, the text is cut as it did.
fn cut_text(flags: &JobFlags, gguf: &Gguf, path: &Path, data: &CalibrationData) -> Result<Corpus> {
    let limit = flags.run.compute.memory_limit;
    let cut_with = |tokenizer| inputs::cut_text(&tokenizer, gguf, data, &flags.text, limit);
    let current = cut_with(inputs::tokenizer_of(gguf, path)?)?;
    let stored = StoredCheckpoint::all_beside(flags.output.path());
    let is_stored = |corpus: &Corpus| {
        let identity = Identity::from([(
            CHUNKS_IN_IDENTITY.into(),
            chunks_fingerprint(&corpus.chunks),
        )]);
        stored.iter().any(|checkpoint| checkpoint.is_of(&identity))
    };
    if flags.run.resume
        && !data.has_datasets()
        && !stored.is_empty()
        && !is_stored(&current)
        && let Some(tokenizer) = Tokenizer::former(&gguf.metadata)?
        && let Ok(mut former) = cut_with(tokenizer)
        && is_stored(&former)
    {
        former.warnings.push(
            "the checkpoint was begun by a version that tokenized some text, such as `~` or long \
             numbers, unlike the model, and the run goes on in that way"
                .into(),
        );
        return Ok(former);
    }
    Ok(current)
}
