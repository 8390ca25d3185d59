//! Reads and writes an importance matrix in either file format.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Imatrix, dat, gguf, stored};
use crate::atomic;
use crate::gguf::{Gguf, MAGIC, Mapping};

/// The latest version of what this program adds to either format. It has the layers' scores.
pub const EXTENSION_VERSION: u32 = 3;
/// The version of a file without scores, which older releases can read too.
pub const VERSION_WITHOUT_SCORES: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Read by llama.cpp and ik_llama.cpp.
    Dat,
    /// Read by llama.cpp only.
    Gguf,
}

impl Format {
    /// Returns the format that an output file's name asks for.
    pub fn for_path(path: &Path) -> Self {
        match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("gguf") => Self::Gguf,
            _ => Self::Dat,
        }
    }

    /// Tells the format of an existing file, by its content.
    pub fn of_file(path: &Path) -> Result<Self> {
        let file = Mapping::open(path).with_context(|| cannot_read(path))?;
        match file.bytes().starts_with(MAGIC) {
            true => Ok(Self::Gguf),
            false => Ok(Self::Dat),
        }
    }
}

pub fn check_extension_version(version: usize) -> Result<()> {
    ensure!(
        (1..=EXTENSION_VERSION as usize).contains(&version),
        "it has version {version} of lim-imatrix's additions, and this program reads up to \
         {EXTENSION_VERSION}; upgrade it"
    );
    Ok(())
}

/// What a file holds, before its values have been checked.
pub struct Unchecked {
    pub imatrix: Imatrix,
    /// Names of the tensors that belong to no entry.
    pub unread: Vec<String>,
}

impl Imatrix {
    /// Reads either format. `chunk_size_of_dat` is for other programs' `.dat` files, which lack it.
    pub fn read(path: &Path, chunk_size_of_dat: u32) -> Result<Self> {
        let Unchecked { imatrix, .. } = Self::read_unchecked(path, chunk_size_of_dat)?;
        imatrix.check_entries().with_context(|| cannot_read(path))?;
        Ok(imatrix)
    }

    /// Reads as [`Self::read`] does, but lets entries hold any values.
    pub fn read_unchecked(path: &Path, chunk_size_of_dat: u32) -> Result<Unchecked> {
        let chunk_size = chunk_size_of_dat.max(1);
        // A change to the file would explain a parse error, so it is reported first.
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
        read.with_context(|| cannot_read(path))
    }

    /// Reads all but the entries, which take most of the memory.
    pub fn read_description(path: &Path) -> Result<Self> {
        let read = match Format::of_file(path)? {
            Format::Gguf => gguf::read_description(&Gguf::open(path)?.metadata, 0),
            Format::Dat => dat::read_description(&Mapping::open(path)?),
        };
        read.with_context(|| cannot_read(path))
    }

    /// Tells whether a file that starts with these bytes is an importance matrix, whole or not.
    pub fn is_start_of_one(start: &[u8]) -> bool {
        if start.starts_with(MAGIC) {
            gguf::is_start_of_one(start)
        } else {
            dat::is_start_of_one(start)
        }
    }

    /// Replaces the file atomically, and returns warnings about values that had to be made up.
    pub fn write(&self, path: &Path, format: Format) -> Result<Vec<String>> {
        atomic::replace(path, |out| self.encode(out, format))?;
        Ok(stored::warnings(self))
    }

    pub(super) fn encode(&self, out: &mut dyn Write, format: Format) -> Result<()> {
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
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}
