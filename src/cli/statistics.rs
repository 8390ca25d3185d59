//! `--show-statistics`: llama.cpp's description of one imatrix file.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::imatrix::{Format, Imatrix};
use crate::report::write_imatrix_statistics;

/// Prints the tables, and returns warnings about the file.
pub fn show_statistics(
    path: &Path,
    chunk_size_of_dat: u32,
    out: &mut dyn Write,
) -> Result<Vec<String>> {
    let imatrix = Imatrix::read_unchecked(path, chunk_size_of_dat)?.imatrix;
    let rows = imatrix.statistics(Format::of_file(path)?);
    let name = path.display();
    ensure!(!rows.is_empty(), "no entry in {name} has seen a token");
    write_imatrix_statistics(path, rows, out)?;
    let flaws = imatrix.flaws().into_iter();
    Ok(flaws.map(|flaw| format!("{name} {flaw}")).collect())
}
