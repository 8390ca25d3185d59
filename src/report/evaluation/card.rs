//! The results of `evaluate` for people: the words and tables of a model card, which the page shows too.

use std::io::{self, Write};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{EvaluatedFile, EvaluationReport};
use crate::stats::{Comparison, EvaluationFigures, MeanFigures, Measured};
use crate::units::format_bytes;

/// A percentile is shown only if at least this many tokens lie beyond it.
const LEAST_TOKENS_BEYOND: usize = 10;
const ESCAPED_IN_LINKS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// Cells of plain text. The first column names a file.
pub struct Table {
    pub headings: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

/// A column's heading, and its cell for a file that has one.
type Column<'a> = (&'static str, &'a dyn Fn(&EvaluatedFile) -> Option<String>);

impl Table {
    /// Leaves out each column in which no file has a cell.
    fn new(files: &[&EvaluatedFile], columns: &[Column]) -> Self {
        let mut columns = columns.to_vec();
        columns.retain(|(_, cell)| files.iter().any(|file| cell(file).is_some()));
        let row = |file: &&EvaluatedFile| {
            let cells = columns.iter().map(|(_, cell)| cell(file));
            cells.map(|cell| cell.unwrap_or("-".into())).collect()
        };
        Self {
            headings: columns.iter().map(|&(heading, _)| heading).collect(),
            rows: files.iter().map(row).collect(),
        }
    }

    fn write_markdown(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "| {} |", self.headings.join(" | "))?;
        writeln!(out, "|---|{}", "--:|".repeat(self.headings.len() - 1))?;
        for row in &self.rows {
            let cells = Vec::from_iter(row.iter().map(|cell| as_markdown(cell)));
            writeln!(out, "| {} |", cells.join(" | "))?;
        }
        writeln!(out)
    }
}

impl EvaluationReport {
    /// Prints the card. `making` says how the files were made, and `plot` is the name of an image beside the card.
    pub fn write_markdown(
        &self,
        making: Option<&str>,
        plot: Option<&str>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        writeln!(out, "# {}\n", as_markdown(&self.model_name))?;
        self.short_table(None).write_markdown(out)?;
        for paragraph in [self.method()].into_iter().chain(self.caveats()) {
            writeln!(out, "{}\n", as_markdown(&paragraph))?;
        }
        if let Some(name) = plot {
            let link = utf8_percent_encode(name, ESCAPED_IN_LINKS);
            writeln!(out, "![KL divergence against file size]({link})\n")?;
        }
        writeln!(out, "<details>\n<summary>All figures</summary>\n")?;
        if let Some(making) = making {
            writeln!(out, "{making}\n")?;
        }
        for (caption, table) in self.further_tables() {
            writeln!(out, "{}\n", as_markdown(&caption))?;
            table.write_markdown(out)?;
        }
        writeln!(out, "</details>")
    }

    /// Lists the quantized files by rising size.
    pub(in crate::report) fn by_size(&self) -> Vec<&EvaluatedFile> {
        let mut files = Vec::from_iter(&self.files[1..]);
        files.sort_by_key(|file| file.bytes);
        files
    }

    /// The same, but each reference follows the files that are compared with it.
    fn in_groups(&self) -> Vec<&EvaluatedFile> {
        let mut files = self.by_size();
        files.sort_by_key(|file| {
            (
                self.reference_of(file).unwrap_or(file).bytes,
                file.is_reference,
            )
        });
        files
    }

    /// The main figures, on these chunks or on all.
    pub(in crate::report) fn short_table(&self, chunks: Option<&[usize]>) -> Table {
        let means = |file: &EvaluatedFile| -> MeanFigures { file.weights_only.means(chunks) };
        let columns: [Column; 5] = [
            ("File", &|file| Some(file.name.clone())),
            ("Size", &|file| Some(format_bytes(file.bytes))),
            ("KL divergence", &|file| {
                Some(with_error(means(file).kl_divergence, 4))
            }),
            ("Ratio", &|file| match file.is_reference {
                true => Some("reference".into()),
                false => ratio(self.comparison(file, chunks)),
            }),
            ("Same top token", &|file| {
                Some(percent(means(file).same_top_token.mean, 1))
            }),
        ];
        Table::new(&self.in_groups(), &columns)
    }

    /// The full table, and a short one for each of several texts, each with its caption.
    pub(in crate::report) fn further_tables(&self) -> Vec<(String, Table)> {
        let caption = "KLD is the KL divergence, and Δp the change in the right token's probability. Figures are of the \
                       weights alone, unless they say that activations are rounded to 8 bits, as llama.cpp does on a CPU.";
        let mut tables = vec![(caption.into(), self.full_table())];
        let texts = self.scored_texts();
        for &(name, chunks) in texts.iter().filter(|_| texts.len() > 1) {
            let tokens = self.base().weights_only.tokens(Some(chunks));
            let caption = format!("On {tokens} tokens of {name}:");
            tables.push((caption, self.short_table(Some(chunks))));
        }
        tables
    }

