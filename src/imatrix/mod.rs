//! The importance matrix, its merging and its two file formats.

mod dat;
mod fit;
mod gguf;
mod layout;
mod merge;
mod model_id;
mod provenance;
mod statistics;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::Xxh3;

pub use model_id::{Kinship, ModelId};
pub use provenance::{Provenance, RunRecord};
pub use statistics::Statistics;

use crate::atomic;
use crate::gguf::{Gguf, MAGIC, Mapping};

/// The version of what this program adds to either format.
const EXTENSION_VERSION: u32 = 2;
const NAMES_IN_MESSAGE: usize = 3;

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
    pub model: ModelId,
    pub provenance: Provenance,
}

/// What a file holds, before its values have been checked.
pub struct Unchecked {
    pub imatrix: Imatrix,
    /// The names of the tensors that are no part of an entry here, such as later llama.cpp's plain sums.
    pub unread: Vec<String>,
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
        let file =
            Mapping::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(if file.bytes().starts_with(MAGIC) {
            Self::Gguf
        } else {
            Self::Dat
        })
    }
}

impl Entry {
    pub fn width(&self) -> usize {
        self.sums.len() / self.counts.len()
    }

    /// Each expert's sums and count.
    pub fn blocks(&self) -> impl Iterator<Item = (&[f64], u64)> {
        self.sums
            .chunks_exact(self.width())
            .zip(self.counts.iter().copied())
    }

    /// What makes these values unfit for a quantizer, in words that follow "holds".
    pub fn defect(&self) -> Option<&'static str> {
        stored::defect(&self.sums)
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
        let Unchecked { imatrix, .. } = Self::read_unchecked(path, chunk_size_of_dat)?;
        imatrix
            .check_entries()
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(imatrix)
    }

    /// The same, but entries may hold any values.
    pub fn read_unchecked(path: &Path, chunk_size_of_dat: u32) -> Result<Unchecked> {
        let chunk_size = chunk_size_of_dat.max(1);
        let read_gguf = |file: Gguf| {
            let read = gguf::read(&file, chunk_size);
            file.check_unchanged()?;
            read
        };
        let read_dat = |file: Mapping| {
            let read = dat::read(file.bytes(), chunk_size);
            file.check_unchanged()?;
            Ok(Unchecked {
                imatrix: read?,
                unread: vec![],
            })
        };
        let read = match Format::of_file(path)? {
            Format::Gguf => read_gguf(Gguf::open(path)?),
            Format::Dat => Mapping::open(path).and_then(read_dat),
        };
        read.with_context(|| format!("cannot read {}", path.display()))
    }

    /// The model that a file names, without the memory that its entries would take.
    pub fn read_model_id(path: &Path) -> Result<ModelId> {
        match Format::of_file(path)? {
            Format::Gguf => gguf::model_id(&Gguf::open(path)?.metadata),
            Format::Dat => dat::model_id(&Mapping::open(path)?),
        }
    }

    /// Whether a file that starts with these bytes is an importance matrix, whole or not.
    pub fn is_start_of_one(start: &[u8]) -> bool {
        if start.starts_with(MAGIC) {
            gguf::is_start_of_one(start)
        } else {
            dat::is_start_of_one(start)
        }
    }

    pub fn check_entries(&self) -> Result<()> {
        for (name, entry) in &self.entries {
            entry.check_shape(name)?;
            stored::check_values(name, &entry.sums)?;
        }
        Ok(())
    }

    /// A digest of the entries. Checkpoints hold it, so it must never change.
    pub fn fingerprint(&self) -> String {
        let mut hasher = Xxh3::new();
        for (name, entry) in &self.entries {
            hasher.update(name.as_bytes());
            hasher.update(bytemuck::cast_slice(&entry.counts));
            hasher.update(bytemuck::cast_slice(&entry.sums));
        }
        format!("{:016x}", hasher.digest())
    }

    /// Replaces the file atomically, and returns warnings about values that had to be made up.
    pub fn write(&self, path: &Path, format: Format) -> Result<Vec<String>> {
        atomic::replace(path, |out| self.encode(out, format))?;
        Ok(stored::warnings(self))
    }

    fn encode(&self, out: &mut dyn Write, format: Format) -> Result<()> {
        ensure!(
            !self.entries.is_empty(),
            "the importance matrix has no entries"
        );
        self.check_entries()?;
        match format {
            Format::Dat => dat::write(self, out),
            Format::Gguf => gguf::write(self, out),
        }
    }

    /// The datasets without their folders, because quantizers copy them into published models.
    fn dataset_names(&self) -> Vec<&str> {
        let mut seen = std::collections::HashSet::new();
        let names = self
            .datasets
            .iter()
            .filter_map(|path| path.rsplit(['/', '\\']).next());
        names
            .filter(|name| !name.is_empty() && seen.insert(*name))
            .collect()
    }
}

fn check_extension_version(version: usize) -> Result<()> {
    ensure!(
        (1..=EXTENSION_VERSION as usize).contains(&version),
        "it has version {version} of lim-imatrix's additions, and this program reads up to \
         {EXTENSION_VERSION}; upgrade it"
    );
    Ok(())
}

/// A list of tensors that is short enough for a message.
pub fn abridged(names: &[&str]) -> String {
    match names.split_at_checked(NAMES_IN_MESSAGE) {
        Some((shown, rest)) if rest.len() > 1 => {
            format!("{} and {} more tensors", shown.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}
