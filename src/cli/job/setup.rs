//! All that is read and checked before the long work starts.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{is_quantizable, results};
use crate::calibrate::{self, Checkpoints, Job, Memory, Needs, Plan, ProbeSet, Totals};
use crate::cli::console::{self, Console};
use crate::cli::flags::{JobFlags, OutputFlags, USUAL_OUTPUT_FREQUENCY};
use crate::cli::inputs::{self, Corpus};
use crate::cli::outputs::{Claims, is_special, resolved};
use crate::cli::{Usage, merge};
use crate::gguf::Gguf;
use crate::imatrix::Imatrix;
use crate::kernels::{Arithmetic, Kernel};
use crate::model::{Model, ModelOptions};
use crate::report::ModelSummary;
use crate::tokenizer::TextSource;

pub struct Setup<'a> {
    pub flags: &'a JobFlags,
    pub console: Console,
    pub model: Model,
    pub summary: ModelSummary,
    pub corpus: Corpus,
    /// This shard's chunks.
    pub share: Range<usize>,
    pub probes: Option<ProbeSet>,
    pub kernel: Kernel,
    pub arithmetic: Arithmetic,
    pub warnings: Vec<String>,
    /// Whether the output may be written more than once.
    pub saves_on_the_way: bool,
    /// The `--in-file`s.
    merged: Option<Imatrix>,
    template: Imatrix,
}

/// `--in-file` without a text.
pub fn merge_only(flags: &JobFlags, console: Console) -> Result<()> {
    let (output, scores) = (&flags.output, &flags.scores);
    if scores.needs_similarity() || scores.weight_scores || scores.sensitivity {
        return Err(
            Usage("scores and reports need a model and a text; merge-reports joins reports".into()).into()
        );
    }
    // A merge does not read the model, so one that cannot be opened is no error here.
    let model = flags.model.path.as_deref().and_then(|path| Gguf::open(path).ok());
    claim_outputs(flags, model.iter().flat_map(Gguf::paths).chain(flags.model.path.as_deref()))?;
    let imatrix = merge::read_all(&output.in_files, flags.text.ctx_size as u32)?;
    let (entries, chunks, path) = (imatrix.entries.len(), imatrix.chunk_count, output.path.display());
    if flags.run.dry_run {
        console.say(&format!("would write {entries} entries from {chunks} chunks to {path}"));
        return Ok(());
    }
    imatrix.write(&output.path, output.format())?.iter().for_each(|warning| console::warn(warning));
    console.say(&format!("wrote {entries} entries from {chunks} chunks to {path}"));
    Ok(())
}

