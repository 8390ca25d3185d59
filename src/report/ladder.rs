//! Several recipes of one model: their table, and their files.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;

use super::json::read_bounded;
use super::recipe_summary::RecipeSummary;
use crate::imatrix::printable;
use crate::units::format_bytes;

/// Each recipe comes with the file that holds its rules.
pub fn write_ladder(rungs: &[(String, RecipeSummary)], out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        "{:>14} {:>11} {:>6} {:>11} {:>11} {:>12}  {:<7}  Recipe",
        "Bytes", "Size", "BPW", "Experts", "The rest", "Predicted KL", "Label"
    )?;
    for (file, summary) in rungs {
        let bytes = summary.recipe.file_bytes;
        let size = format_bytes(bytes);
        let bits = summary.bits_per_weight;
        let expert_bytes = summary.expert_bytes();
        let experts = expert_bytes.map_or("-".into(), format_bytes);
        let rest = format_bytes(bytes - expert_bytes.unwrap_or(0));
        let divergence = summary
            .divergence()
            .map_or("-".into(), |value| format!("{value:.5}"));
        let label = summary.label();
        let file = printable(file);
        writeln!(
            out,
            "{bytes:>14} {size:>11} {bits:>6.3} {experts:>11} {rest:>11} {divergence:>12}  {label:<7}  {file}"
        )?;
    }
    Ok(())
}

/// Whether the file holds rules for the same tensors as `rules`. The quantizers allow no comment that could name
/// the model.
pub fn is_recipe_like(path: &Path, rules: &str) -> bool {
    let old = read_bounded(path).unwrap_or_default();
    tensor_patterns(&String::from_utf8_lossy(&old)) == tensor_patterns(rules)
}

/// Takes rules such as `^blk\.(2|10)\.attn_q\.weight$=q4_K` apart into a pattern for each tensor.
fn tensor_patterns(rules: &str) -> BTreeSet<String> {
    let mut patterns = BTreeSet::new();
    for rule in rules.trim_end().split([',', '\n']) {
        let pattern = rule.split_once('=').map_or(rule, |(pattern, _)| pattern);
        match pattern.splitn(3, ['(', ')']).collect::<Vec<_>>()[..] {
            [start, layers, end] => {
                patterns.extend(layers.split('|').map(|layer| [start, layer, end].concat()))
            }
            _ => patterns.extend([pattern.to_owned()]),
        }
    }
    patterns
}
