//! `evaluate`: runs quantized files beside their base, and gathers their figures.

mod files;
mod outputs;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use xxhash_rust::xxh3::xxh3_64;

use self::files::BoundFile;
pub use self::outputs::EvaluationOutputs;
use super::loading::any_is_of;
use super::loading::room_for_text;
use super::overview::{describe_datasets, describe_work};
use super::running::Phase;
use super::{NAME_AND_VERSION, Pipeline, Settings, console, file_name};
use crate::atomic;
use crate::engine::{Identity, Plan, Snapshot, StoredCheckpoint, UNSET, Wave};
use crate::imatrix::chunks_fingerprint;
use crate::jobs::{EvaluationJob, EvaluationRequest, EvaluationState, ModelRun};
use crate::model::ModelOptions;
use crate::report::{EvaluatedFile, EvaluationReport};
use crate::stats::Evaluation;
use crate::text::Corpus;
use crate::units::format_bytes;

/// What `evaluate` is given besides the [`Settings`].
pub struct Evaluating<'a> {
    pub quants: &'a [PathBuf],
    /// The files that the others are compared with.
    pub references: &'a [PathBuf],
    /// Whether only the assistant's answers are scored.
    pub scores_answers: bool,
    /// Whether each file is run a second time, with its activations rounded as llama.cpp does.
    pub rounds_activations: bool,
    pub outputs: EvaluationOutputs<'a>,
    /// The folder for checkpoints, in place of the current one.
    pub checkpoint_folder: Option<&'a Path>,
}

struct Setup {
    corpus: Corpus,
    /// The positions of the answers in each chunk, if only those are scored.
    positions: Option<Vec<Vec<u32>>>,
    /// The base, and then the files that have to run.
    files: Vec<BoundFile>,
    /// Why some files could not be bound.
    errors: Vec<String>,
}

