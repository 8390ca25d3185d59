//! All that the main job reads and checks before the long work, and the imatrix that it has at any point.

use std::path::Path;

use anyhow::{Context, Result};

use super::in_files::{InFiles, TargetModel};
use super::{Calibration, USUAL_OUTPUT_FREQUENCY, resume};
use crate::atomic::{self, OutputGuard};
use crate::engine::{Memory, Plan, PlanOptions, StoredCheckpoint, describe_halt};
use crate::imatrix::{Entry, Format, Imatrix, ModelId, model_fingerprint};
use crate::jobs::{self, Balances, ProbeSet, Request, Shard};
use crate::kernels::Arithmetic;
use crate::model::{Halt, Model, ModelOptions};
use crate::pipeline::loading::{Inputs, any_is_of};
use crate::pipeline::{Pipeline, Settings, file_name};
use crate::report;
use crate::stats::{ModelSummary, Totals};
use crate::text::Corpus;

pub struct Setup<'a> {
    pub settings: &'a Settings<'a>,
    pub job: &'a Calibration<'a>,
    pub model: Model,
    pub model_id: ModelId,
    pub summary: ModelSummary,
    /// How many of the model's tensors are in its own file. Those of the draft follow them.
    pub own_tensors: usize,
    pub shard: Shard,
    pub probes: Option<ProbeSet>,
    pub in_files: InFiles,
    pub is_8_bit: bool,
}

impl<'a> Setup<'a> {
    pub fn new(
        pipeline: &mut Pipeline<'a>,
        mut inputs: Inputs,
        job: &'a Calibration,
    ) -> Result<Self> {
        let settings = pipeline.settings;
        let path = inputs.path.clone();
        // A quantizer copies the keys as they are stored, so they are measured before any is overridden.
        let header_bytes = report::quantized_header_bytes(&inputs.gguf);
        let own_tensors = inputs.gguf.tensors().len();
        job.add_further_files(&mut inputs.gguf)?;
        pipeline.guard.protect(inputs.gguf.paths(), "the model");
        job.guard_outputs(&mut pipeline.guard, settings.is_dry_run)?;

        pipeline.apply_overrides(&mut inputs);
        let (_, mut corpus) = pipeline.cut(&inputs, |corpus| {
            any_is_of(&StoredCheckpoint::all_beside(job.output.path()), corpus)
        })?;
        let options = ModelOptions {
            records_output: records_output(pipeline, &inputs, job),
            runs_prediction_layers: job.runs_prediction_layers || job.draft.is_some(),
            ..ModelOptions::default()
        };
        let model = pipeline.bind(inputs, &mut corpus, options)?;
        pipeline
            .warnings
            .extend(warnings_about_settings(job, &model));
        let shard = Shard::new(corpus, job.shard.0, job.shard.1)?;

        let target = TargetModel::new(&model.gguf, &path, false);
        let chunk_size = shard.corpus.chunk_size as u32;
        let mut in_files =
            InFiles::read(job.in_files, job.output.path(), chunk_size, Some(&target))?;
        pipeline.warnings.append(&mut in_files.warnings);
        let probes = job
            .scores
            .probe_effort
            .map(|effort| ProbeSet::new(&model, &shard, effort));
        pipeline.arithmetic = arithmetic(pipeline, job, &model, &shard.corpus)?;
        Ok(Self {
            is_8_bit: pipeline.arithmetic == Arithmetic::I8,
            settings,
            job,
            model_id: target.id,
            summary: summarize(&model, &path, header_bytes)?,
            model,
            own_tensors,
            shard,
            probes: probes.transpose()?,
            in_files,
        })
    }

