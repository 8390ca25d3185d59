//! The checks on the main job's output files, and the last write of its imatrix.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::atomic::{Claims, Standard};
use crate::cli::console;
use crate::cli::flags::{JobFlags, OutputFlags};
use crate::cli::outputs::is_shared_with;
use crate::engine::StoredCheckpoint;
use crate::imatrix::{Format, Imatrix};

/// Refuses outputs that cannot be written, or that would replace an input or each other. Other runs are kept from
/// them for as long as the result lives.
pub fn claim_outputs<'a>(
    flags: &JobFlags,
    texts: &[PathBuf],
    model_files: impl Iterator<Item = &'a Path>,
) -> Result<Claims> {
    let imatrix = flags.output.path();
    let mut claims = Claims::default();
    claims.protect(texts, "the text");
    claims.protect(model_files, "the model");
    claims.add_output(imatrix)?;
    ensure!(
        !is_shared_with(Standard::Error, imatrix),
        "cannot write {}: stderr goes there too, and its messages would spoil the data",
        imatrix.display()
    );
    // Only the imatrix may replace a file that it adds to.
    claims.protect(&flags.output.in_files, "an --in-file");
    let scores = [&flags.scores.report, &flags.scores.html].map(Option::as_deref);
    for path in scores.into_iter().flatten() {
        claims.add_output(path)?;
    }
    claims.check_free(&StoredCheckpoint::path_beside(imatrix, 1))?;
    if !flags.run.dry_run {
        for path in scores.into_iter().flatten().chain([imatrix]) {
            claims.lock(path)?;
        }
    }
    Ok(claims)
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
