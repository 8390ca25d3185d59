//! The importance matrix, its merging and its two file formats.

mod dat;
mod gguf;
mod merge;
mod statistics;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use statistics::Statistics;

use crate::atomic;
use crate::gguf::{Gguf, MAGIC, Mapping};

/// The version of what this program adds to either format.
const EXTENSION_VERSION: u32 = 1;

/// The statistics of one weight's input.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Sums of squares per column, in one block of equal width for each count.
    pub sums: Vec<f64>,
    /// Tokens per expert. Dense and per-head weights have one count.
    pub counts: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Imatrix {
    pub entries: BTreeMap<String, Entry>,
    /// The calibration texts. Only their file names are written.
    pub datasets: Vec<String>,
    pub chunk_size: u32,
    pub chunk_count: u32,
    /// The model's fingerprint, which files from other programs lack.
    pub model: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Read by llama.cpp and ik_llama.cpp
    Dat,
    /// Read by llama.cpp only
    Gguf,
}

impl Format {
    /// The format that an output file's name asks for.
    pub fn for_path(path: &Path) -> Self {
        match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("gguf") => Self::Gguf,
            _ => Self::Dat,
        }
    }

    /// The format of an existing file, by its content.
    pub fn of_file(path: &Path) -> Result<Self> {
        let file = Mapping::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(if file.bytes().starts_with(MAGIC) { Self::Gguf } else { Self::Dat })
    }
}

impl Entry {
    pub fn width(&self) -> usize {
        self.sums.len() / self.counts.len()
    }

    /// Each expert's sums and count.
    pub fn blocks(&self) -> impl Iterator<Item = (&[f64], u64)> {
        self.sums.chunks_exact(self.width()).zip(self.counts.iter().copied())
    }

    fn check_shape(&self, name: &str) -> Result<()> {
        let (sums, counts) = (self.sums.len(), self.counts.len());
        ensure!(
            sums > 0 && sums.is_multiple_of(counts),
            "entry {name} has {sums} values for {counts} counts"
        );
        Ok(())
    }
}

impl Imatrix {
    /// Reads either format. Another program's `.dat` file lacks its chunk size, so the caller gives one.
    pub fn read(path: &Path, chunk_size_of_dat: u32) -> Result<Self> {
        let chunk_size = chunk_size_of_dat.max(1);
        let imatrix = match Format::of_file(path)? {
            Format::Gguf => gguf::read(&Gguf::open(path)?, chunk_size),
            Format::Dat => Mapping::open(path).and_then(|file| dat::read(file.bytes(), chunk_size)),
        };
        imatrix.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Replaces the file atomically, and returns warnings about values that had to be made up.
    pub fn write(&self, path: &Path, format: Format) -> Result<Vec<String>> {
        atomic::replace(path, |out| self.encode(out, format))?;
        Ok(stored::warnings(self))
    }

    fn encode(&self, out: &mut dyn Write, format: Format) -> Result<()> {
        ensure!(!self.entries.is_empty(), "the importance matrix has no entries");
        for (name, entry) in &self.entries {
            entry.check_shape(name)?;
            stored::check_values(name, &entry.sums)?;
        }
        match format {
            Format::Dat => dat::write(self, out),
            Format::Gguf => gguf::write(self, out),
        }
    }

    /// The datasets without their folders, because quantizers copy them into published models.
    fn dataset_names(&self) -> Vec<&str> {
        let mut seen = std::collections::HashSet::new();
        let names = self.datasets.iter().filter_map(|path| path.rsplit(['/', '\\']).next());
        names.filter(|name| !name.is_empty() && seen.insert(*name)).collect()
    }
}

fn check_extension_version(version: usize) -> Result<()> {
    ensure!(
        version == EXTENSION_VERSION as usize,
        "it has version {version} of lim-imatrix's additions, and this program reads {EXTENSION_VERSION}; upgrade it"
    );
    Ok(())
}
