//! The table of `evaluate`.

use std::io::{self, Write};
use std::path::Path;

use crate::gguf::{DEFAULT_ALIGNMENT, Gguf};
use crate::jobs::Evaluation;
use crate::stats::Perplexity;

/// Prints one row for each file, the base first.
pub fn write_evaluations<'a>(
    rows: impl Iterator<Item = (&'a Path, &'a Gguf, &'a Evaluation)>,
    out: &mut dyn Write,
) -> io::Result<()> {
    writeln!(
        out,
        "{:>14} {:>6} {:>23} {:>22} {:>18}  File",
        "Bytes", "BPW", "Perplexity", "KL divergence", "Same top token %"
    )?;
    for (index, (path, gguf, result)) in rows.enumerate() {
        let bytes = gguf.file_bytes();
        let bits = bits_per_weight(gguf);
        let perplexity = Perplexity::from_loss(&result.loss.estimate().unwrap_or_default());
        let perplexity = format!(
            "{:.4} +/- {:.5}",
            perplexity.value, perplexity.standard_error
        );
        let [divergence, agreement] = if index == 0 {
            ["-".into(), "-".into()]
        } else {
            comparisons(result)
        };
        let path = path.display();
        writeln!(
            out,
            "{bytes:>14} {bits:>6.3} {perplexity:>23} {divergence:>22} {agreement:>18}  {path}"
        )?;
    }
    Ok(())
}

fn comparisons(result: &Evaluation) -> [String; 2] {
    let divergence = result.divergence.estimate().unwrap_or_default();
    let agreement = result.agreement.estimate().unwrap_or_default();
    [
        format!(
            "{:.6} +/- {:.6}",
            divergence.mean.max(0.0),
            divergence.standard_error
        ),
        format!(
            "{:.3} +/- {:.3}",
            100.0 * agreement.mean,
            100.0 * agreement.standard_error
        ),
    ]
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