/// A file that fails is left out, so that it does not cost the figures of the others. The command fails in the end.
pub fn evaluate(
    settings: &Settings,
    job: &Evaluating,
    out: &mut dyn Write,
    print: impl FnOnce(&EvaluationReport, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let (mut pipeline, setup, mut report) = Setup::new(settings, job)?;
    let (plan, runs) = setup.plan(&mut pipeline, job)?;
    let phase = Phase::new(plan, setup.files.iter().map(|file| &file.model));
    let request = setup.request(&runs, settings);
    let (mut state, mut wave) =
        setup.starting_state(&mut pipeline, job, &report.identity, &request, &phase)?;

    let lines = setup.describe(&pipeline, &request, &phase.plan);
    pipeline.announce(&phase.plan, lines, out)?;
    if settings.is_dry_run {
        ensure!(setup.errors.is_empty(), setup.errors.join("; "));
        return Ok(());
    }

    let outcome = pipeline.run(&phase, |runner| {
        if runs.len() > 1 {
            let progress = runner.progress("evaluating", state.work(&request, wave.as_ref()));
            let mut job = EvaluationJob::new(request, runner.plan, &mut state, &progress);
            runner.drive(&mut job, &mut wave, &progress)?;
            progress.finish();
        }
        Ok(())
    });
    let snapshot = state.snapshot(&request, wave.as_ref());
    if let Err(halt) = outcome {
        let cause = cannot_evaluate(&setup.files[0], request.describe(&halt));
        let (done, _) = state.work(&request, wave.as_ref());
        let work = (done > 0.0).then_some(&snapshot as &dyn Snapshot);
        return Err(pipeline.give_up(&halt, cause, work));
    }

    let errors = setup.add_figures(&mut report, &request, &state)?;
    if report.files.len() > 1 {
        let conclude = || {
            job.outputs.write_results(&report)?;
            print(&report, out)?;
            job.outputs.write_pages(&report)
        };
        conclude()
            .map_err(|error| anyhow!("{error:#}; {}", pipeline.keep(&snapshot, "--resume")))?;
    }
    pipeline.remove_checkpoints()?;
    ensure!(errors.is_empty(), errors.join("; "));
    Ok(())
}

impl Setup {
    /// The report has the figures that were kept from earlier runs.
    fn new<'a>(
        settings: &'a Settings,
        job: &Evaluating,
    ) -> Result<(Pipeline<'a>, Self, EvaluationReport)> {
        let (mut pipeline, mut inputs) = Pipeline::open(settings)?;
        pipeline.apply_overrides(&mut inputs);
        let folder = job.checkpoint_folder.unwrap_or(Path::new("."));
        let (tokenizer, mut corpus) = pipeline.cut(&inputs, |corpus| {
            any_is_of(&StoredCheckpoint::all_in(folder), corpus)
        })?;
        let mut positions = None;
        if job.scores_answers {
            let memory = room_for_text(settings.memory_limit);
            let marks = inputs
                .data
                .answer_marks(&tokenizer, &inputs.gguf.metadata, memory);
            let marks = marks.context("cannot use --score assistant")?;
            let found = Vec::from_iter(corpus.chunks.iter().map(|ids| marks.positions_in(ids)));
            ensure!(
                found.iter().any(|positions| !positions.is_empty()),
                "no chunk holds the start of an answer; --score assistant needs conversations, and a -c that reaches their answers"
            );
            positions = Some(found);
        }
        drop(tokenizer);
        let entry = EvaluatedFile::new(&inputs.path, &inputs.gguf)?;
        let model = pipeline.bind(inputs, &mut corpus, ModelOptions::default())?;
        ensure!(
            corpus.chunks.iter().any(|chunk| chunk.len() > 2),
            "no chunk is long enough to score; raise -c"
        );
        let (files, errors) =
            files::bind_all(&mut pipeline, job, BoundFile { model, entry }, &corpus)?;

        let BoundFile { model, entry } = &files[0];
        let mut report =
            EvaluationReport::new(NAME_AND_VERSION, entry.clone(), &model.gguf, &corpus);
        let scored = positions
            .as_deref()
            .map_or(UNSET.into(), chunks_fingerprint);
        report.identity =
            pipeline.identity(&model.gguf, &corpus, [("choice of scored tokens", scored)])?;
        report.scores_answers = job.scores_answers;
        job.outputs.check(
            &mut pipeline.guard,
            settings.replace,
            settings.is_dry_run,
            &report,
        )?;
        let mut report = job.outputs.kept_or(report, settings.replace)?;

        let mut setup = Self {
            corpus,
            positions,
            files,
            errors,
        };
        setup.take_kept(&mut report, job);
        Ok((pipeline, setup, report))
    }

    /// Spares each file its run if the report has its figures already. It gets its new name and role there.
    fn take_kept(&mut self, report: &mut EvaluationReport, job: &Evaluating) {
        report.files[0].path.clone_from(&self.files[0].entry.path);
        for file in self.files.split_off(1) {
            let has_figures = |kept: &&EvaluatedFile| {
                kept.fingerprint == file.entry.fingerprint
                    && (kept.with_8_bit_activations.is_some() || !job.rounds_activations)
            };
            match report.files[1..].iter().find(has_figures).cloned() {
                Some(kept) => report.add(
                    file.entry
                        .with(kept.weights_only, kept.with_8_bit_activations),
                ),
                None => self.files.push(file),
            }
        }
    }

    fn request<'a>(&'a self, runs: &'a [ModelRun], settings: &Settings) -> EvaluationRequest<'a> {
        EvaluationRequest {
            runs,
            chunks: &self.corpus.chunks,
            positions: self.positions.as_deref(),
            chunks_before: self.corpus.skipped,
            skips_bad_chunks: settings.skips_bad_chunks,
        }
    }

    /// Plans a run of each model and, if there is room, another of each quantized one with 8-bit activations.
    fn plan(&self, pipeline: &mut Pipeline, job: &Evaluating) -> Result<(Plan, Vec<ModelRun<'_>>)> {
        let mut plan_for = |runs: &[ModelRun]| {
            let [plan] = pipeline.plan([self.request(runs, pipeline.settings).needs()])?;
            anyhow::Ok(plan)
        };
        let models = self.files.iter().map(|file| &file.model);
        let exact: Vec<_> = models.clone().map(ModelRun::weights_only).collect();
        let least = plan_for(&exact)?;
        if job.rounds_activations {
            let rounded = models.skip(1).map(|model| ModelRun {
                model,
                rounds_inputs: true,
            });
            let all: Vec<_> = exact.iter().copied().chain(rounded).collect();
            match plan_for(&all) {
                Ok(plan) => return Ok((plan, all)),
                Err(error) => console::note(&format!(
                    "there are no figures with 8-bit activations: {error:#}"
                )),
            }
        }
        Ok((least, exact))
    }

    /// The checkpoint is named after the files, so that evaluations of others in the same folder leave it alone.
    fn starting_state(
        &self,
        pipeline: &mut Pipeline,
        job: &Evaluating,
        of_results: &Identity,
        request: &EvaluationRequest,
        phase: &Phase,
    ) -> Result<(EvaluationState, Option<Wave<()>>)> {
        let files =
            Vec::from_iter(self.files.iter().map(|file| &*file.entry.fingerprint)).join(",");
        let name = format!("evaluation-{:08x}", xxh3_64(files.as_bytes()) as u32);
        let output = job.checkpoint_folder.unwrap_or(Path::new("")).join(name);
        match atomic::check_writable(&StoredCheckpoint::path_beside(&output, 1)) {
            Ok(()) => {
                let base = &self.files[0].model;
                let own = [
                    ("command", "evaluate".into()),
                    ("list of files", files),
                    ("number of runs", request.runs.len().to_string()),
                ];
                let mut identity = of_results.clone();
                identity.extend(own.map(|(name, value)| (name.into(), value)));
                pipeline.keep_checkpoints(&output, identity, base, EvaluationState::progress_of);
            }
            Err(error) if job.checkpoint_folder.is_some() => return Err(error),
            Err(_) => console::note(
                "the current folder cannot hold checkpoints; --checkpoint-dir names another",
            ),
        }
        let restored = pipeline.resume(
            |content, arrays| {
                EvaluationState::restore(content, arrays, request, &phase.workspace, &phase.plan)
            },
            |(state, _)| {
                format!(
                    "{} chunks of {} are done",
                    state.group.start,
                    request.chunks.len()
                )
            },
        )?;
        Ok(restored.unwrap_or_else(|| (EvaluationState::new(request), None)))
    }

    fn describe(
        &self,
        pipeline: &Pipeline,
        request: &EvaluationRequest,
        plan: &Plan,
    ) -> Vec<String> {
        let base = &self.files[0];
        let mut lines = describe_work(
            &base.model,
            &file_name(base.model.gguf.path()),
            request.chunks,
        );
        lines.extend(describe_datasets(&self.corpus));
        lines.push(format!(
            "runs: {} of {} files, each in {} waves",
            request.runs.len(),
            self.files.len(),
            plan.waves(request.chunks, 0).count()
        ));
        lines.extend(pipeline.describe_resources(&[plan]));
        if pipeline.checkpoints.is_some() {
            // The old checkpoint stays until the new one is whole.
            let bytes = 2 * request.checkpoint_bytes(plan.wave_rows);
            lines.push(format!(
                "disk for checkpoints: up to {}",
                format_bytes(bytes as u64)
            ));
        }
        lines
    }

    /// Adds the files that have figures, and gives the errors of all that failed.
    fn add_figures(
        &self,
        report: &mut EvaluationReport,
        request: &EvaluationRequest,
        state: &EvaluationState,
    ) -> Result<Vec<String>> {
        let mut errors = self.errors.clone();
        let (exact, rounded) = state.results.split_at(self.files.len());
        if let Some(base) = exact[0].as_ref().ok().filter(|_| state.scored_tokens() > 0) {
            report.files[0].weights_only = base.result();
        }
        for (index, file) in self.files.iter().enumerate().skip(1) {
            let (own, rounded) = (&exact[index], rounded.get(index - 1));
            if let Some(Err(halt)) = [own].into_iter().chain(rounded).find(|it| it.is_err()) {
                errors.push(cannot_evaluate(file, request.describe(halt)));
            }
            if let Ok(own) = own {
                ensure!(
                    state.scored_tokens() > 0,
                    "every chunk that is long enough to score gave NaN or infinity"
                );
                let rounded = rounded.and_then(|result| result.as_ref().ok());
                report.add(
                    file.entry
                        .clone()
                        .with(own.result(), rounded.map(Evaluation::result)),
                );
            }
        }
        Ok(errors)
    }
}

fn cannot_evaluate(file: &BoundFile, cause: String) -> String {
    format!("cannot evaluate {}: {cause}", file.entry.typed_name())
}
