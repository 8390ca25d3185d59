//! The checks on the main job's output files, and the last write of its imatrix.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cli::console;
use crate::cli::flags::{JobFlags, OutputFlags};
use crate::cli::outputs::{Claims, FileKind};
use crate::engine::StoredCheckpoint;
use crate::imatrix::{Format, Imatrix, Kinship, ModelId};

/// Refuses outputs that cannot be written, or that would replace an input or each other.
pub fn claim_outputs<'a>(
    flags: &JobFlags,
    texts: &[PathBuf],
    model_files: impl Iterator<Item = &'a Path>,
) -> Result<Claims> {
    let mut claims = Claims::default();
    claims.protect(texts, "the text");
    claims.protect(model_files, "the model");
    claims.add_output(flags.output.path(), FileKind::Imatrix)?;
    // Only the imatrix may replace a file that it adds to.
    claims.protect(&flags.output.in_files, "an --in-file");
    if let Some(path) = &flags.scores.report {
        claims.add_output(path, FileKind::Report)?;
    }
    if let Some(path) = &flags.scores.html {
        claims.add_output(path, FileKind::Page)?;
    }
    Ok(claims)
}

/// Refuses a run of so many `chunks` whose copies or checkpoint would replace something else.
pub fn check_side_files(claims: &Claims, output: &OutputFlags, chunks: usize) -> Result<()> {
    for path in (1..=chunks).filter_map(|done| output.snapshot_after(done)) {
        claims.check_replaceable(&path, FileKind::Imatrix)?;
    }
    claims.check_replaceable(
        &StoredCheckpoint::path_beside(output.path(), 1),
        FileKind::Checkpoint,
    )
}

/// Scripts that go from model to model rely on the default name, so a run only warns of what it replaces.
pub fn warning_about_default_output(output: &OutputFlags, model: &ModelId) -> Option<String> {
    if output.is_named() || FileKind::of_existing(output.path()) != Some(FileKind::Imatrix) {
        return None;
    }
    let whose = match Imatrix::read_description(output.path())
        .unwrap_or_default()
        .model
        .kinship(model)
    {
        Kinship::SameLayout | Kinship::OtherLayout => return None,
        Kinship::Different => "another model's imatrix",
        Kinship::Doubtful | Kinship::Unknown => "an imatrix that may be another model's",
    };
    Some(format!(
        "{} holds {whose}, and will be replaced; -o names another output",
        output.path().display()
    ))
}

/// Writes the imatrix, and prints what there is to say about the file.
pub fn write_imatrix(imatrix: &Imatrix, output: &OutputFlags) -> Result<()> {
    let path = output.path();
    for warning in imatrix.write(path, output.format())? {
        console::warn(&warning);
    }
    let asks_for_dat = output.format.is_some()
        || (output.is_named() && path.extension().is_some_and(|end| end == "dat"));
    if output.format() == Format::Dat && !asks_for_dat {
        console::note(&format!(
            "{} is in the .dat format, where llama.cpp would write GGUF; for that, end the name in .gguf or give \
             --output-format gguf",
            path.display()
        ));
    }
    Ok(())
}
