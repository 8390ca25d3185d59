//! The two tables of `--show-statistics`, exactly as llama.cpp prints them.

use std::io::{self, Write};
use std::path::Path;

use crate::imatrix::{LayerAverages, Statistics, layer_averages};

const TENSOR_HEADINGS: &str = " Layer\t       Tensor\t          Σ(Act²)\t  Min\t            Max\t           μ\t   σ\t \
    % Active\tN\t   Entropy\tE (norm)\tZD\t  CosSim";
const LAYER_HEADINGS: &str = "  Layer\t     μΣ(Act²)\t      μZD\tμCosSim";

/// Prints the `rows` of the file at `path`. Bad entries are marked, and left out of the second
/// table.
pub fn write_imatrix_statistics(
    path: &Path,
    mut rows: Vec<Statistics>,
    out: &mut dyn Write,
) -> io::Result<()> {
    rows.sort_by(|a, b| a.kind.cmp(b.kind).then(b.total.total_cmp(&a.total)));
    writeln!(
        out,
        "\nComputing statistics for {} ({} tensors)",
        path.display(),
        rows.len()
    )?;
    writeln!(out, "\n{TENSOR_HEADINGS}\n{}", "=".repeat(169))?;
    for row in &rows {
        write_tensor_row(row, out)?;
    }

    let layers = layer_averages(&rows);
    writeln!(
        out,
        "\nComputing weighted average statistics per layer ({} layers)",
        layers.len()
    )?;
    writeln!(out, "\n{LAYER_HEADINGS}\n{}", "=".repeat(48))?;
    for (layer, LayerAverages { total, zd, cosine }) in layers {
        let zd = 100.0 * zd;
        writeln!(out, "{layer:5}\t{total:14.2}\t{zd:10.4}%\t{cosine:6.4}")?;
    }
    writeln!(out)
}

fn write_tensor_row(row: &Statistics, out: &mut dyn Write) -> io::Result<()> {
    let &Statistics {
        kind,
        total,
        min,
        max,
        mean,
        deviation,
        len,
        entropy,
        cosine,
        ..
    } = row;
    let layer = row.layer.map_or("-".into(), |layer| layer.to_string());
    let active = 100.0 * row.active;
    let evenness = 100.0 * row.normalised_entropy();
    let zd = 100.0 * row.zd;
    let mark = match row.defect {
        Some(defect) => format!("\tBAD: holds {defect}"),
        None => String::new(),
    };
    writeln!(
        out,
        "{layer:>5}\t{kind:<20}\t{total:10.2}\t{min:8.4}\t{max:11.4}\t{mean:6.2}\t{deviation:6.2}\t\
         {active:8.2}%\t{len:6}\t{entropy:10.4}\t{evenness:6.2}%\t{zd:10.2}%\t{cosine:8.4}{mark}"
    )
}
