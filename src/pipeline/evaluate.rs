//! `evaluate`: runs quantized files beside their base, and gathers their figures.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::outputs::FileKind;
use super::overview::{describe_datasets, describe_work};
use super::running::Phase;
use super::{NAME_AND_VERSION, Pipeline, Settings, console, file_name};
use crate::atomic;
use crate::engine::{Plan, Snapshot, StoredCheckpoint, Wave};
use crate::gguf::Gguf;
use crate::imatrix::model_fingerprint;
use crate::jobs::{
    EvaluationJob, EvaluationRequest, EvaluationState, ModelRun, TensorPair, check_made_from,
    open_each_once,
};
use crate::model::{Model, ModelOptions};
use crate::report::{self, EvaluatedFile, EvaluationReport};
use crate::text::Corpus;
use crate::units::format_bytes;

/// What `evaluate` is given besides the [`Settings`].
pub struct Evaluating<'a> {
    pub quants: &'a [PathBuf],
    /// Whether each file is run a second time, with its activations rounded as llama.cpp does.
    pub rounds_activations: bool,
    pub html: Option<&'a Path>,
    /// The folder for checkpoints, in place of the current one.
    pub checkpoint_folder: Option<&'a Path>,
}

/// The base, or a file that is compared with it.
struct BoundFile {
    /// The path as it was typed.
    path: PathBuf,
    model: Model,
    /// Whether it is the base or a quantized copy of it.
    is_from_base: bool,
}

struct Setup {
    corpus: Corpus,
    /// The base, and then the files that could be bound.
    files: Vec<BoundFile>,
    /// Why the others could not.
    errors: Vec<String>,
}

/// A file that fails is left out, so that it does not cost the figures of the others. The command fails in the end.
pub fn evaluate(
    settings: &Settings,
    job: &Evaluating,
    out: &mut dyn Write,
    print: impl FnOnce(&EvaluationReport, &mut dyn Write) -> Result<()>,
) -> Result<()> {
    let (mut pipeline, setup) = Setup::new(settings, job)?;
    let (plan, runs) = setup.plan(&mut pipeline, job)?;
    let phase = Phase::new(plan, setup.files.iter().map(|file| &file.model));
    let request = setup.request(&runs, settings);
    let (mut state, mut wave) = setup.starting_state(&mut pipeline, job, &request, &phase)?;

    let lines = setup.describe(&pipeline, &request, &phase.plan);
    pipeline.announce(&phase.plan, lines, out)?;
    if settings.is_dry_run {
        ensure!(setup.errors.is_empty(), setup.errors.join("; "));
        return Ok(());
    }

    let outcome = pipeline.run(&phase, |runner| {
        let progress = runner.progress("evaluating", state.work(&request, wave.as_ref()));
        let mut job = EvaluationJob::new(request, runner.plan, &mut state, &progress);
        runner.drive(&mut job, &mut wave, &progress)?;
        progress.finish();
        Ok(())
    });
    let snapshot = state.snapshot(&request, wave.as_ref());
    if let Err(halt) = outcome {
        let cause = cannot_evaluate(&setup.files[0], request.describe(&halt));
        let (done, _) = state.work(&request, wave.as_ref());
        let work = (done > 0.0).then_some(&snapshot as &dyn Snapshot);
        return Err(pipeline.give_up(&halt, cause, work));
    }

    let (report, errors) = setup.report(&request, &state)?;
    if report.files.len() > 1 {
        let write_page =
            |path| atomic::replace(path, |out| report::write_evaluation_html(&report, out));
        print(&report, out)
            .and_then(|()| job.html.map_or(Ok(()), write_page))
            .map_err(|error| anyhow!("{error:#}; {}", pipeline.keep(&snapshot, "--resume")))?;
    }
    pipeline.remove_checkpoints()?;
    ensure!(errors.is_empty(), errors.join("; "));
    Ok(())
}

