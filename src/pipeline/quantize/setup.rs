//! All that `quantize` reads and checks before the long work, and where its files go.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::Quantizing;
use super::results::{FOLDER_FILES, is_card_of};
use crate::atomic;
use crate::gguf::{Gguf, Metadata, Value, header_len};
use crate::imatrix::model_fingerprint;
use crate::imatrix::{model_id, weights_fingerprint};
use crate::jobs::{BASE_KEY, ChunkSplit, Destinations, TensorPair, names_its_base, open_each_once};
use crate::model::{Model, ModelOptions};
use crate::pipeline::loading::Inputs;
use crate::pipeline::outputs::FileKind;
use crate::pipeline::refine::Sources;
use crate::pipeline::{NAME_AND_VERSION, Pipeline, file_name};
use crate::recipe::{Mix, Planner, SizeTarget, model_stem};
use crate::report::{describe_placement, is_plot_of, quantized_header_bytes};
use crate::stats::{ModelSummary, Report, Totals, layer_scores, tensor_scores};
use crate::text::Corpus;

pub const METHOD: &str = "Types are chosen by each tensor's measured sensitivity. Weights are rounded with error feedback, \
                          and make up for the errors of earlier layers, where that beats plain rounding on held-out text.";
/// More than the header of a further shard takes, apart from its tensors' records.
const SHARD_HEADER_BYTES: u64 = 160;

pub struct Setup<'a> {
    pub job: Quantizing<'a>,
    /// The base's tensors as a report lists them, without any score.
    pub outline: Report,
    pub given_report: Option<Report>,
    /// The positions of the chunks that only judge.
    pub tenth: Vec<usize>,
    /// The keys of every output, but for its type and its shards.
    pub keys: Metadata,
    /// One for each target.
    pub files: Vec<PlannedFile>,
    pub work_folder: PathBuf,
    /// The main job's results, in the work folder.
    pub imatrix: PathBuf,
    pub report: PathBuf,
}

pub struct PlannedFile {
    /// Its name while it is not split.
    pub path: PathBuf,
    pub label: Mix,
    /// The most that it takes, or for a machine about that.
    pub bytes: u64,
    /// For a machine, lines on where its bytes will roughly go.
    pub placement: Option<Vec<String>>,
    /// The folder for its plain twin, named after all that decides its types.
    pub plain_folder: PathBuf,
}

impl<'a> Setup<'a> {
    pub fn new(
        pipeline: &mut Pipeline,
        mut inputs: Inputs,
        mut job: Quantizing<'a>,
    ) -> Result<(Self, Model, Corpus)> {
        // An override may have another type than llama.cpp demands of the key, so outputs get the keys as stored.
        let stored_keys = inputs.gguf.metadata.clone();
        let header_bytes = quantized_header_bytes(&inputs.gguf);
        let options = ModelOptions {
            records_output: true,
            ..ModelOptions::default()
        };
        pipeline.apply_overrides(&mut inputs);
        let (_, mut corpus) = pipeline.cut(&inputs, |corpus| {
            work_folder(pipeline, &job, &inputs.gguf, corpus).is_ok_and(|folder| folder.exists())
        })?;
        let base = pipeline.bind(inputs, &mut corpus, options)?;
        let tenth = ChunkSplit::tenth(&corpus)?;
        let keys = output_keys(&stored_keys, &base, &corpus.without(&tenth));

        let totals = Totals::empty(&base, false);
        let outline = Report {
            model: ModelSummary {
                file: file_name(base.gguf.path()),
                architecture: base.architecture.into(),
                fingerprint: model_fingerprint(&base.gguf)?,
                header_bytes,
                runtime: Some(base.runtime.clone()),
                ..ModelSummary::default()
            },
            layers: layer_scores(&base, &totals, None),
            tensors: tensor_scores(&base, &totals, None),
            ..Report::default()
        };
        let records = base
            .gguf
            .tensors()
            .iter()
            .map(|it| (&*it.name, &it.shape[..]));
        // No two shards in a row are under the limit together, and no type takes more than `f32`.
        let weights: u64 = outline.tensors.iter().map(|tensor| tensor.weights()).sum();
        let shards = job.shard_bytes.map_or(0, |most| {
            (8 * weights / most.max(1) + 1).min(outline.tensors.len() as u64)
        });
        job.policy.further_header_bytes = (header_len(&keys, records) as u64)
            .saturating_sub(header_bytes)
            + shards * SHARD_HEADER_BYTES;

        let work_folder = work_folder(pipeline, &job, &base.gguf, &corpus)?;
        let given_report = given_report(&job, &outline)?;
        let setup = Self {
            files: planned_files(&job, &outline, given_report.as_ref(), &work_folder)?,
            given_report,
            imatrix: work_folder.join(FOLDER_FILES[0]),
            report: work_folder.join(FOLDER_FILES[1]),
            job,
            outline,
            tenth,
            keys,
            work_folder,
        };
        setup.check_outputs(pipeline, &base.gguf)?;
        Ok((setup, base, corpus))
    }

