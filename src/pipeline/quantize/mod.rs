//! `quantize`: calibrates, plans the types, writes plain files, and has `refine`'s job improve and judge them.
//!
//! Each step leaves its result in a work folder, where a resumed run finds it.

mod files;
mod overview;
mod results;
mod setup;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use self::setup::Setup;
use super::calibrate::{Calibration, Output, Scores, calibrate};
use super::console::Stdout;
use super::evaluate::{Evaluating, EvaluationOutputs, evaluate};
use super::{ModelSource, Pipeline, Settings, refine};
use crate::engine::StoredCheckpoint;
use crate::model::Model;
use crate::recipe::{SizeTarget, TypePolicy};
use crate::report::EvaluatedFile;
use crate::text::{Corpus, DataRequest};

/// What `quantize` is given besides the [`Settings`].
pub struct Quantizing<'a> {
    pub targets: Vec<SizeTarget>,
    pub policy: TypePolicy,
    /// Whether the plan allows for llama.cpp's rounding of the products' inputs.
    pub counts_input_rounding: bool,
    /// The files that the results are compared with.
    pub references: &'a [PathBuf],
    /// A report with sensitivities, or one for each shard of a job. Without any, the probes are run.
    pub reports: &'a [PathBuf],
    pub probe_effort: f64,
    /// The most bytes of tensors in one shard of an output.
    pub shard_bytes: Option<u64>,
    pub output: &'a Path,
    pub is_folder: bool,
}

pub fn quantize(settings: &Settings, job: Quantizing, out: &mut dyn Write) -> Result<()> {
    // Check the sizes, the outputs, the memory and the disk, so that no mistake shows only after hours.
    let (mut pipeline, inputs) = Pipeline::open(settings)?;
    let (setup, base, corpus) = Setup::new(&mut pipeline, inputs, job)?;
    let plan = overview::announce(&mut pipeline, &setup, &base, &corpus, out)?;
    if settings.is_dry_run {
        return judge_references(settings, &setup, &base, &corpus).map(drop);
    }
    setup.start_work(&mut pipeline)?;
    let references = judge_references(settings, &setup, &base, &corpus)?;

    if !(settings.resumes && is_calibrated(&setup)) {
        let corpus = corpus.without(&setup.tenth);
        let settings = for_step(settings, &base, &corpus);
        calibrate(&settings, &calibration(&setup), &mut Stdout::muted())?;
    }
    let plain_files = files::write_plain(&mut pipeline, &setup, &base, plan)?;
    let sources = setup.sources(&mut pipeline, base, corpus, &plain_files)?;
    refine::run(&mut pipeline, &sources, out, |request, state, out| {
        results::write(&setup, &sources.corpus, references, request, state, out)
    })?;
    drop(sources);
    setup.remove_work(&pipeline);
    Ok(())
}

/// The settings for a step that runs as a command of its own, on a model that is fetched and chunks that are cut already.
fn for_step<'a>(settings: &Settings<'a>, base: &'a Model, corpus: &'a Corpus) -> Settings<'a> {
    Settings {
        model: ModelSource::File(base.gguf.path()),
        data: DataRequest::default(),
        corpus: Some(corpus),
        ..settings.clone()
    }
}

/// Runs the references on the tenth. That comes first, so that a bad one shows before the long work.
fn judge_references(
    settings: &Settings,
    setup: &Setup,
    base: &Model,
    corpus: &Corpus,
) -> Result<Vec<EvaluatedFile>> {
    let mut references = vec![];
    if setup.job.references.is_empty() {
        return Ok(references);
    }
    let corpus = corpus.only(&setup.tenth);
    let settings = for_step(settings, base, &corpus);
    let folder = (!settings.is_dry_run).then_some(setup.work_folder.as_path());
    let results = folder.map(|folder| folder.join("references.json"));
    let job = Evaluating {
        quants: &[],
        references: setup.job.references,
        scores_answers: false,
        rounds_activations: true,
        outputs: EvaluationOutputs {
            results: results.as_deref(),
            ..EvaluationOutputs::default()
        },
        checkpoint_folder: folder,
    };
    evaluate(&settings, &job, &mut Stdout::muted(), |report, _| {
        // An earlier run may have had other references.
        references.extend(
            report.files[1..]
                .iter()
                .filter(|file| file.path.is_some())
                .cloned(),
        );
        Ok(())
    })?;
    Ok(references)
}

fn calibration<'a>(setup: &'a Setup) -> Calibration<'a> {
    Calibration {
        draft: None,
        further_files: &[],
        runs_prediction_layers: false,
        records_output: false,
        shard: (1, 1),
        in_files: &[],
        output: Output {
            named: Some(&setup.imatrix),
            format: None,
            frequency: 0,
            copy_frequency: 0,
        },
        scores: Scores {
            perplexity: false,
            layer_similarity: false,
            lim_scores: false,
            weight_scores: false,
            probe_effort: setup
                .given_report
                .is_none()
                .then_some(setup.job.probe_effort),
            report: Some(&setup.report),
            html: None,
        },
    }
}

/// The main job removes its checkpoint only once both files are whole.
fn is_calibrated(setup: &Setup) -> bool {
    setup.imatrix.exists()
        && setup.report.exists()
        && StoredCheckpoint::all_beside(&setup.imatrix).is_empty()
}
