//! The plain table of `evaluate`, which scripts read.

use std::io::{self, Write};

use super::findings::EvaluationReport;
use crate::imatrix::printable;
use crate::stats::Measured;

impl EvaluationReport {
    pub fn write_table(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "{:>14} {:>6} {:>23} {:>22} {:>18}  File",
            "Bytes", "BPW", "Perplexity", "KL divergence", "Same top token %"
        )?;
        for (index, file) in self.files.iter().enumerate() {
            let figures = &file.weights_only;
            let Measured {
                mean,
                standard_error,
            } = figures.perplexity;
            let perplexity = format!("{mean:.4} +/- {standard_error:.5}");
            let [divergence, agreement] = match index {
                0 => ["-".into(), "-".into()],
                _ => [
                    with_error(figures.kl_divergence, 1.0, 6),
                    with_error(figures.same_top_token, 100.0, 3),
                ],
            };
            writeln!(
                out,
                "{:>14} {:>6.3} {perplexity:>23} {divergence:>22} {agreement:>18}  {}",
                file.bytes,
                file.bits_per_weight,
                printable(file.path.display())
            )?;
        }
        Ok(())
    }
}

fn with_error(value: Measured, factor: f64, decimals: usize) -> String {
    format!(
        "{:.decimals$} +/- {:.decimals$}",
        factor * value.mean,
        factor * value.standard_error
    )
}
