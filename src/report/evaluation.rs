//! The results of `evaluate`, as a plain table, Markdown or JSON. `--json` prints these types as
//! they are, so released fields keep their names and meanings.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::format::{or_dash, table};
use crate::gguf::Gguf;
use crate::stats::{Evaluation, EvaluationFigures, Measured};
use crate::units::format_bytes;

#[derive(Serialize)]
pub struct EvaluationReport {
    pub generator: String,
    /// The names of the texts and data sets.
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
    /// The path as it was typed. It may be private, so it is not published.
    #[serde(skip)]
    pub path: PathBuf,
    /// The file's name, with only as many folders as tell it from the others.
    pub name: String,
    /// False if its weights are further from the base's than its types explain.
    pub is_made_from_base: bool,
    pub bytes: u64,
    pub bits_per_weight: f64,
    pub weights_only: EvaluationFigures,
    /// `None` for the base, and with `--weights-only`.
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
            bits_per_weight: gguf.bits_per_weight(),
            weights_only: exact.figures(),
            with_8_bit_activations: rounded.map(Evaluation::figures),
        }
    }

    /// Returns a note if this file has the better weights, but is worse with 8-bit activations by
    /// more than a standard error.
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
            notes.extend(self.files.iter().filter_map(|it| file.note_on_order(it)));
        }
        notes
    }

    /// Prints the plain table.
    pub fn write_table(&self, out: &mut dyn Write) -> io::Result<()> {
        let headings = [
            "Bytes",
            "BPW",
            "Perplexity",
            "KL divergence",
            "Same top token %",
            "File",
        ];
        let rows = self.files.iter().enumerate().map(|(index, file)| {
            let compared = |value: Measured, factor: f64, decimals: usize| {
                let (mean, error) = (factor * value.mean, factor * value.standard_error);
                or_dash((index > 0).then(|| format!("{mean:.decimals$} +/- {error:.decimals$}")))
            };
            let figures = &file.weights_only;
            let (perplexity, error) = (figures.perplexity.mean, figures.perplexity.standard_error);
            [
                file.bytes.to_string(),
                format!("{:.3}", file.bits_per_weight),
                format!("{perplexity:.4} +/- {error:.5}"),
                compared(figures.kl_divergence, 1.0, 6),
                compared(figures.same_top_token, 100.0, 3),
                file.path.display().to_string(),
            ]
        });
        writeln!(out, "{}", table(headings, &[5], rows))
    }

    /// Prints the full table, for a model card.
    pub fn write_markdown(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "| {} |", CARD_HEADINGS.join(" | "))?;
        writeln!(out, "|---|{}", "--:|".repeat(CARD_HEADINGS.len() - 1))?;
        for row in self.card_rows() {
            writeln!(out, "| {} |", row.map(|it| as_markdown(&it)).join(" | "))?;
        }
        writeln!(out, "\n{}", as_markdown(&method(self)))
    }

    /// The cells of the full table, as plain text.
    pub(super) fn card_rows(&self) -> Vec<[String; 13]> {
        let mut rows: Vec<_> = self.files.iter().map(cells).collect();
        // The cells after the perplexity would compare the base with itself.
        rows[0][4..].fill("-".into());
        rows
    }
}

pub(super) const CARD_HEADINGS: [&str; 13] = [
    "File",
    "Size",
    "BPW",
    "Perplexity",
    "Mean KLD",
    "Mean KLD, 8-bit activations",
    "Median KLD",
    "99% KLD",
    "99.9% KLD",
    "Max KLD",
    "Mean Δp",
    "RMS Δp",
    "Same top token",
];

fn cells(file: &EvaluatedFile) -> [String; 13] {
    let with_error = |value: Measured| format!("{:.4} ± {:.4}", value.mean, value.standard_error);
    let percent = |share: f64| format!("{:.2}%", 100.0 * share);
    let figures = &file.weights_only;
    let rounded = file.with_8_bit_activations;
    [
        file.name.clone(),
        format_bytes(file.bytes),
        format!("{:.2}", file.bits_per_weight),
        format!("{:.3}", figures.perplexity.mean),
        with_error(figures.kl_divergence),
        or_dash(rounded.map(|figures| with_error(figures.kl_divergence))),
        format!("{:.4}", figures.kl_median),
        format!("{:.3}", figures.kl_99),
        format!("{:.3}", figures.kl_99_9),
        format!("{:.3}", figures.kl_max),
        percent(figures.delta_p.mean),
        percent(figures.delta_p_rms),
        percent(figures.same_top_token.mean),
    ]
}

/// Says how the figures were measured, and what they mean.
pub(super) fn method(report: &EvaluationReport) -> String {
    let mut text = format!(
        "Measured by {} on {} tokens of {}, the second halves of {} chunks of up to {} tokens. KLD is the KL divergence \
         from the first file, and Δp the change in the right token's probability. All figures are of the weights \
         alone, except the one with activations rounded to 8 bits, as llama.cpp does on a CPU.",
        report.generator,
        report.scored_tokens,
        report.texts.join(", "),
        report.chunks,
        report.chunk_size
    );
    for file in report.files.iter().filter(|file| !file.is_made_from_base) {
        let name = &file.name;
        text += &format!(" {name} was not made from the first file by quantizing alone.");
    }
    text
}

/// Escapes Markdown. An underscore inside a word, as in Q4_K_M, needs no escape.
fn as_markdown(text: &str) -> String {
    let characters: Vec<char> = text.chars().collect();
    let is_in_word = |index: usize| characters.get(index).is_some_and(|c| c.is_alphanumeric());
    let mut markdown = String::new();
    for (index, &character) in characters.iter().enumerate() {
        let is_markup = match character {
            '_' => !(index > 0 && is_in_word(index - 1) && is_in_word(index + 1)),
            _ => r"\`*[]<>|&~$".contains(character),
        };
        if is_markup {
            markdown.push('\\');
        }
        markdown.push(character);
    }
    markdown.replace(char::is_control, "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text() {
        assert_eq!(as_markdown("m-Q4_K_M.gguf"), "m-Q4_K_M.gguf");
        assert_eq!(
            as_markdown("_a_|<b>[c](d)*\n"),
            "\\_a\\_\\|\\<b\\>\\[c\\](d)\\*\u{fffd}"
        );
    }
}
