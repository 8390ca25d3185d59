//! `--show-statistics`: llama.cpp's description of one imatrix file.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::imatrix::{Format, Imatrix, printable};
use crate::report::write_imatrix_statistics;

/// Prints the tables, and returns warnings about the file.
pub fn show_statistics(
    path: &Path,
    chunk_size_of_dat: u32,
    out: &mut dyn Write,
) -> Result<Vec<String>> {
    let imatrix = Imatrix::read_unchecked(path, chunk_size_of_dat)?.imatrix;
    let rows = imatrix.statistics(Format::of_file(path)?);
    ensure!(
        !rows.is_empty(),
        "no entry in {} has seen a token",
        path.display()
    );
    write_imatrix_statistics(Path::new(&printable(path.display())), rows, out)?;
    let flaws = imatrix.flaws().into_iter();
    Ok(flaws
        .map(|flaw| format!("{} {flaw}", path.display()))
        .collect())
}