    pub fn request(&self) -> Request<'_> {
        let scores = &self.job.scores;
        Request {
            model: &self.model,
            chunks: self.shard.chunks(),
            signed_sums: self.job.output.format() == Format::Gguf,
            perplexity: scores.perplexity,
            similarity: scores.needs_similarity(),
            input_cosines: scores.lim_scores || scores.report.is_some(),
            probes: self.probes.as_ref(),
            skips_bad_chunks: self.settings.skips_bad_chunks,
        }
    }

    /// Plans the chunks, and then the probes.
    pub fn plan(&self, options: PlanOptions, memory: Memory) -> Result<[Plan; 2]> {
        let request = self.request();
        let merged_entries = self.in_files.merged.entries.values();
        let merged_bytes = merged_entries.map(Entry::bytes).sum();
        let output = &self.job.output;
        let wants_frequent_saves = (1..USUAL_OUTPUT_FREQUENCY).contains(&output.frequency);
        let chunk_options = PlanOptions {
            boundaries: (output.copy_frequency > 0).then_some(output.copy_frequency),
            wants_early_result: request.perplexity,
            preferred_wave_chunks: wants_frequent_saves.then_some(output.frequency),
            ..options
        };
        let mut jobs = [
            request.needs(merged_bytes),
            request.probe_needs(merged_bytes),
        ];
        if self.is_8_bit {
            Balances::add_needs(&self.model, &mut jobs[0]);
        }
        let [_, probes] = Plan::for_each(&jobs, &options, memory)?;
        Ok([Plan::new(&jobs[0], &chunk_options, memory)?, probes])
    }

    /// Describes a halt whose sequence is a chunk of this shard.
    pub fn describe(&self, halt: &Halt) -> String {
        describe_halt(halt, |chunk| {
            format!("chunk {}", self.shard.place_in_text(chunk) + 1)
        })
    }

    /// Refuses a run whose outputs or copies would replace anything but earlier results.
    pub fn check_outputs(&self, guard: &OutputGuard) -> Result<()> {
        let Calibration { output, scores, .. } = self.job;
        let replace = self.settings.replace;
        if self.in_files.output.is_none() {
            replace.check_imatrix(output.path(), &self.model_id)?;
        }
        for path in (1..=self.shard.chunks().len()).filter_map(|done| output.copy_due_after(done)) {
            self.check_copy(guard, &path)?;
        }
        replace.check_scores(scores.report, scores.html, &self.summary)
    }

    /// Does the same for one copy of the imatrix.
    pub fn check_copy(&self, guard: &OutputGuard, path: &Path) -> Result<()> {
        guard.check_free(path)?;
        self.settings.replace.check_imatrix(path, &self.model_id)
    }

    /// Whether the output may be written before the run is finished. A stream can be written only once, and an
    /// output that has been added to could not be added to again by a resumed run.
    pub fn saves_on_the_way(&self) -> bool {
        self.in_files.output.is_none() && !atomic::is_stream(self.job.output.path())
    }

    /// Whether the output is an `--in-file` to which the same command has added this run before.
    pub fn is_in_output_already(&self) -> bool {
        self.in_files.output_holds(&self.shard.planned_provenance())
    }

    /// Says what is wrong with the sum of the `--in-file`s and this run, once it is finished.
    pub fn warnings_about_in_files(&self) -> Vec<String> {
        if self.job.in_files.is_empty() {
            return vec![];
        }
        let path = self.job.output.path().display();
        let mut warnings = vec![];
        let mut provenance = self.in_files.merged.provenance.clone();
        if self.is_in_output_already() {
            warnings.push(format!(
                "{path} already holds the chunks of this run, so they are not added twice"
            ));
        } else {
            provenance.extend(&self.shard.planned_provenance());
        }
        warnings.extend(
            provenance
                .flaws()
                .iter()
                .map(|flaw| format!("with its --in-file, {path} {flaw}")),
        );
        warnings
    }

    /// The output as it stands.
    pub fn imatrix(&self, totals: &Totals) -> Result<Imatrix> {
        self.imatrix_of_job(totals, self.shard.corpus.chunks.len())
    }

    /// Saves what a run of just this many chunks would give. A shard's copy stays a part of its job.
    pub fn save_copy(&self, totals: &Totals, path: &Path) -> Result<()> {
        atomic::remove_leftovers(path);
        let job_len = if self.shard.count == 1 {
            totals.chunks
        } else {
            self.shard.corpus.chunks.len()
        };
        self.imatrix_of_job(totals, job_len)?
            .write(path, self.job.output.format())?;
        Ok(())
    }

    /// The job is taken to be the first `job_len` chunks.
    fn imatrix_of_job(&self, totals: &Totals, job_len: usize) -> Result<Imatrix> {
        let mut merged = self.in_files.merged.clone();
        if self.is_in_output_already() {
            return Ok(merged);
        }
        let own = jobs::to_imatrix(&self.model, &self.model_id, &self.shard, totals, job_len);
        if merged.entries.is_empty() {
            return Ok(own);
        }
        merged.merge(&own).with_context(|| {
            format!("cannot merge --in-file with a run of {}", self.summary.file)
        })?;
        Ok(merged)
    }
}

/// Unless one was asked for, takes that of a checkpoint, or else 8 bits where they are faster and lose little.
fn arithmetic(
    pipeline: &Pipeline,
    job: &Calibration,
    model: &Model,
    corpus: &Corpus,
) -> Result<Arithmetic> {
    if let Some(asked) = pipeline.settings.arithmetic {
        return Ok(asked);
    }
    let gains = pipeline.kernel.gains_from_8_bits() && Balances::suit(model);
    let best = if gains {
        Arithmetic::I8
    } else {
        Arithmetic::I16
    };
    Ok(resume::stored_arithmetic(pipeline, job, model, corpus)?.unwrap_or(best))
}

/// Whether the output matrix is to get an entry. A recipe needs one.
fn records_output(pipeline: &mut Pipeline, inputs: &Inputs, job: &Calibration) -> bool {
    let is_for_recipe = job.scores.probe_effort.is_some() || job.scores.report.is_some();
    let is_wanted = job.records_output || is_for_recipe;
    // Earlier releases gave it one only on request, and tied embeddings only by name.
    let always_had_it = job.records_output && inputs.gguf.tensor("output.weight").is_some();
    if is_wanted
        && !always_had_it
        && pipeline.settings.resumes
        && resume::checkpoint_lacks_output(job)
    {
        pipeline.warnings.push(
            "the checkpoint has no sums for the output matrix, so that gets no entry; a run without --resume gives it one".into(),
        );
        return false;
    }
    is_wanted
}

/// Warns of settings that will not do what their user may expect.
fn warnings_about_settings(job: &Calibration, model: &Model) -> Vec<String> {
    let Calibration { output, scores, .. } = job;
    let mut warnings = vec![];
    if job.runs_prediction_layers && model.predictions.is_empty() {
        warnings.push("--nextn has no effect, because the model holds no prediction layers; -md names a file with them".into());
    }
    if scores.probe_effort.is_some() && scores.files().next().is_none() {
        warnings.push(
            "without --report the sensitivities are only printed, and `recipe` cannot use them"
                .into(),
        );
    }
    if output.copy_frequency > 0 && atomic::is_stream(output.path()) {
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
        file: file_name(path),
        architecture: model.architecture.to_owned(),
        fingerprint: model_fingerprint(&model.gguf)?,
        header_bytes,
        runtime: Some(model.runtime.clone()),
    })
}
