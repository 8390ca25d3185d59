//! Buffers in temporary files, of which only a window is resident.
//!
//! A wave's rows are used in order, so the pages that were touched first are released first.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use memmap2::MmapMut;

use crate::gguf::LARGE_PAGE;
use crate::system::release_pages;

/// Resident pages for any number of threads, and for each. A thread works on the rows of a few matrices at once.
const SHARED_PAGES: usize = 16;
const PAGES_PER_THREAD: usize = 4;

/// A folder for temporary files, and the window that they share.
pub struct Spill {
    folder: PathBuf,
    most_pages: usize,
    /// The resident pages, the oldest first, each with its index in its file.
    resident: Mutex<VecDeque<(Arc<FilePages>, usize)>>,
}

/// Where one file is mapped.
struct FilePages {
    address: usize,
    len: usize,
    is_resident: Box<[AtomicBool]>,
}

/// Keeps one map within the window. It must be dropped before the map is.
pub struct Residency {
    spill: Arc<Spill>,
    file: Arc<FilePages>,
}

impl Spill {
    pub const SHARED_BYTES: usize = SHARED_PAGES * LARGE_PAGE;
    pub const BYTES_PER_THREAD: usize = PAGES_PER_THREAD * LARGE_PAGE;

    pub fn new(folder: PathBuf, threads: usize) -> Self {
        Self {
            folder,
            most_pages: SHARED_PAGES + threads * PAGES_PER_THREAD,
            resident: Mutex::default(),
        }
    }

    /// Maps a new file. It has no name, so not even a kill leaves it behind.
    pub(super) fn map(self: &Arc<Self>, len: usize) -> Result<(MmapMut, Residency)> {
        let create = || {
            let file = tempfile::tempfile_in(&self.folder)?;
            // A hole that finds the disk full would raise SIGBUS, where writing gives an error.
            let mut out = BufWriter::with_capacity(LARGE_PAGE, &file);
            io::copy(&mut io::repeat(0).take(len as u64), &mut out)?;
            out.flush()?;
            // SAFETY: the file has no name by which another program could change it.
            unsafe { MmapMut::map_mut(&file) }
        };
        let map = create()
            .with_context(|| format!("cannot write the streams into {}", self.folder.display()))?;
        let pages = 0..len.div_ceil(LARGE_PAGE);
        let file = Arc::new(FilePages {
            address: map.as_ptr().addr(),
            len,
            is_resident: pages.map(|_| AtomicBool::new(false)).collect(),
        });
        let spill = Arc::clone(self);
        Ok((map, Residency { spill, file }))
    }

    fn resident(&self) -> MutexGuard<'_, VecDeque<(Arc<FilePages>, usize)>> {
        self.resident.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Residency {
    /// Counts a use of these bytes, which may push older pages out of the window.
    #[cold]
    pub fn touch(&self, bytes: Range<usize>) {
        for page in bytes.start / LARGE_PAGE..bytes.end.div_ceil(LARGE_PAGE) {
            let mark = &self.file.is_resident[page];
            // The load keeps the cache line shared in the usual case, where the mark is set.
            if mark.load(Relaxed) || mark.swap(true, Relaxed) {
                continue;
            }
            let mut resident = self.spill.resident();
            resident.push_back((Arc::clone(&self.file), page));
            if resident.len() > self.spill.most_pages
                && let Some((file, oldest)) = resident.pop_front()
            {
                let start = oldest * LARGE_PAGE;
                let address = ptr::without_provenance(file.address + start);
                let page = ptr::slice_from_raw_parts(address, LARGE_PAGE.min(file.len - start));
                // SAFETY: the page lies in a live map of a file, since a `Residency` takes its pages out of the queue under
                // this lock before its map goes.
                unsafe { release_pages(page) };
                file.is_resident[oldest].store(false, Relaxed);
            }
        }
    }
}

impl Drop for Residency {
    fn drop(&mut self) {
        let mut resident = self.spill.resident();
        resident.retain(|(file, _)| !Arc::ptr_eq(file, &self.file));
    }
}
