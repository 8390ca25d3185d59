//! The results of `evaluate`. `--json` prints them as they are, so released fields keep their names and meanings.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use crate::gguf::{DEFAULT_ALIGNMENT, Gguf};
use crate::stats::{Evaluation, EvaluationFigures};

#[derive(Serialize)]
pub struct EvaluationReport {
    pub generator: String,
    /// These are the names of the texts and data sets.
    pub texts: Vec<String>,
    pub chunk_size: usize,
    pub chunks: usize,
    pub scored_tokens: usize,
    #[serde(skip)]
    pub base_fingerprint: String,
    /// The base comes first.
    pub files: Vec<EvaluatedFile>,
}

#[derive(Serialize)]
pub struct EvaluatedFile {
    /// This is the path as it was typed, which is not for publishing.
    #[serde(skip)]
    pub path: PathBuf,
    /// This has only as many folders as tell it from the other files.
    pub name: String,
    /// False if its weights are further from the base's than its types explain.
    pub is_made_from_base: bool,
    pub bytes: u64,
    pub bits_per_weight: f64,
    pub weights_only: EvaluationFigures,
    /// The base has none, and with `--weights-only` no file has.
    pub with_8_bit_activations: Option<EvaluationFigures>,
}

impl EvaluatedFile {
    /// `rounded` is the evaluation with 8-bit activations.
    pub fn new(
        path: PathBuf,
        name: String,
        is_made_from_base: bool,
        gguf: &Gguf,
        exact: &Evaluation,
        rounded: Option<&Evaluation>,
    ) -> Self {
        Self {
            path,
            name,
            is_made_from_base,
            bytes: gguf.file_bytes(),
            bits_per_weight: bits_per_weight(gguf),
            weights_only: exact.figures(),
            with_8_bit_activations: rounded.map(Evaluation::figures),
        }
    }

    /// Says so if this file has the better weights, but llama.cpp would find the other one clearly better.
    fn note_on_order(&self, other: &Self) -> Option<String> {
        let ours = self.with_8_bit_activations?.kl_divergence;
        let theirs = other.with_8_bit_activations?.kl_divergence;
        let is_reversed = self.weights_only.kl_divergence.mean
            < other.weights_only.kl_divergence.mean
            && ours.mean - theirs.mean > theirs.standard_error;
        is_reversed.then(|| {
            format!(
                "{} has better weights than {}, but the order is reversed when activations are rounded to 8 bits, \
                 as llama.cpp does on a CPU: their KL divergences are then {:.4} and {:.4}",
                self.path.display(),
                other.path.display(),
                ours.mean,
                theirs.mean
            )
        })
    }
}

impl EvaluationReport {
    pub fn write_json(&self, out: &mut dyn Write) -> Result<()> {
        serde_json::to_writer_pretty(&mut *out, self)?;
        Ok(writeln!(out)?)
    }

    /// Names each pair of files that the two figures put in different orders.
    pub fn notes_on_order(&self) -> Vec<String> {
        let mut notes = vec![];
        for file in &self.files {
            notes.extend(
                self.files
                    .iter()
                    .filter_map(|other| file.note_on_order(other)),
            );
        }
        notes
    }
}

/// As in `recipe` and llama.cpp, the header does not count.
fn bits_per_weight(gguf: &Gguf) -> f64 {
    let mut weights = 0;
    let mut padded_bytes = 0;
    for tensor in gguf.tensors() {
        weights += tensor.shape.iter().product::<usize>();
        padded_bytes += tensor
            .data
            .bytes()
            .len()
            .next_multiple_of(DEFAULT_ALIGNMENT);
    }
    8.0 * padded_bytes as f64 / weights as f64
}
