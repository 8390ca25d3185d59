//! The table of several recipes of one model.

use std::io::{self, Write};

use super::recipe_summary::RecipeSummary;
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
        writeln!(
            out,
            "{bytes:>14} {size:>11} {bits:>6.3} {experts:>11} {rest:>11} {divergence:>12}  {label:<7}  {file}"
        )?;
    }
    Ok(())
}
