//! The memory map, and control over which of its pages are resident.
#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use memmap2::Mmap;

/// A file's bytes. Holds no descriptor, so any number can be open at once.
pub struct Mapping(Backing);

enum Backing {
    File(Mmap),
    Memory(Vec<u8>),
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Self> {
        // Checked before opening, which would block on a named pipe.
        let status = path.metadata()?;
        ensure!(!status.is_dir(), "it is a directory");
        ensure!(status.is_file(), "it is not a regular file, so it cannot be memory-mapped");
        ensure!(status.len() > 0, "the file is empty");
        // SAFETY: the map is read-only, and every byte pattern is valid for what is read from it. If another
        // process rewrites the file, we compute with wrong weights; if it truncates the file, we get SIGBUS.
        // No mapping tool can rule that out, and the manual tells users to leave the model alone in a run.
        let map = unsafe { Mmap::map(&File::open(path)?)? };
        Ok(Self(Backing::File(map)))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(Backing::Memory(bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.0 {
            Backing::File(map) => map,
            Backing::Memory(bytes) => bytes,
        }
    }

    /// Takes all pages out of this process's resident set. They stay in the page cache while there is room.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Backing::File(map) = &self.0 {
            // SAFETY: the map is a shared, read-only view of a file, so a dropped page comes back with the
            // same content on the next read, also under a live borrow. A failure only leaves pages resident.
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }

    #[cfg_attr(not(unix), allow(unused_variables))]
    fn prefetch(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let Backing::File(map) = &self.0 {
            // Only a hint: without it the pages are read when touched.
            let _ = map.advise_range(memmap2::Advice::WillNeed, range.start, range.len());
        }
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Mapping({} bytes)", self.bytes().len())
    }
}

/// A range of bytes inside a [`Mapping`].
#[derive(Clone, Debug)]
pub struct Span {
    mapping: Arc<Mapping>,
    range: Range<usize>,
}

impl Span {
    pub(super) fn new(mapping: &Arc<Mapping>, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= mapping.bytes().len())?;
        Some(Self { mapping: Arc::clone(mapping), range: start..end })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.mapping.bytes()[self.range.clone()]
    }

    /// The bytes at `range`, counted from the start of this span.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.range.len());
        let range = self.range.start + range.start..self.range.start + range.end;
        Self { mapping: Arc::clone(&self.mapping), range }
    }

    /// Takes the whole file out of the resident set; see [`Mapping::release`].
    pub fn release_mapping(&self) {
        self.mapping.release();
    }

    /// Starts reading these bytes into the page cache.
    pub fn prefetch(&self) {
        self.mapping.prefetch(self.range.clone());
    }
}