    /// The folder's imatrix, report, card and plot. A report that was given from there stays as it is.
    pub fn folder_files(&self) -> [Option<PathBuf>; 4] {
        let is_given = |path: &Path| {
            self.job
                .reports
                .iter()
                .any(|report| atomic::resolved(report) == atomic::resolved(path))
        };
        let mut paths =
            FOLDER_FILES.map(|name| self.job.is_folder.then(|| self.job.output.join(name)));
        paths[1].take_if(|path| is_given(path));
        paths
    }

    fn check_outputs(&self, pipeline: &mut Pipeline, base: &Gguf) -> Result<()> {
        let (guard, replace) = (&mut pipeline.guard, pipeline.settings.replace);
        guard.protect(self.job.reports, "a report to read");
        guard.protect(
            self.job.targets.iter().flat_map(SizeTarget::files),
            "a file to match",
        );
        for (path, gguf) in open_each_once(self.job.references) {
            guard.protect(
                gguf?.paths().chain([path.as_path()]),
                "a file to compare with",
            );
        }
        let output = self.job.output;
        ensure!(
            !self.job.is_folder || output.is_dir() || !output.exists(),
            "cannot write into {}: it is a file, and not a folder",
            output.display()
        );
        let [imatrix, report, card, plot] = self.folder_files();
        let models = self.files.iter().map(|file| &file.path);
        for path in models
            .clone()
            .chain(imatrix.iter().chain(&report).chain(&card).chain(&plot))
        {
            guard.check_free(path)?;
            if output.exists() || !self.job.is_folder {
                atomic::check_writable(path)?;
            }
        }
        for (index, path) in models.clone().enumerate() {
            ensure!(
                !atomic::is_stream(path),
                "cannot write {}: a model must be a regular file",
                path.display()
            );
            ensure!(
                models.clone().take(index).all(|other| other != path),
                "two sizes would both be {}",
                path.display()
            );
            replace.check(path, FileKind::Model, || {
                Gguf::open(path).is_ok_and(|old| names_its_base(&old, base))
            })?;
        }
        if let Some((imatrix, card)) = imatrix.zip(card) {
            replace.check_imatrix(&imatrix, &model_id(base))?;
            replace.check(&card, FileKind::Page, || is_card_of(&card, base))?;
        }
        if let Some(plot) = plot {
            let fingerprint = &self.outline.model.fingerprint;
            replace.check(&plot, FileKind::Plot, || is_plot_of(&plot, fingerprint))?;
        }
        let model = self
            .given_report
            .as_ref()
            .map_or(&self.outline.model, |given| &given.model);
        replace.check_scores(report.as_deref(), None, model)
    }

    /// Makes the work folder, and keeps other runs from it and from the folder's files.
    pub fn start_work(&self, pipeline: &mut Pipeline) -> Result<()> {
        let folder = &self.work_folder;
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        for path in self.folder_files().iter().flatten().chain([folder]) {
            pipeline.guard.lock(path)?;
        }
        Ok(())
    }

    /// Keeps any file that was given as an input. What cannot be removed does no harm.
    pub fn remove_work(&self, pipeline: &Pipeline) {
        for file in fs::read_dir(&self.work_folder)
            .into_iter()
            .flatten()
            .flatten()
        {
            if file.file_name().to_string_lossy().starts_with("plain-") {
                let _ = fs::remove_dir_all(file.path());
            } else if pipeline.guard.check_free(&file.path()).is_ok() {
                let _ = fs::remove_file(file.path());
            }
        }
        let _ = fs::remove_dir(&self.work_folder);
    }

    /// Binds the plain files for `refine`'s job.
    pub fn sources(
        &self,
        pipeline: &mut Pipeline,
        base: Model,
        corpus: Corpus,
        plain_files: &[PathBuf],
    ) -> Result<Sources> {
        let mut quants = vec![];
        for path in plain_files {
            let model = pipeline
                .settings
                .overrides
                .bind_like(&base, Gguf::open(path)?)?;
            let pairs = TensorPair::all(&base, &model)?;
            quants.push((model, pairs));
        }
        let files: Vec<_> = quants.iter().map(|(model, _)| &model.gguf).collect();
        let outputs = Destinations::outputs(self.job.output, &files, &mut pipeline.guard)?;
        // The plan counts none of the pages that the steps so far have read.
        base.gguf.release();
        Ok(Sources {
            base,
            quants,
            corpus,
            outputs,
            tenth: Some(self.tenth.clone()),
        })
    }
}

