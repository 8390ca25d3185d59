//! Reads and writes an importance matrix in whichever format it has.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::format::Format;
use super::matrix::{Imatrix, Unchecked};
use super::{dat, gguf, stored};
use crate::atomic;
use crate::gguf::{Gguf, MAGIC, Mapping};

impl Imatrix {
    /// Reads either format. Another program's `.dat` file lacks its chunk size, so the caller gives
    /// one.
    pub fn read(path: &Path, chunk_size_of_dat: u32) -> Result<Self> {
        let Unchecked { imatrix, .. } = Self::read_unchecked(path, chunk_size_of_dat)?;
        imatrix
            .check_entries()
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(imatrix)
    }

    /// Reads as [`Self::read`] does, but lets entries hold any values.
    pub fn read_unchecked(path: &Path, chunk_size_of_dat: u32) -> Result<Unchecked> {
        let chunk_size = chunk_size_of_dat.max(1);
        // A file that changed while it was read explains any other error, so that is reported
        // first.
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

    /// Reads what a file says of itself, without the memory that its entries would take.
    pub fn read_description(path: &Path) -> Result<Self> {
        let read = match Format::of_file(path)? {
            Format::Gguf => gguf::read_description(&Gguf::open(path)?.metadata, 0),
            Format::Dat => dat::read_description(&Mapping::open(path)?),
        };
        read.with_context(|| format!("cannot read {}", path.display()))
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