/// Refuses outputs that cannot be written, or that would replace an input or each other.
fn claim_outputs<'a>(flags: &JobFlags, model_files: impl Iterator<Item = &'a Path>) -> Result<Claims> {
    let mut claims = Claims::default();
    claims.protect(flags.text.sources().iter().filter_map(TextSource::path), "the text");
    claims.protect(model_files, "the model");
    claims.add_output(&flags.output.path)?;
    // Only the imatrix may replace a file that it adds to.
    claims.protect(&flags.output.in_files, "an --in-file");
    flags.scores.report.iter().chain(&flags.scores.html).try_for_each(|path| claims.add_output(path))?;
    Ok(claims)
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
        let claims = claim_outputs(flags, gguf.paths())?;
        let header_bytes = results::quantized_header_bytes(&gguf);
        let mut warnings = inputs::override_keys(&mut gguf, &flags.model.override_kv);
        let output_name = output.output_tensor_name.as_deref().unwrap_or("output.weight");
        let recorded_output = output.process_output.then(|| output_name.to_owned());
        let options = ModelOptions { context: 0, rope: inputs::rope_overrides(&flags.rope), recorded_output };
        let (model, mut corpus) = inputs::load(gguf, &path, &text, &flags.text, options)?;
        warnings.append(&mut corpus.warnings);
        if output.process_output && model.head.weight.slot.is_none() {
            let name = &model.head.weight.name;
            warnings.push(format!(
                "the output tensor is {name}, which gets an entry only with --output-tensor-name {name}"
            ));
        }
        if scores.sensitivity && scores.report.is_none() && scores.html.is_none() {
            warnings.push(
                "without --report the sensitivities are only printed, and `recipe` cannot use them".into(),
            );
        }

        let ((shard, shards), count) = (flags.run.shard.unwrap_or((1, 1)), corpus.chunks.len());
        ensure!(shards <= count, "the text gives {count} chunks, too few for {shards} shards");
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
        let template = Imatrix {
            datasets: corpus.names.clone(),
            chunk_size: flags.text.ctx_size as u32,
            model: Some(calibrate::lineage_fingerprint(&model.gguf)),
            ..Imatrix::default()
        };
        let merged =
            (!output.in_files.is_empty()).then(|| merge::read_all(&output.in_files, template.chunk_size));
        // A run that has added itself to its own input could not be resumed.
        let adds_to_itself = output.in_files.iter().any(|path| resolved(path) == resolved(&output.path));
        let setup = Self {
            flags,
            console,
            summary: ModelSummary {
                name: model.gguf.metadata.str("general.name").ok().flatten().unwrap_or_default().to_owned(),
                file: inputs::file_name(&path),
                architecture: model.architecture.to_owned(),
                fingerprint: calibrate::model_fingerprint(&model.gguf)?,
                header_bytes,
            },
            share: (shard - 1) * count / shards..shard * count / shards,
            probes: probes.transpose()?,
            kernel,
            arithmetic: inputs::arithmetic(flags.run.compute.precision),
            warnings,
            saves_on_the_way: !adds_to_itself && !is_special(&output.path),
            merged: merged.transpose()?,
            template,
            model,
            corpus,
        };
        let snapshots = (1..=setup.share.len()).filter_map(|chunks| output.snapshot_after(chunks));
        let mut side_files = snapshots.chain([Checkpoints::path_beside(&output.path)]);
        side_files.try_for_each(|path| claims.check_unclaimed(&path))?;
        if setup.merged.is_some() {
            setup.imatrix(&Totals::empty(&setup.model))?;
        }
        Ok(setup)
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
        }
    }

    pub fn plan(&self, job: &Job, threads: usize) -> Result<Plan> {
        let entries = self.merged.iter().flat_map(|merged| merged.entries.values());
        let needs = Needs::of_job(job, entries.map(|entry| size_of_val(&entry.sums[..])).sum());
        let limit = self.flags.run.compute.memory_limit.map(|bytes| bytes as usize);
        let mut plan = Plan::new(&needs, limit, Memory::measure(), threads)?;
        let OutputFlags { output_frequency, save_frequency, .. } = self.flags.output;
        plan.boundaries = (save_frequency > 0).then_some(save_frequency);
        plan.starts_small &= job.perplexity;
        // A user who asks for more frequent saves gets smaller waves, where those cost little.
        if plan.is_cached && (1..USUAL_OUTPUT_FREQUENCY).contains(&output_frequency) {
            plan.wave_rows = plan.wave_rows.min(output_frequency * self.model.context);
        }
        Ok(plan)
    }

    /// None beside a device or a pipe.
    pub fn checkpoints(&self) -> Option<Checkpoints> {
        let (flags, job) = (self.flags, self.job());
        let rope = inputs::rope_overrides(&flags.rope);
        let (shard, shards) = flags.run.shard.unwrap_or((1, 1));
        let switch = |is_on: bool| if is_on { "on" } else { "off" }.to_owned();
        let identity = [
            ("model", self.summary.fingerprint.clone()),
            ("chunk size", flags.text.ctx_size.to_string()),
            ("text or choice of chunks", calibrate::chunks_fingerprint(&self.corpus.chunks)),
            ("shard", format!("{shard}/{shards}")),
            ("precision", if self.arithmetic == Arithmetic::F32 { "f32" } else { "i16" }.to_owned()),
            ("RoPE setting", rope.describe()),
            ("setting of --process-output", switch(self.model.head.weight.slot.is_some())),
            ("setting of perplexity", switch(job.perplexity)),
            ("setting of layer similarity", switch(job.similarity)),
            ("setting of LIM scores", switch(job.input_cosines)),
            (
                "setting of --sensitivity",
                self.probes
                    .as_ref()
                    .map_or(switch(false), |_| format!("effort {}", flags.scores.probe_effort)),
            ),
            ("--in-file", self.merged.as_ref().map_or("none".into(), calibrate::imatrix_fingerprint)),
        ];
        let identity = identity.map(|(name, value)| (name.to_owned(), value)).into();
        let interval = flags.run.checkpoint_interval.map(Duration::from_secs_f64);
        (!is_special(&flags.output.path)).then(|| Checkpoints::beside(&flags.output.path, identity, interval))
    }

    fn imatrix(&self, totals: &Totals) -> Result<Imatrix> {
        let own = calibrate::to_imatrix(&self.model, totals, &self.template);
        let Some(mut merged) = self.merged.clone() else { return Ok(own) };
        let first = self.flags.output.in_files[0].display();
        merged
            .merge(&own)
            .with_context(|| format!("cannot merge --in-file {first} with a run of {}", self.summary.file))?;
        Ok(merged)
    }

    /// Returns warnings about the entries.
    pub fn save(&self, totals: &Totals, path: &Path) -> Result<Vec<String>> {
        self.imatrix(totals)?.write(path, self.flags.output.format())
    }
}
