//! All that is read and checked before the long work starts.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::{files, is_quantizable};
use crate::atomic;
use crate::calibrate::{self, Identity, Job, Memory, Needs, Plan, ProbeSet, StoredCheckpoint};
use crate::cli::console::Console;
use crate::cli::flags::{JobFlags, OutputFlags, USUAL_OUTPUT_FREQUENCY};
use crate::cli::in_files::{InFiles, TargetModel};
use crate::cli::inputs::{self, Corpus};
use crate::cli::outputs::FileKind;
use crate::gguf::{self, Gguf, Metadata, Value};
use crate::imatrix::ModelId;
use crate::kernels::{Arithmetic, Kernel};
use crate::model::{Model, ModelOptions};
use crate::report::ModelSummary;
use crate::text::{Text, Tokenizer};

/// The name under which a checkpoint holds the fingerprint of its chunks.
pub const CHUNKS_IN_IDENTITY: &str = "text or choice of chunks";

pub struct Setup<'a> {
    pub flags: &'a JobFlags,
    pub console: Console,
    pub model: Model,
    pub model_id: ModelId,
    pub summary: ModelSummary,
    pub corpus: Corpus,
    /// This shard's chunks.
    pub share: Range<usize>,
    pub probes: Option<ProbeSet>,
    pub kernel: Kernel,
    pub arithmetic: Arithmetic,
    pub in_files: InFiles,
    pub warnings: Vec<String>,
}

impl<'a> Setup<'a> {
    pub fn new(flags: &'a JobFlags, console: Console) -> Result<Self> {
        let (output, scores) = (&flags.output, &flags.scores);
        inputs::check_model_is_named(&flags.model)?;
        // The text comes first, because its error is the one that explains swapped -m and -f.
        let text = inputs::load_text(&flags.text)?;
        let kernel = Kernel::select(flags.run.compute.kernel.as_deref())?;
        let path = inputs::model_path(&flags.model, console)?;
        let mut gguf = Gguf::open(&path)?;
        let claims = files::claim_outputs(flags, gguf.paths())?;
        let header_bytes = quantized_header_bytes(&gguf);
        let mut warnings = inputs::override_keys(&mut gguf, &flags.model.override_kv);
        let output_name = output
            .output_tensor_name
            .as_deref()
            .unwrap_or("output.weight");
        let recorded_output = output.process_output.then(|| output_name.to_owned());
        let options = ModelOptions {
            context: 0,
            rope: inputs::rope_overrides(&flags.rope),
            recorded_output,
        };
        let corpus = Corpus::cut(
            &inputs::tokenizer_of(&gguf, &path)?,
            &gguf,
            &text,
            &flags.text,
        )?;
        let mut corpus = corpus_of_old_checkpoint(flags, &gguf, &text, &corpus)?.unwrap_or(corpus);
        let model = inputs::bind(gguf, &path, &mut corpus, options)?;
        warnings.append(&mut corpus.warnings);
        if output.process_output && model.head.weight.slot.is_none() {
            let name = &model.head.weight.name;
            warnings.push(format!(
                "the output tensor is {name}, which gets an entry only with --output-tensor-name {name}"
            ));
        }
        if scores.sensitivity && scores.report.is_none() && scores.html.is_none() {
            warnings.push(
                "without --report the sensitivities are only printed, and `recipe` cannot use them"
                    .into(),
            );
        }

        let ((shard, shards), count) = (flags.run.shard.unwrap_or((1, 1)), corpus.chunks.len());
        ensure!(
            shards <= count,
            "the text gives {count} chunks, too few for {shards} shards"
        );
        let probes = scores.sensitivity.then(|| {
            ProbeSet::new(
                &model,
                &corpus.chunks,
                corpus.bos,
                scores.probe_effort,
                (shard - 1, shards),
                is_quantizable,
            )
        });
        let share = (shard - 1) * count / shards..shard * count / shards;
        for path in (1..=share.len()).filter_map(|chunks| output.snapshot_after(chunks)) {
            claims.check_replaceable(&path, FileKind::Imatrix)?;
        }
        claims.check_replaceable(
            &StoredCheckpoint::path_beside(output.path(), 1),
            FileKind::Checkpoint,
        )?;
        if output.save_frequency > 0 && atomic::is_stream(output.path()) {
            warnings.push(
                "--save-frequency keeps no copies, because the output is not a file of its own"
                    .into(),
            );
        }

        let target = TargetModel::new(&model.gguf, &path, false);
        let mut in_files = InFiles::read(
            &output.in_files,
            output.path(),
            corpus.chunk_size as u32,
            Some(&target),
        )?;
        warnings.append(&mut in_files.warnings);
        if in_files.output.is_none() {
            warnings.extend(files::warning_about_default_output(output, &target.id));
        }
        Ok(Self {
            flags,
            console,
            summary: ModelSummary {
                name: model
                    .gguf
                    .metadata
                    .str("general.name")
                    .ok()
                    .flatten()
                    .unwrap_or_default()
                    .to_owned(),
                file: inputs::file_name(&path),
                architecture: model.architecture.to_owned(),
                fingerprint: calibrate::model_fingerprint(&model.gguf)?,
                header_bytes,
            },
            model_id: target.id,
            share,
            probes: probes.transpose()?,
            kernel,
            arithmetic: inputs::arithmetic(flags.run.compute.precision),
            in_files,
            warnings,
            model,
            corpus,
        })
    }

