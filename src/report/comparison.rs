//! The tables of `compare`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::gguf::split_name;
use crate::imatrix::{Comparison, EntryDifference, ExpertCoverage};

const SIDES: [&str; 2] = ["A", "B"];
const WORST_ENTRIES: usize = 5;

pub fn write_comparison(comparison: &Comparison, out: &mut dyn Write) -> io::Result<()> {
    for (side, names) in SIDES.iter().zip(&comparison.only_in) {
        write_names(&format!("Only in {side}"), names, out)?;
    }
    write_names(
        "In other sizes, or with no tokens in common",
        &comparison.incomparable,
        out,
    )?;

    let mut worst_first: Vec<_> = comparison.differences.iter().collect();
    worst_first.sort_by(|a, b| b.error.total_cmp(&a.error));
    if !worst_first.is_empty() {
        write_kinds(&worst_first, out)?;
        writeln!(out, "\n{:>12} {:>13}  Worst entries", "Error", "Cosine")?;
        for EntryDifference {
            name,
            error,
            cosine,
        } in worst_first.iter().take(WORST_ENTRIES)
        {
            writeln!(
                out,
                "{error:>12.2e} {cosine:>13.6}  {}",
                name.escape_debug()
            )?;
        }
    }
    write_coverage(&comparison.coverage, out)
}

/// Gives each kind a line with its layers.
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

fn write_kinds(worst_first: &[&EntryDifference], out: &mut dyn Write) -> io::Result<()> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for &difference in worst_first {
        by_kind
            .entry(split_name(&difference.name).1)
            .or_default()
            .push(difference);
    }
    writeln!(
        out,
        "\n{:<24} {:>7} {:>12} {:>12} {:>13} {:>13}",
        "Kind", "Entries", "Median error", "Worst error", "Median cosine", "Least cosine"
    )?;
    for (kind, entries) in by_kind.into_iter().chain([("all", worst_first.to_vec())]) {
        let errors: Vec<_> = entries.iter().map(|entry| entry.error).collect();
        let mut cosines: Vec<_> = entries.iter().map(|entry| entry.cosine).collect();
        cosines.sort_by(f64::total_cmp);
        writeln!(
            out,
            "{:<24} {:>7} {:>12.2e} {:>12.2e} {:>13.6} {:>13.6}",
            kind.escape_debug().to_string(),
            entries.len(),
            median(&errors),
            errors[0],
            median(&cosines),
            cosines[0]
        )?;
    }
    Ok(())
}

fn median(sorted: &[f64]) -> f64 {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

fn write_coverage(coverage: &[ExpertCoverage; 2], out: &mut dyn Write) -> io::Result<()> {
    if coverage
        .iter()
        .all(|side| side.matrices + side.unknown_entries == 0)
    {
        return Ok(());
    }
    writeln!(
        out,
        "\nFile {:>15} {:>12} {:>13}",
        "Expert matrices", "Saw no token", "Fewest tokens"
    )?;
    for (side, experts) in SIDES.iter().zip(coverage) {
        let fewest = experts
            .fewest_tokens
            .map_or("-".into(), |count| count.to_string());
        write!(
            out,
            "{side:<4} {:>15} {:>12} {fewest:>13}",
            experts.matrices, experts.unseen
        )?;
        match experts.unknown_entries {
            0 => writeln!(out)?,
            count => writeln!(
                out,
                "  and {count} entries that do not say how many experts they have"
            )?,
        }
    }
    Ok(())
}
