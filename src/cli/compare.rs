//! `lim-imatrix compare`: how two importance matrices differ.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::console;
use crate::imatrix::{Comparison, Imatrix, ModelMatch};
use crate::report::{describe_imatrix, write_comparison};

/// Any size will do: only means are compared, and they do not depend on it.
const CHUNK_SIZE_OF_DAT: u32 = 512;

/// Compare two imatrices of any origin: entries, errors, cosines and expert coverage
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  lim-imatrix compare imatrix.dat published.gguf")]
pub struct CompareArgs {
    /// An imatrix in either format
    a: PathBuf,
    /// The one that errors are relative to
    b: PathBuf,
}

pub fn run(args: &CompareArgs, out: &mut dyn Write) -> Result<()> {
    let a = Imatrix::read(&args.a, CHUNK_SIZE_OF_DAT)?;
    let b = Imatrix::read(&args.b, CHUNK_SIZE_OF_DAT)?;
    if a.model.compare(&b.model) == ModelMatch::Different {
        console::warn("they come from different models (their fingerprints differ)");
    }
    for (side, path, imatrix) in [("A", &args.a, &a), ("B", &args.b, &b)] {
        for flaw in imatrix.flaws() {
            console::warn(&format!("{} {flaw}", path.display()));
        }
        writeln!(out, "{side}: {}", describe_imatrix(path, imatrix))?;
    }
    Ok(write_comparison(&Comparison::of([a, b]), out)?)
}
