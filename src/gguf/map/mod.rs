//! The memory map, and control over which of its pages are resident.
#![allow(unsafe_code)]

mod watch;

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use memmap2::Mmap;

pub use self::watch::FileChanged;
use self::watch::Watch;
use crate::system::{self, Reading};

/// The page cache's largest page. Reading one byte of such a page makes all of it resident.
pub const LARGE_PAGE: usize = 2 << 20;

/// A file's bytes. It holds no descriptor, so any number can be open at once.
pub struct Mapping {
    /// First, so that it is dropped before the map that it watches.
    watch: Option<Watch>,
    backing: Backing,
    /// One flag per large page: set by [`Span::note_read`], cleared by [`Span::release_all`].
    is_resident: Box<[AtomicBool]>,
}

enum Backing {
    File(Mmap),
    Memory(Vec<u8>),
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Self> {
        // Checked before opening, which would block on a named pipe.
        let status = path.metadata()?;
        ensure!(!status.is_dir(), "it is a directory");
        ensure!(
            status.is_file(),
            "it is not a regular file, so it cannot be memory-mapped"
        );
        ensure!(status.len() > 0, "the file is empty");
        let file = File::open(path)?;
        let opened = file.metadata()?;
        // SAFETY: the map is read-only, and every byte pattern is valid for what is read from it.
        // Another process can still rewrite or truncate the file, which no mapping tool can rule
        // out. The watch lets the process survive that, and readers call `check_unchanged` before
        // they trust what they have read.
        let map = unsafe { Mmap::map(&file)? };
        let watch = Some(Watch::new(path, opened, &map));
        Ok(Self::new(map.len(), Backing::File(map), watch))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self::new(bytes.len(), Backing::Memory(bytes), None)
    }

