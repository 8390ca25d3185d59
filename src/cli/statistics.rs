//! `--show-statistics`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::imatrix::{Format, Imatrix, Statistics, abridged};

const TENSOR_HEADINGS: &str = " Layer\t       Tensor\t          Σ(Act²)\t  Min\t            Max\t           μ\t   σ\t \
    % Active\tN\t   Entropy\tE (norm)\tZD\t  CosSim";
const LAYER_HEADINGS: &str = "  Layer\t     μΣ(Act²)\t      μZD\tμCosSim";

/// Prints llama.cpp's two tables, and returns warnings. Bad entries are marked, and left out of the second table.
pub fn show_statistics(
    path: &Path,
    chunk_size_of_dat: u32,
    out: &mut dyn Write,
) -> Result<Vec<String>> {
    let imatrix = Imatrix::read_unchecked(path, chunk_size_of_dat)?.imatrix;
    let mut rows = imatrix.statistics(Format::of_file(path)?);
    ensure!(
        !rows.is_empty(),
        "no entry in {} has seen a token",
        path.display()
    );
    rows.sort_by(|a, b| a.kind.cmp(b.kind).then(b.total.total_cmp(&a.total)));

    writeln!(
        out,
        "\nComputing statistics for {} ({} tensors)",
        path.display(),
        rows.len()
    )?;
    writeln!(out, "\n{TENSOR_HEADINGS}\n{}", "=".repeat(169))?;
    let mut layers = BTreeMap::<usize, Vec<&Statistics>>::new();
    for row in &rows {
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
        let [active, evenness, zd] =
            [row.active, row.normalised_entropy(), row.zd].map(|share| 100.0 * share);
        let mark = row
            .defect
            .map_or(String::new(), |defect| format!("\tBAD: holds {defect}"));
        writeln!(
            out,
            "{layer:>5}\t{kind:<20}\t{total:10.2}\t{min:8.4}\t{max:11.4}\t{mean:6.2}\t{deviation:6.2}\t\
             {active:8.2}%\t{len:6}\t{entropy:10.4}\t{evenness:6.2}%\t{zd:10.2}%\t{cosine:8.4}{mark}"
        )?;
        if let (Some(layer), None) = (row.layer, row.defect) {
            layers.entry(layer).or_default().push(row);
        }
    }

    writeln!(
        out,
        "\nComputing weighted average statistics per layer ({} layers)",
        layers.len()
    )?;
    writeln!(out, "\n{LAYER_HEADINGS}\n{}", "=".repeat(48))?;
    for (layer, rows) in layers {
        let len: usize = rows.iter().map(|row| row.len).sum();
        let average = |value: fn(&Statistics) -> f64| {
            rows.iter()
                .map(|row| row.len as f64 * value(row))
                .sum::<f64>()
                / len as f64
        };
        let (total, zd, cosine) = (
            average(|row| row.total),
            average(|row| row.zd),
            average(|row| row.cosine),
        );
        writeln!(
            out,
            "{layer:5}\t{total:14.2}\t{:10.4}%\t{cosine:6.4}",
            100.0 * zd
        )?;
    }
    writeln!(out)?;

    let mut flaws = imatrix.provenance.flaws();
    let bad = imatrix
        .entries
        .iter()
        .filter(|(_, entry)| entry.defect().is_some());
    let bad: Vec<_> = bad.map(|(name, _)| name.as_str()).collect();
    if !bad.is_empty() {
        flaws.push(format!(
            "holds NaN, infinity or negative values in {}, so it is unfit for quantizing",
            abridged(&bad)
        ));
    }
    Ok(flaws
        .into_iter()
        .map(|flaw| format!("{} {flaw}", path.display()))
        .collect())
}