impl Setup {
    fn new<'a>(settings: &'a Settings, job: &Evaluating) -> Result<(Pipeline<'a>, Self)> {
        const ROLE: &str = "a quantized file that is read";
        let (mut pipeline, inputs) = Pipeline::open(settings)?;
        let path = inputs.path.clone();
        let (model, corpus) = pipeline.load(inputs, ModelOptions::default())?;
        ensure!(
            corpus.chunks.iter().any(|chunk| chunk.len() > 2),
            "no chunk is long enough to score; raise -c"
        );
        let mut files = vec![BoundFile {
            path,
            model,
            is_from_base: true,
        }];
        let mut errors = vec![];
        pipeline.guard.protect(job.quants, ROLE);
        for (path, gguf) in open_each_once(job.quants) {
            pipeline
                .guard
                .protect(gguf.iter().flat_map(Gguf::paths), ROLE);
            match gguf.and_then(|gguf| bind_quant(&mut pipeline, &files[0], path, gguf)) {
                Ok(file) => files.push(file),
                Err(error) => errors.push(format!("{error:#}")),
            }
        }
        ensure!(files.len() > 1, errors.join("; "));
        let left_out = errors
            .iter()
            .map(|error| format!("{error}; the other files go on"));
        pipeline.warnings.extend(left_out);

        if let Some(path) = job.html {
            pipeline.guard.add_output(path)?;
            if !settings.is_dry_run {
                pipeline.guard.lock(path)?;
            }
            let name = distinct_name(&files[0].path, &files);
            let fingerprint = model_fingerprint(&files[0].model.gguf)?;
            let is_earlier = || report::is_evaluation_page_of(path, &name, &fingerprint);
            settings.replace.check(path, FileKind::Page, is_earlier)?;
        }
        Ok((
            pipeline,
            Self {
                corpus,
                files,
                errors,
            },
        ))
    }

    fn request<'a>(&'a self, runs: &'a [ModelRun], settings: &Settings) -> EvaluationRequest<'a> {
        EvaluationRequest {
            runs,
            chunks: &self.corpus.chunks,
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
        request: &EvaluationRequest,
        phase: &Phase,
    ) -> Result<(EvaluationState, Option<Wave<()>>)> {
        let fingerprints = self
            .files
            .iter()
            .map(|file| model_fingerprint(&file.model.gguf));
        let files = fingerprints.collect::<Result<Vec<_>>>()?.join(",");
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
                let identity = pipeline.identity(base, &self.corpus, own)?;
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
        let mut lines = describe_work(&base.model, &file_name(&base.path), request.chunks);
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

    /// Gives the figures of the files that have any, and the errors of all that failed.
    fn report(
        &self,
        request: &EvaluationRequest,
        state: &EvaluationState,
    ) -> Result<(EvaluationReport, Vec<String>)> {
        let mut errors = self.errors.clone();
        let mut evaluated = vec![];
        let (exact, rounded) = state.results.split_at(self.files.len());
        for (index, (file, exact)) in self.files.iter().zip(exact).enumerate() {
            let rounded = index.checked_sub(1).and_then(|quant| rounded.get(quant));
            if let Some(Err(halt)) = [exact].into_iter().chain(rounded).find(|it| it.is_err()) {
                errors.push(cannot_evaluate(file, request.describe(halt)));
            }
            if let Ok(exact) = exact {
                evaluated.push(EvaluatedFile::new(
                    file.path.clone(),
                    distinct_name(&file.path, &self.files),
                    file.is_from_base,
                    &file.model.gguf,
                    exact,
                    rounded.and_then(|result| result.as_ref().ok()),
                ));
            }
        }
        ensure!(
            evaluated.len() == 1 || state.scored_tokens() > 0,
            "every chunk that is long enough to score gave NaN or infinity"
        );
        let good_chunks = (0..request.chunks.len()).filter(|chunk| !state.skipped.contains(chunk));
        let report = EvaluationReport {
            generator: NAME_AND_VERSION.into(),
            texts: self.corpus.names_in(good_chunks.clone()),
            chunk_size: self.corpus.chunk_size,
            chunks: good_chunks.count(),
            scored_tokens: state.scored_tokens(),
            base_fingerprint: model_fingerprint(&self.files[0].model.gguf)?,
            files: evaluated,
        };
        Ok((report, errors))
    }
}

/// The divergence of a fine-tune or of a file that was trained in few bits is a true figure too, so such a file
/// only draws a warning.
fn bind_quant(
    pipeline: &mut Pipeline,
    base: &BoundFile,
    path: &Path,
    gguf: Gguf,
) -> Result<BoundFile> {
    let model = pipeline.settings.overrides.bind_like(&base.model, gguf)?;
    let origin = TensorPair::all(&base.model, &model)
        .and_then(|pairs| check_made_from(&base.model.gguf, &model.gguf, &pairs));
    let is_from_base = origin.is_ok();
    match origin {
        Ok(direction) => direction.check(&base.model.gguf, &model.gguf)?,
        Err(cause) => pipeline.warnings.push(format!(
            "{} was not made from {}, so its figures hold more than the cost of quantizing: {cause:#}",
            path.display(),
            base.path.display()
        )),
    }
    Ok(BoundFile {
        path: path.to_owned(),
        model,
        is_from_base,
    })
}

fn cannot_evaluate(file: &BoundFile, cause: String) -> String {
    format!("cannot evaluate {}: {cause}", file.path.display())
}

/// Names a file with few of its folders, which may be private. The files of one folder get the same ones.
fn distinct_name(path: &Path, files: &[BoundFile]) -> String {
    let all: Vec<_> = files.iter().map(|file| &file.path).collect();
    let neighbours = all.iter().filter(|other| other.parent() == path.parent());
    let parts = neighbours.map(|other| distinct_parts(other, &all)).max();
    last_parts(path, parts.unwrap_or(1))
        .to_string_lossy()
        .into_owned()
}

/// Counts the parts in the shortest end of a path that none of the others has.
fn distinct_parts(path: &Path, all: &[&PathBuf]) -> usize {
    let whole = path.components().count();
    let is_distinct = |&count: &usize| {
        let end = last_parts(path, count);
        all.iter()
            .all(|other| *other == path || !other.ends_with(&end))
    };
    (1..whole).find(is_distinct).unwrap_or(whole)
}

fn last_parts(path: &Path, count: usize) -> PathBuf {
    let skipped = path.components().count().saturating_sub(count);
    path.components().skip(skipped).collect()
}
