//! The full table of `evaluate`, for a model card.

use std::io::{self, Write};

use super::findings::{EvaluatedFile, EvaluationReport};
use crate::stats::Measured;
use crate::units::format_bytes;

const HEADINGS: [&str; 13] = [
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
/// The base has only this many cells, since it is not compared with itself.
const CELLS_OF_BASE: usize = 4;

/// The cells are plain text.
pub struct CardTable {
    pub headings: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl CardTable {
    pub fn of(report: &EvaluationReport) -> Self {
        let mut rows: Vec<_> = report.files.iter().map(cells).collect();
        rows[0][CELLS_OF_BASE..].fill("-".into());
        Self {
            headings: HEADINGS.map(str::to_owned).into(),
            rows,
        }
    }
}

fn cells(file: &EvaluatedFile) -> Vec<String> {
    let with_error = |value: Measured| format!("{:.4} ± {:.4}", value.mean, value.standard_error);
    let percent = |share: f64| format!("{:.2}%", 100.0 * share);
    let figures = &file.weights_only;
    let rounded = file.with_8_bit_activations;
    vec![
        file.name.clone(),
        format_bytes(file.bytes),
        format!("{:.2}", file.bits_per_weight),
        format!("{:.3}", figures.perplexity.mean),
        with_error(figures.kl_divergence),
        rounded.map_or("-".into(), |figures| with_error(figures.kl_divergence)),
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
pub fn method(report: &EvaluationReport) -> String {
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
        text += &format!(
            " {} was not made from the first file by quantizing alone.",
            file.name
        );
    }
    text
}

impl EvaluationReport {
    pub fn write_markdown(&self, out: &mut dyn Write) -> io::Result<()> {
        let table = CardTable::of(self);
        let line = |cells: &[String]| {
            let escaped: Vec<_> = cells.iter().map(|cell| as_markdown(cell)).collect();
            format!("| {} |", escaped.join(" | "))
        };
        writeln!(out, "{}", line(&table.headings))?;
        writeln!(out, "|---|{}", "--:|".repeat(table.headings.len() - 1))?;
        for row in &table.rows {
            writeln!(out, "{}", line(row))?;
        }
        writeln!(out, "\n{}", as_markdown(&method(self)))
    }
}

/// Keeps a name from becoming markup. An underscore inside a word, as in Q4_K_M, is none.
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
        markdown.push(if character.is_control() {
            char::REPLACEMENT_CHARACTER
        } else {
            character
        });
    }
    markdown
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