    fn new(len: usize, backing: Backing, watch: Option<Watch>) -> Self {
        let pages = 0..len.div_ceil(LARGE_PAGE);
        Self {
            watch,
            backing,
            is_resident: pages.map(|_| AtomicBool::new(false)).collect(),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.backing {
            Backing::File(map) => map,
            Backing::Memory(bytes) => bytes,
        }
    }

    /// Fails if what has been read so far may not be what the file held when it was opened.
    pub fn check_unchanged(&self) -> Result<(), FileChanged> {
        self.watch.as_ref().map_or(Ok(()), Watch::check)
    }

    /// Returns the modification time that the file had when it was opened.
    pub fn modified(&self) -> Option<SystemTime> {
        self.watch.as_ref()?.modified_when_opened()
    }

    /// Takes all pages out of this process's resident set. They may stay in the page cache.
    pub fn release(&self) {
        self.release_range(0..self.bytes().len());
    }

    /// `range` starts on a large page.
    fn release_range(&self, range: Range<usize>) {
        if let Backing::File(map) = &self.backing {
            // SAFETY: the range starts on a page of a shared map of a file.
            unsafe { system::release_pages(&map[range]) };
        }
    }

    fn page(&self, index: usize) -> Range<usize> {
        index * LARGE_PAGE..self.bytes().len().min((index + 1) * LARGE_PAGE)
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
        let end = start
            .checked_add(len)
            .filter(|&end| end <= mapping.bytes().len())?;
        Some(Self {
            mapping: Arc::clone(mapping),
            range: start..end,
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.mapping.bytes()[self.range.clone()]
    }

    /// Returns the bytes at `range`, counted from the start of this span.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.range.len());
        let range = self.range.start + range.start..self.range.start + range.end;
        Self {
            mapping: Arc::clone(&self.mapping),
            range,
        }
    }

    /// Returns its byte offset, if it lies in `mapping`.
    pub(super) fn offset_in(&self, mapping: &Arc<Mapping>) -> Option<usize> {
        Arc::ptr_eq(&self.mapping, mapping).then_some(self.range.start)
    }

    /// Takes its pages out of the resident set, and the neighbours that a read may have mapped with them.
    pub fn release(&self) {
        let start = (self.range.start / LARGE_PAGE).saturating_sub(1) * LARGE_PAGE;
        let end = self.range.end.next_multiple_of(LARGE_PAGE) + LARGE_PAGE;
        self.mapping
            .release_range(start..end.min(self.mapping.bytes().len()));
    }

    /// Asks for large pages. Where the file system has them, read-ahead takes an eighth of the CPU
    /// time.
    pub fn expect_whole_reads(&self) {
        self.advise(Reading::Whole);
    }

    /// Turns off the system's read-ahead, which would fetch megabytes for each small read.
    pub fn expect_scattered_reads(&self) {
        self.advise(Reading::Scattered);
    }

    /// Gives a few bytes without the system's read-ahead, which would fetch megabytes around them.
    pub fn sample(&self, range: Range<usize>) -> &[u8] {
        self.slice(range.clone()).advise(Reading::Now);
        &self.bytes()[range]
    }

    fn advise(&self, reading: Reading) {
        if let Backing::File(map) = &self.mapping.backing {
            system::advise(map, self.range.clone(), reading);
        }
    }

    /// Starts reading these bytes into the page cache.
    pub fn prefetch(&self) {
        if let Backing::File(map) = &self.mapping.backing {
            for index in self.pages(0..self.range.len()) {
                system::prefetch(map, self.mapping.page(index));
            }
        }
    }

    /// Notes a read of `range`, and yields the large pages that it may have made resident.
    pub(super) fn note_read(&self, range: Range<usize>) -> impl Iterator<Item = Self> {
        let is_new = |&index: &usize| {
            // The load keeps the cache line shared in the usual case, where the flag is set.
            let mark = &self.mapping.is_resident[index];
            !mark.load(Relaxed) && !mark.swap(true, Relaxed)
        };
        self.pages(range).filter(is_new).map(|index| Self {
            mapping: Arc::clone(&self.mapping),
            range: self.mapping.page(index),
        })
    }

    /// Releases pages from [`Self::note_read`], with one system call for each contiguous run.
    pub(super) fn release_all(mut pages: Vec<Self>) {
        pages.sort_unstable_by_key(|page| (Arc::as_ptr(&page.mapping), page.range.start));
        let follows = |a: &Self, b: &Self| {
            Arc::ptr_eq(&a.mapping, &b.mapping) && a.range.end == b.range.start
        };
        for run in pages.chunk_by(follows) {
            let mapping = &run[0].mapping;
            for page in run {
                mapping.is_resident[page.range.start / LARGE_PAGE].store(false, Relaxed);
            }
            mapping.release_range(run[0].range.start..run[run.len() - 1].range.end);
        }
    }

    /// Returns the indices of the file's large pages that `range` of this span touches.
    fn pages(&self, range: Range<usize>) -> Range<usize> {
        (self.range.start + range.start) / LARGE_PAGE
            ..(self.range.start + range.end).div_ceil(LARGE_PAGE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(unix)]
    #[test]
    fn a_file_that_is_cut_reads_as_zeros_and_is_found_out_even_if_it_looks_whole_again() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, vec![7; LARGE_PAGE]).unwrap();
        let modified = file.as_file().metadata().unwrap().modified().unwrap();
        let mapping = Mapping::open(file.path()).unwrap();
        assert_eq!((mapping.bytes()[0], mapping.check_unchanged()), (7, Ok(())));

        file.as_file().set_len(10).unwrap();
        assert_eq!(std::hint::black_box(mapping.bytes())[LARGE_PAGE / 2], 0);
        let failure = || mapping.check_unchanged().unwrap_err().to_string();
        assert!(failure().contains("was truncated while"));
        file.as_file().set_len(LARGE_PAGE as u64).unwrap();
        file.as_file().set_modified(modified).unwrap();
        assert!(failure().contains("could no longer be read"));
    }

    #[test]
    fn a_read_counts_its_large_pages_once_between_releases() {
        let mapping = Arc::new(Mapping::from_bytes(vec![0; 2 * LARGE_PAGE + 100]));
        let span = Span::new(&mapping, LARGE_PAGE - 10, LARGE_PAGE + 110).unwrap();
        let added = |range| -> usize { span.note_read(range).map(|page| page.bytes().len()).sum() };
        let first: Vec<_> = span.note_read(0..10).collect();
        assert_eq!(first[0].range, 0..LARGE_PAGE);
        assert_eq!(added(5..6), 0);
        assert_eq!(added(9..LARGE_PAGE + 11), LARGE_PAGE + 100);
        Span::release_all(first);
        assert_eq!(added(9..11), LARGE_PAGE);
    }
}