/// Fails if a size is out of reach. A file is named after the mix that was asked for, or after its size and the
/// mix that is nearest.
fn planned_files(
    job: &Quantizing,
    outline: &Report,
    given: Option<&Report>,
    work_folder: &Path,
) -> Result<Vec<PlannedFile>> {
    let planner = Planner::for_sizes(outline, &job.policy)?;
    let stem = model_stem(&outline.model.file);
    let is_type = |word: &str| {
        ["BF16", "F16", "F32", "F8_E4M3", "FP8"]
            .iter()
            .any(|name| word.eq_ignore_ascii_case(name))
            || Mix::named(word).is_some()
    };
    let stem = stem
        .rsplit_once(['-', '.'])
        .filter(|(_, last)| is_type(last))
        .map_or(stem, |(model, _)| model);
    let plan = |target: &SizeTarget| {
        let recipe = target.plan(&planner)?;
        let bytes = recipe.limit;
        let (label, name) = match *target {
            SizeTarget::Mix(mix) => (mix, mix.name.to_owned()),
            _ => {
                let mix = Mix::nearest(outline, bytes);
                (mix, format!("{}-{}", target.name(stem), mix.name))
            }
        };
        let path = if job.is_folder {
            job.output.join(format!("{stem}-{name}.gguf"))
        } else {
            job.output.to_owned()
        };
        let probes = given.into_iter().flat_map(|report| &report.probes);
        let costs = Vec::from_iter(probes.map(|probe| probe.divergence.map(|it| it.mean)));
        let settings = (
            file_name(&path),
            bytes,
            &job.policy.text,
            job.counts_input_rounding,
            job.shard_bytes,
            costs,
        );
        let mut settings = serde_json::to_string(&settings)?;
        if let SizeTarget::Fit(machine) = target {
            settings += &format!("{machine:?}");
        }
        let plain_folder = work_folder.join(format!("plain-{:016x}", xxh3_64(settings.as_bytes())));
        let placement = recipe
            .placement
            .map(|it| describe_placement(&it, &path.to_string_lossy()));
        Ok(PlannedFile {
            placement,
            path,
            label,
            bytes,
            plain_folder,
        })
    };
    job.targets.iter().map(plan).collect()
}

/// Names the folder for unfinished work after all that decides its content.
fn work_folder(
    pipeline: &Pipeline,
    job: &Quantizing,
    base: &Gguf,
    corpus: &Corpus,
) -> Result<PathBuf> {
    let probes = format!("{} {}", job.probe_effort, job.reports.len());
    let identity = pipeline.identity(base, corpus, [("probes", probes)])?;
    let digest = xxh3_64(&serde_json::to_vec(&identity)?) as u32;
    let beside = if job.is_folder {
        job.output.join("quantize")
    } else {
        job.output.to_owned()
    };
    Ok(beside.with_added_extension(format!("work-{digest:08x}")))
}

/// The report may be of another quantization of the base, such as its Q8_0 copy.
fn given_report(job: &Quantizing, outline: &Report) -> Result<Option<Report>> {
    let Some(first) = job.reports.first() else {
        return Ok(None);
    };
    let report = Report::read_all(job.reports)?;
    let [ours, theirs] = [outline, &report].map(|report| {
        let mut tensors = Vec::from_iter(
            report
                .tensors
                .iter()
                .map(|tensor| (&tensor.name, tensor.weights())),
        );
        tensors.sort();
        tensors
    });
    ensure!(
        ours == theirs,
        "{} is the report of a model with other tensors",
        first.display()
    );
    ensure!(
        !report.probes.is_empty(),
        "{} has no sensitivities; leave out --report to measure them",
        first.display()
    );
    report.check_probes()?;
    Ok(Some(report))
}

fn output_keys(stored: &Metadata, base: &Model, calibration: &Corpus) -> Metadata {
    let mut keys = stored.without(&["split.", "quantize.", "general.alignment"]);
    let texts = calibration.names_in(0..calibration.chunks.len());
    let texts = Vec::from_iter(texts.iter().map(|name| file_name(Path::new(name))));
    let entries: usize = base.slots.iter().map(|slot| slot.tensors.len()).sum();
    keys.set("general.file_type", Value::U32(0));
    keys.set("general.quantization_version", Value::U32(2));
    keys.set("quantize.generator", NAME_AND_VERSION);
    keys.set("quantize.method", METHOD);
    keys.set(BASE_KEY, weights_fingerprint(&base.gguf).as_str());
    keys.set("quantize.imatrix.file", FOLDER_FILES[0]);
    keys.set("quantize.imatrix.dataset", texts.join(", ").as_str());
    keys.set("quantize.imatrix.entries_count", Value::U32(entries as u32));
    keys.set(
        "quantize.imatrix.chunks_count",
        Value::U32(calibration.chunks.len() as u32),
    );
    keys
}
