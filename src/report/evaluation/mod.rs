//! The results of `evaluate`, and the file in which `--results` keeps them.

mod card;
mod tables;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub(super) use self::card::Table;
use crate::engine::Identity;
use crate::gguf::Gguf;
use crate::imatrix::model_fingerprint;
use crate::recipe::model_stem;
use crate::stats::{Comparison, RunResult};
use crate::text::{Corpus, Portion};
use crate::{atomic, foreign};

const RESULTS_VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 30;

/// Results files have these fields under these names.
#[derive(Serialize, Deserialize)]
pub struct EvaluationReport {
    results_version: u64,
    pub generator: String,
    pub model_name: String,
    /// The settings that decide the figures, which further files must share.
    pub identity: Identity,
    pub chunk_size: usize,
    /// Whether only the assistant's answers are scored, in place of the second half of each chunk.
    pub scores_answers: bool,
    /// Whether `quantize` has kept the chunks from all of its choices.
    #[serde(skip)]
    pub is_held_out: bool,
    /// Each text's or data set's name, with the positions of its chunks.
    pub texts: Vec<(String, Vec<usize>)>,
    /// The base comes first.
    pub files: Vec<EvaluatedFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct EvaluatedFile {
    /// The path as it was typed for this run. It may be private, so it is neither kept nor published.
    #[serde(skip)]
    pub path: Option<PathBuf>,
    /// A digest of the full path, by which a file that was made again replaces its earlier figures.
    place: u64,
    pub fingerprint: String,
    /// The file's name, with only as many folders as tell it from the others.
    pub name: String,
    /// Whether it was named by `--against`.
    pub is_reference: bool,
    /// False if its weights are further from the base's than its types explain.
    pub is_made_from_base: bool,
    /// Whether its keys name one of the judging texts as its calibration text.
    pub is_calibrated_on_text: bool,
    pub bytes: u64,
    pub bits_per_weight: f64,
    pub weights_only: RunResult,
    /// `None` for the base, and with `--weights-only`.
    pub with_8_bit_activations: Option<RunResult>,
}

impl EvaluatedFile {
    /// Makes one that has no figures yet, and is named without any folder.
    pub fn new(path: &Path, gguf: &Gguf) -> Result<Self> {
        let place = atomic::resolved(path).into_os_string();
        let name = path.file_name().unwrap_or_default();
        Ok(Self {
            path: Some(path.to_owned()),
            place: xxhash_rust::xxh3::xxh3_64(place.as_encoded_bytes()),
            fingerprint: model_fingerprint(gguf)?,
            name: name.to_string_lossy().into_owned(),
            is_reference: false,
            is_made_from_base: true,
            is_calibrated_on_text: false,
            bytes: gguf.file_bytes(),
            bits_per_weight: gguf.bits_per_weight(),
            weights_only: RunResult::default(),
            with_8_bit_activations: None,
        })
    }

    pub fn with(self, weights_only: RunResult, with_8_bit_activations: Option<RunResult>) -> Self {
        Self {
            weights_only,
            with_8_bit_activations,
            ..self
        }
    }

    /// Its name for the user's own eyes.
    pub fn typed_name(&self) -> String {
        match &self.path {
            Some(path) => path.display().to_string(),
            None => self.name.clone(),
        }
    }

