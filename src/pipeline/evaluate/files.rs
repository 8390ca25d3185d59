//! The files that are compared with the base: how they are bound, checked and named.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Evaluating;
use crate::gguf::Gguf;
use crate::jobs::{TensorPair, check_made_from, open_each_once};
use crate::model::Model;
use crate::pipeline::Pipeline;
use crate::report::EvaluatedFile;
use crate::text::Corpus;

const ROLE: &str = "a quantized file that is read";

/// The base, or a file that is compared with it.
pub struct BoundFile {
    pub model: Model,
    /// Its entry in the report, without the figures.
    pub entry: EvaluatedFile,
}

/// Gives the base and the files that can be bound, and why the others cannot.
pub fn bind_all(
    pipeline: &mut Pipeline,
    job: &Evaluating,
    base: BoundFile,
    corpus: &Corpus,
) -> Result<(Vec<BoundFile>, Vec<String>)> {
    let (mut files, mut errors) = (vec![base], vec![]);
    // The references come first, so that one stays a reference when a glob names it among the others too.
    let paths = [job.references, job.quants].concat();
    pipeline.guard.protect(&paths, ROLE);
    for (path, gguf) in open_each_once(&paths) {
        let shards = gguf.iter().flat_map(Gguf::paths);
        pipeline.guard.protect(shards, ROLE);
        match gguf.and_then(|gguf| bind(pipeline, &files[0], corpus, path, gguf)) {
            Ok(mut file) => {
                file.entry.is_reference = job.references.contains(path);
                files.push(file);
            }
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    ensure!(files.len() > 1, errors.join("; "));
    for error in &errors {
        pipeline
            .warnings
            .push(format!("{error}; the other files go on"));
    }
    let paths = Vec::from_iter(files.iter().filter_map(|file| file.entry.path.clone()));
    for (file, path) in files.iter_mut().zip(&paths) {
        file.entry.name = distinct_name(path, &paths);
    }
    Ok((files, errors))
}

/// The divergence of a fine-tune or of a file that was trained in few bits is a true figure too, so such a file
/// only draws a warning.
fn bind(
    pipeline: &mut Pipeline,
    base: &BoundFile,
    corpus: &Corpus,
    path: &Path,
    gguf: Gguf,
) -> Result<BoundFile> {
    let model = pipeline.settings.overrides.bind_like(&base.model, gguf)?;
    let mut entry = EvaluatedFile::new(path, &model.gguf)?;
    let origin = TensorPair::all(&base.model, &model)
        .and_then(|pairs| check_made_from(&base.model.gguf, &model.gguf, &pairs));
    entry.is_made_from_base = origin.is_ok();
    match origin {
        Ok(direction) => direction.check(&base.model.gguf, &model.gguf)?,
        Err(cause) => pipeline.warnings.push(format!(
            "{} was not made from {}, so its figures hold more than the cost of quantizing: {cause:#}",
            path.display(),
            base.entry.typed_name()
        )),
    }
    if let Some(name) = shared_text(&model.gguf, corpus) {
        entry.is_calibrated_on_text = true;
        pipeline.warnings.push(format!(
            "{} was calibrated on {name}; judged on the same text, it looks better than it is",
            path.display()
        ));
    }
    Ok(BoundFile { model, entry })
}

/// Finds a text that has the name of one that the file was calibrated on. Quantizers store nothing else of it.
fn shared_text<'a>(gguf: &Gguf, corpus: &'a Corpus) -> Option<&'a str> {
    // `llama-quantize` stores a path, which may be from any system.
    fn names_in(list: &str) -> impl Iterator<Item = &str> {
        let paths = list.split(", ").flat_map(|part| part.split(" + "));
        paths.filter_map(|path| path.rsplit(['/', '\\']).find(|part| !part.is_empty()))
    }
    let calibrated = gguf.metadata.str("quantize.imatrix.dataset").ok()??;
    let mut judging = corpus.portions.iter().flat_map(|it| names_in(&it.name));
    judging.find(|&name| names_in(calibrated).any(|other| other == name))
}

/// Names a file with few of its folders, which may be private. The files of one folder get the same ones.
fn distinct_name(path: &Path, all: &[PathBuf]) -> String {
    let neighbours = all.iter().filter(|other| other.parent() == path.parent());
    let parts = neighbours.map(|other| distinct_parts(other, all)).max();
    last_parts(path, parts.unwrap_or(1))
        .to_string_lossy()
        .into_owned()
}

/// Counts the parts in the shortest end of a path that none of the others has.
fn distinct_parts(path: &Path, all: &[PathBuf]) -> usize {
    let whole = path.components().count();
    let is_distinct = |&count: &usize| {
        let end = last_parts(path, count);
        all.iter()
            .all(|other| other == path || !other.ends_with(&end))
    };
    (1..whole).find(is_distinct).unwrap_or(whole)
}

fn last_parts(path: &Path, count: usize) -> PathBuf {
    let skipped = path.components().count().saturating_sub(count);
    path.components().skip(skipped).collect()
}