    fn full_table(&self) -> Table {
        let compared = |file: &EvaluatedFile| -> Option<EvaluationFigures> {
            (!self.is_base(file)).then_some(file.weights_only.figures)
        };
        let tokens = self.base().weights_only.tokens(None);
        let percentile = |value: f64, one_in: usize| {
            (tokens >= LEAST_TOKENS_BEYOND * one_in).then(|| format!("{value:.4}"))
        };
        let columns: [Column; 16] = [
            ("File", &|file| Some(file.name.clone())),
            ("Size", &|file| Some(format_bytes(file.bytes))),
            ("BPW", &|file| Some(format!("{:.2}", file.bits_per_weight))),
            ("Perplexity", &|file| {
                Some(with_error(file.weights_only.figures.perplexity, 3))
            }),
            ("Mean KLD", &|file| {
                Some(with_error(compared(file)?.kl_divergence, 4))
            }),
            ("Mean KLD, 8-bit activations", &|file| {
                let rounded = file.with_8_bit_activations.as_ref()?;
                Some(with_error(rounded.figures.kl_divergence, 4))
            }),
            ("Reference", &|file| {
                Some(self.reference_of(file)?.name.clone())
            }),
            ("Ratio", &|file| ratio(self.comparison(file, None))),
            ("Ratio, 8-bit activations", &|file| {
                ratio(self.comparison_in_8_bits(file))
            }),
            ("Median KLD", &|file| {
                percentile(compared(file)?.kl_median, 2)
            }),
            ("99% KLD", &|file| percentile(compared(file)?.kl_99, 100)),
            ("99.9% KLD", &|file| {
                percentile(compared(file)?.kl_99_9, 1000)
            }),
            ("Max KLD", &|file| {
                Some(format!("{:.3}", compared(file)?.kl_max))
            }),
            ("Mean Δp", &|file| {
                Some(percent(compared(file)?.delta_p.mean, 2))
            }),
            ("RMS Δp", &|file| {
                Some(percent(compared(file)?.delta_p_rms, 2))
            }),
            ("Same top token", &|file| {
                Some(percent(compared(file)?.same_top_token.mean, 2))
            }),
        ];
        Table::new(&[vec![self.base()], self.in_groups()].concat(), &columns)
    }

    /// Says in two sentences how the figures were measured, and how to read them.
    pub(in crate::report) fn method(&self) -> String {
        let base = &self.base().weights_only;
        let texts = Vec::from_iter(self.scored_texts().iter().map(|&(name, _)| name));
        let part = match self.scores_answers {
            true => "the assistant's answers in",
            false => "the second halves of",
        };
        let held_out = if self.is_held_out { " held-out" } else { "" };
        let ratio = match self.has_references() {
            true => ", a ratio is to the reference file nearest in size,",
            false => ",",
        };
        format!(
            "{} measured each file's KL divergence from {} on {} tokens of {}: {part} {}{held_out} chunks of up to {} tokens. \
             Lower is better{ratio} and ± is one standard error.",
            self.generator,
            self.base().name,
            base.tokens(None),
            texts.join(", "),
            base.chunk_count(),
            self.chunk_size
        )
    }

    pub(in crate::report) fn caveats(&self) -> Vec<String> {
        let mut caveats = vec![];
        for file in &self.files[1..] {
            let name = &file.name;
            if !file.is_made_from_base {
                caveats.push(format!(
                    "{name} was not made from the base by quantizing alone."
                ));
            }
            if file.is_calibrated_on_text {
                caveats.push(format!(
                    "{name} was calibrated on a text of the same name, which may flatter it."
                ));
            }
        }
        caveats
    }
}

fn with_error(value: Measured, decimals: usize) -> String {
    format!(
        "{:.decimals$} ± {:.decimals$}",
        value.mean, value.standard_error
    )
}

/// One chunk gives no error, and a small one is not shown as none.
fn ratio(comparison: Option<Comparison>) -> Option<String> {
    let ratio = comparison?.ratio?;
    Some(match ratio.standard_error > 0.0 {
        true => format!("{:.2} ± {:.2}", ratio.mean, ratio.standard_error.max(0.01)),
        false => format!("{:.2}", ratio.mean),
    })
}

fn percent(share: f64, decimals: usize) -> String {
    format!("{:.decimals$}%", 100.0 * share)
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