    /// Returns a note if this file has the better weights, but is worse with 8-bit activations by
    /// more than a standard error.
    fn note_on_order(&self, other: &Self) -> Option<String> {
        let ours = self.with_8_bit_activations.as_ref()?.figures.kl_divergence;
        let theirs = other.with_8_bit_activations.as_ref()?.figures.kl_divergence;
        let is_reversed = self.weights_only.figures.kl_divergence.mean
            < other.weights_only.figures.kl_divergence.mean
            && ours.mean - theirs.mean > theirs.standard_error;
        is_reversed.then(|| {
            format!(
                "{} has better weights than {}, but the order is reversed when activations are rounded to 8 bits, \
                 as llama.cpp does on a CPU: their KL divergences are then {:.4} and {:.4}",
                self.typed_name(),
                other.typed_name(),
                ours.mean,
                theirs.mean
            )
        })
    }
}

impl EvaluationReport {
    /// Makes one that has only its base.
    pub fn new(generator: &str, base: EvaluatedFile, gguf: &Gguf, corpus: &Corpus) -> Self {
        let stored_name = gguf.metadata.str("general.name").ok().flatten();
        let name = stored_name.filter(|name| !name.trim().is_empty());
        let text = |portion: &Portion| (portion.name.clone(), portion.chunks.clone());
        Self {
            results_version: RESULTS_VERSION,
            generator: generator.into(),
            model_name: name.unwrap_or(model_stem(&base.name)).into(),
            identity: Identity::new(),
            chunk_size: corpus.chunk_size,
            scores_answers: false,
            is_held_out: false,
            texts: corpus.portions.iter().map(text).collect(),
            files: vec![base],
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            results_version: u64,
        }
        let read = || {
            let bytes = foreign::read_start(path, MAX_FILE_BYTES)?;
            let json = crate::text::decode(&bytes, true)?.bytes;
            let Versioned { results_version } = serde_json::from_slice(&json)
                .context("it is not a whole file written by --results")?;
            ensure!(
                results_version <= RESULTS_VERSION,
                "it has version {results_version}, and this program reads up to {RESULTS_VERSION}: update lim-imatrix"
            );
            let report: Self = serde_json::from_slice(&json).context("it is damaged")?;
            ensure!(report.files.len() > 1, "it holds no quantized file");
            Ok(report)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn write_results(&self, out: &mut dyn Write) -> Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        Ok(writeln!(out)?)
    }

    /// Adds a file in place of its kept figures, and of those of a file that it has replaced on disk.
    pub fn add(&mut self, mut file: EvaluatedFile) {
        let mut others = self.files.split_off(1);
        let is_same = |old: &EvaluatedFile| {
            old.path.is_none() && (old.place == file.place || old.fingerprint == file.fingerprint)
        };
        others.retain(|old| !is_same(old));
        let name = file.name.clone();
        for number in 2.. {
            if others.iter().all(|other| other.name != file.name) {
                break;
            }
            file.name = format!("{name} ({number})");
        }
        others.push(file);
        others.sort_by_key(|file| file.is_reference);
        self.files.extend(others);
    }

    pub fn base(&self) -> &EvaluatedFile {
        &self.files[0]
    }

    /// Names each pair of files that the two figures put in different orders.
    pub fn notes_on_order(&self) -> Vec<String> {
        let mut notes = vec![];
        for file in &self.files {
            notes.extend(self.files.iter().filter_map(|it| file.note_on_order(it)));
        }
        notes
    }

    /// Lists the texts that have scored tokens.
    fn scored_texts(&self) -> Vec<(&str, &[usize])> {
        let base = &self.base().weights_only;
        let texts = self.texts.iter().map(|(name, chunks)| (&**name, &**chunks));
        texts
            .filter(|(_, chunks)| base.tokens(Some(chunks)) > 0)
            .collect()
    }

    pub(super) fn has_references(&self) -> bool {
        self.files.iter().any(|file| file.is_reference)
    }

    /// Finds the reference nearest in size, for a file that is neither one nor the base.
    fn reference_of(&self, file: &EvaluatedFile) -> Option<&EvaluatedFile> {
        let references = self.files.iter().filter(|other| other.is_reference);
        let nearest = references.min_by_key(|other| other.bytes.abs_diff(file.bytes));
        nearest.filter(|_| !file.is_reference && !self.is_base(file))
    }

    fn is_base(&self, file: &EvaluatedFile) -> bool {
        std::ptr::eq(file, self.base())
    }

    /// Compares a file's weights with its reference's, on these chunks or on all.
    fn comparison(&self, file: &EvaluatedFile, chunks: Option<&[usize]>) -> Option<Comparison> {
        let theirs = &self.reference_of(file)?.weights_only;
        file.weights_only.compare(theirs, chunks)
    }

    fn comparison_in_8_bits(&self, file: &EvaluatedFile) -> Option<Comparison> {
        let theirs = self.reference_of(file)?.with_8_bit_activations.as_ref()?;
        file.with_8_bit_activations.as_ref()?.compare(theirs, None)
    }
}
