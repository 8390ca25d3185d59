//! The tables about imatrix files: `--show-statistics` and `compare`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use super::format::{or_dash, table};
use crate::gguf::split_name;
use crate::imatrix::{Comparison, Imatrix, LayerAverages, Statistics, layer_averages, printable};

const TENSOR_HEADINGS: &str = " Layer\t       Tensor\t          Σ(Act²)\t  Min\t            Max\t           μ\t   σ\t \
    % Active\tN\t   Entropy\tE (norm)\tZD\t  CosSim";
const LAYER_HEADINGS: &str = "  Layer\t     μΣ(Act²)\t      μZD\tμCosSim";

/// Prints the two tables of `--show-statistics` exactly as llama.cpp does, but marks bad entries
/// and leaves them out of the second table.
pub fn write_imatrix_statistics(
    path: &Path,
    mut rows: Vec<Statistics>,
    out: &mut dyn Write,
) -> io::Result<()> {
    rows.sort_by(|a, b| a.kind.cmp(b.kind).then(b.total.total_cmp(&a.total)));
    let (path, count) = (printable(path.display()), rows.len());
    writeln!(out, "\nComputing statistics for {path} ({count} tensors)")?;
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
    let layer = or_dash(row.layer);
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

/// Describes a file in one line.
pub fn describe_imatrix(path: &Path, imatrix: &Imatrix) -> String {
    let path = printable(path.display());
    let (entries, chunks) = (imatrix.entries.len(), imatrix.chunk_count);
    let mut line = format!("{path}, {entries} entries, {chunks} chunks");
    if !imatrix.datasets.is_empty() {
        line += &format!(" of {}", imatrix.datasets.join(", ").escape_debug());
    }
    line
}

pub fn write_comparison(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    write_names("Only in A", &comparison.only_in[0], out)?;
    write_names("Only in B", &comparison.only_in[1], out)?;
    let incomparable = "In other sizes, or with no tokens in common";
    write_names(incomparable, &comparison.incomparable, out)?;
    if !comparison.differences.is_empty() {
        write_differences(comparison, out)?;
    }
    let mut sides = comparison.coverage.iter();
    if sides.any(|side| side.matrices + side.unknown_entries > 0) {
        write_coverage(comparison, out)?;
    }
    Ok(())
}

/// Prints one line for each kind of entry, with its layers.
fn write_names(heading: &str, names: &[String], out: &mut dyn Write) -> io::Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    writeln!(out, "\n{heading}: {} entries", names.len())?;
    let mut layers_by_kind = BTreeMap::<_, Vec<_>>::new();
    for name in names {
        let (layer, kind) = split_name(name);
        layers_by_kind.entry(kind).or_default().extend(layer);
    }
    for (kind, mut layers) in layers_by_kind {
        layers.sort_unstable();
        let describe = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let runs: Vec<_> = layers.chunk_by(|a, b| b - a == 1).map(describe).collect();
        let place = if runs.is_empty() { "" } else { " in layers " };
        writeln!(out, "  {}{place}{}", kind.escape_debug(), runs.join(", "))?;
    }
    Ok(())
}

fn write_differences(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    let headings = [
        "Kind",
        "Entries",
        "Median error",
        "Worst error",
        "Median cosine",
        "Least cosine",
    ];
    let kinds = comparison.by_kind().into_iter().map(|row| {
        [
            row.kind.escape_debug().to_string(),
            row.entries.to_string(),
            format!("{:.2e}", row.median_error),
            format!("{:.2e}", row.worst_error),
            format!("{:.6}", row.median_cosine),
            format!("{:.6}", row.least_cosine),
        ]
    });
    writeln!(out, "\n{}", table(headings, &[0], kinds))?;

    let worst = comparison.differences.iter().take(5).map(|entry| {
        let (error, cosine, name) = (entry.error, entry.cosine, entry.name.escape_debug());
        [
            format!("{error:.2e}"),
            format!("{cosine:.6}"),
            name.to_string(),
        ]
    });
    let table = table(["Error", "Cosine", "Worst entries"], &[2], worst);
    writeln!(out, "\n{table}")
}

fn write_coverage(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    let headings = [
        "File",
        "Expert matrices",
        "Saw no token",
        "Fewest tokens",
        "",
    ];
    let sides = comparison.coverage.iter().zip(["A", "B"]);
    let rows = sides.map(|(experts, side)| {
        let remark = match experts.unknown_entries {
            0 => String::new(),
            count => format!("and {count} entries that do not say how many experts they have"),
        };
        let [all, unseen] = [experts.matrices, experts.unseen].map(|it| it.to_string());
        let fewest = or_dash(experts.fewest_tokens);
        [side.into(), all, unseen, fewest, remark]
    });
    writeln!(out, "\n{}", table(headings, &[0, 4], rows))
}
