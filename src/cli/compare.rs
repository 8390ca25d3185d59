//! `lim-imatrix compare`: how two importance matrices differ.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::console;
use crate::imatrix::{Comparison, Imatrix, Kinship, printable};
use crate::report::write_comparison;

/// Only means are compared, which do not depend on the chunk size that a `.dat` file is taken to have.
const CHUNK_SIZE_OF_DAT: u32 = 512;

/// Compare two imatrices of any origin: entries, errors, cosines and expert coverage
#[derive(Debug, clap::Args)]
pub struct CompareArgs {
    /// An imatrix in either format
    a: PathBuf,
    /// The one that errors are relative to
    b: PathBuf,
}

pub fn run(args: &CompareArgs, out: &mut dyn Write) -> Result<()> {
    let a = Imatrix::read(&args.a, CHUNK_SIZE_OF_DAT)?;
    let b = Imatrix::read(&args.b, CHUNK_SIZE_OF_DAT)?;
    if a.model.kinship(&b.model) == Kinship::Different {
        console::warn("they come from different models (their fingerprints differ)");
    }
    writeln!(out, "A: {}", introduce(&args.a, &a))?;
    writeln!(out, "B: {}", introduce(&args.b, &b))?;
    Ok(write_comparison(&Comparison::of([a, b]), out)?)
}

/// Describes a file, and warns of its flaws.
fn introduce(path: &Path, imatrix: &Imatrix) -> String {
    let path = printable(path.display());
    for flaw in imatrix.flaws() {
        console::warn(&format!("{path} {flaw}"));
    }
    let mut line = format!(
        "{path}, {} entries, {} chunks",
        imatrix.entries.len(),
        imatrix.chunk_count
    );
    if !imatrix.datasets.is_empty() {
        line += &format!(" of {}", imatrix.datasets.join(", ").escape_debug());
    }
    line
}
