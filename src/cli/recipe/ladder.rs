//! Writes the recipes of several sizes into a folder.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use super::targets::SizeTarget;
use crate::atomic::{self, OutputGuard};
use crate::cli::flags::ReplaceFlags;
use crate::pipeline::outputs::FileKind;
use crate::recipe::model_stem;
use crate::report::{RecipeSummary, is_recipe_like, write_ladder};

/// There is a summary for each target. The table goes to `out`, and the lines for stderr are returned.
pub fn write(
    folder: &Path,
    replace: ReplaceFlags,
    mut guard: OutputGuard,
    targets: &[SizeTarget],
    summaries: Vec<RecipeSummary>,
    out: &mut dyn Write,
) -> Result<Vec<String>> {
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    // A report names the model without folders, unless someone has changed it.
    let model = model_stem(&summaries[0].report.model.file).replace(std::path::is_separator, "_");
    let rules_path = |target: &SizeTarget| folder.join(format!("{}.txt", target.name(&model)));
    for (target, summary) in targets.iter().zip(&summaries) {
        let path = rules_path(target);
        guard.add_output(&path)?;
        guard.lock(&path)?;
        replace.rule().check(&path, FileKind::Recipe, || {
            is_recipe_like(&path, &summary.rules())
        })?;
    }

    let mut rungs = vec![];
    let mut caveats = vec![];
    let mut commands = vec!["To quantize them, run:".to_owned()];
    for (target, summary) in targets.iter().zip(summaries) {
        let path = rules_path(target);
        atomic::replace(&path, |file| Ok(writeln!(file, "{}", summary.rules())?))?;
        for caveat in summary.caveats() {
            if !caveats.contains(&caveat) {
                caveats.push(caveat);
            }
        }
        let quantized = folder.join(format!("{model}-{}.gguf", target.name(&model)));
        let rules_file = path.to_string_lossy().into_owned();
        commands.push(summary.command(&rules_file, &quantized.to_string_lossy()));
        rungs.push((rules_file, summary));
    }
    write_ladder(&rungs, out)?;
    out.flush()?;
    Ok([caveats, commands].concat())
}
