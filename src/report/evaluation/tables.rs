//! The results of `evaluate` for scripts: plain tables, and JSON, whose released fields keep their names and meanings.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::{Value, json};

use super::{EvaluatedFile, EvaluationReport};
use crate::imatrix::printable;
use crate::report::format::{or_dash, table};
use crate::stats::Measured;

impl EvaluationReport {
    pub fn write_json(&self, out: &mut dyn Write) -> Result<()> {
        let base = &self.base().weights_only;
        let json = json!({
            "generator": self.generator,
            "texts": Vec::from_iter(self.scored_texts().iter().map(|(name, _)| name)),
            "chunk_size": self.chunk_size,
            "chunks": base.chunk_count(),
            "scored_tokens": base.tokens(None),
            "score": if self.scores_answers { "assistant" } else { "second-half" },
            "files": Vec::from_iter(self.files.iter().map(|file| self.json_of(file))),
        });
        serde_json::to_writer_pretty(&mut *out, &json)?;
        Ok(writeln!(out)?)
    }

    fn json_of(&self, file: &EvaluatedFile) -> Value {
        let of_text = |(name, chunks): (&str, &[usize])| {
            json!({
                "name": name,
                "scored_tokens": file.weights_only.tokens(Some(chunks)),
                "weights_only": file.weights_only.means(Some(chunks)),
                "against": self.comparison(file, Some(chunks)),
            })
        };
        let against = |reference: &EvaluatedFile| {
            json!({
                "name": reference.name,
                "weights_only": self.comparison(file, None),
                "with_8_bit_activations": self.comparison_in_8_bits(file),
            })
        };
        json!({
            "name": file.name,
            "is_reference": file.is_reference,
            "is_made_from_base": file.is_made_from_base,
            "bytes": file.bytes,
            "bits_per_weight": file.bits_per_weight,
            "weights_only": file.weights_only.figures,
            "with_8_bit_activations": file.with_8_bit_activations.as_ref().map(|run| run.figures),
            "against": self.reference_of(file).map(against),
            "by_text": Vec::from_iter(self.scored_texts().into_iter().map(of_text)),
        })
    }

    /// Prints the pooled figures, and then those of each text if there are several.
    pub fn write_table(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_table_of(None, out)?;
        let texts = self.scored_texts();
        for &(name, chunks) in texts.iter().filter(|_| texts.len() > 1) {
            writeln!(out, "\nOn {}:", printable(name))?;
            self.write_table_of(Some(chunks), out)?;
        }
        Ok(())
    }

    fn write_table_of(&self, chunks: Option<&[usize]>, out: &mut dyn Write) -> io::Result<()> {
        let with_error = |value: Measured, factor: f64, decimals: usize| {
            let (mean, error) = (factor * value.mean, factor * value.standard_error);
            format!("{mean:.decimals$} +/- {error:.decimals$}")
        };
        let rows = self.files.iter().map(|file| {
            let means = file.weights_only.means(chunks);
            let compared = |cell: String| or_dash((!self.is_base(file)).then_some(cell));
            let (perplexity, error) = (means.perplexity.mean, means.perplexity.standard_error);
            [
                file.bytes.to_string(),
                format!("{:.3}", file.bits_per_weight),
                format!("{perplexity:.4} +/- {error:.5}"),
                compared(with_error(means.kl_divergence, 1.0, 6)),
                compared(with_error(means.same_top_token, 100.0, 3)),
                file.typed_name(),
            ]
        });
        let headings = [
            "Bytes",
            "BPW",
            "Perplexity",
            "KL divergence",
            "Same top token %",
            "File",
        ];
        writeln!(out, "{}", table(headings, &[5], rows))?;

        let compared = |file: &EvaluatedFile| {
            let reference = self.reference_of(file)?;
            let comparison = self.comparison(file, chunks)?;
            let growth = file.bytes as f64 / reference.bytes as f64 - 1.0;
            Some([
                or_dash(comparison.ratio.map(|ratio| with_error(ratio, 1.0, 3))),
                with_error(comparison.difference, 1.0, 6),
                format!("{:+.1}%", 100.0 * growth),
                file.typed_name(),
                reference.typed_name(),
            ])
        };
        let rows = Vec::from_iter(self.files.iter().filter_map(compared));
        if !rows.is_empty() {
            let headings = ["KL ratio", "KL difference", "Size", "File", "Against"];
            writeln!(out, "\n{}", table(headings, &[3, 4], rows))?;
        }
        Ok(())
    }
}