    pub fn job(&self) -> Job<'_> {
        let scores = &self.flags.scores;
        Job {
            model: &self.model,
            chunks: &self.corpus.chunks[self.share.clone()],
            perplexity: !scores.no_ppl,
            similarity: scores.needs_similarity(),
            input_cosines: scores.lim_scores || scores.report.is_some(),
            probes: self.probes.as_ref(),
            skips_bad_chunks: self.flags.run.skip_bad_chunks,
        }
    }

    /// Names a chunk of this shard by its place in the text.
    pub fn chunk_name(&self, chunk: usize) -> String {
        format!(
            "chunk {}",
            self.flags.text.from_chunk + self.share.start + chunk + 1
        )
    }

    pub fn plan(&self, job: &Job, threads: usize) -> Result<Plan> {
        let entries = self.in_files.merged.entries.values();
        let needs = Needs::of_job(job, entries.map(|entry| size_of_val(&entry.sums[..])).sum());
        let limit = self
            .flags
            .run
            .compute
            .memory_limit
            .map(|bytes| bytes as usize);
        let mut plan = Plan::new(&needs, limit, Memory::measure(), threads)?;
        let OutputFlags {
            output_frequency,
            save_frequency,
            ..
        } = self.flags.output;
        plan.boundaries = (save_frequency > 0).then_some(save_frequency);
        plan.starts_small &= job.perplexity;
        // A user who asks for more frequent saves gets smaller waves, where those cost little.
        if plan.is_cached && (1..USUAL_OUTPUT_FREQUENCY).contains(&output_frequency) {
            plan.wave_rows = plan.wave_rows.min(output_frequency * self.model.context);
        }
        Ok(plan)
    }
}

/// The chunks as version 0.1.0 cut them, if those differ from `current` and a checkpoint holds them.
fn corpus_of_old_checkpoint(
    flags: &JobFlags,
    gguf: &Gguf,
    text: &Text,
    current: &Corpus,
) -> Result<Option<Corpus>> {
    let stored = StoredCheckpoint::all_beside(flags.output.path());
    let is_stored = |corpus: &Corpus| {
        let identity = Identity::from([(
            CHUNKS_IN_IDENTITY.into(),
            calibrate::chunks_fingerprint(&corpus.chunks),
        )]);
        stored.iter().any(|checkpoint| checkpoint.is_of(&identity))
    };
    if !flags.run.resume || stored.is_empty() || is_stored(current) {
        return Ok(None);
    }
    let Some(tokenizer) = Tokenizer::former(&gguf.metadata)? else {
        return Ok(None);
    };
    let Some(mut former) = Corpus::cut(&tokenizer, gguf, text, &flags.text)
        .ok()
        .filter(is_stored)
    else {
        return Ok(None);
    };
    former.warnings.push(
        "the checkpoint was begun by a version that did not tokenize `~` as the model does, and the run \
         goes on in that way"
            .into(),
    );
    Ok(Some(former))
}

/// The header that the quantizers write, but for the keys that name the imatrix.
fn quantized_header_bytes(gguf: &Gguf) -> u64 {
    let mut keys = Metadata::default();
    let is_kept = |key: &str| !key.starts_with("split.") && !key.starts_with("quantize.imatrix.");
    for (key, value) in gguf.metadata.iter().filter(|(key, _)| is_kept(key)) {
        keys.set(key, value.clone());
    }
    keys.set("general.file_type", Value::U32(0));
    keys.set("general.quantization_version", Value::U32(0));
    gguf::header_len(
        &keys,
        gguf.tensors()
            .iter()
            .map(|tensor| (tensor.name.as_str(), &tensor.shape[..])),
    ) as u64
}
