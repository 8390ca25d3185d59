//! Bounds how much of the mapped model is resident.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::gguf::{Gguf, Mapping};

/// What the system maps around a page that is touched.
const FAULT_AROUND: usize = 64 << 10;

pub struct Pager {
    mappings: Vec<Arc<Mapping>>,
    window: AtomicUsize,
    touched: AtomicUsize,
}

impl Pager {
    pub fn new(gguf: &Gguf) -> Self {
        Self { mappings: gguf.mappings().cloned().collect(), window: usize::MAX.into(), touched: 0.into() }
    }

    /// From now on, lets go of all pages whenever about `bytes` have been read.
    pub fn limit(&self, bytes: usize) {
        self.window.store(bytes, Ordering::Relaxed);
    }

    /// Counts one contiguous read.
    pub fn touched(&self, bytes: usize) {
        let (window, bytes) = (self.window.load(Ordering::Relaxed), bytes + 2 * FAULT_AROUND);
        let is_full =
            window != usize::MAX && self.touched.fetch_add(bytes, Ordering::Relaxed) + bytes > window;
        // Of several threads that find it full, one does the work.
        if is_full && self.touched.swap(0, Ordering::Relaxed) > window {
            self.release();
        }
    }

    pub fn release(&self) {
        self.mappings.iter().for_each(|mapping| mapping.release());
    }
}
