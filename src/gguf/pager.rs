//! Bounds how much of the mapped model is resident.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::map::{Mapping, Span};

pub struct Pager {
    mappings: Vec<Arc<Mapping>>,
    /// How many bytes may be resident. `usize::MAX` turns the counting off.
    window: AtomicUsize,
    /// How many bytes may have become resident since the last release.
    touched: AtomicUsize,
}

impl Pager {
    pub fn new<'a>(mappings: impl Iterator<Item = &'a Arc<Mapping>>) -> Self {
        Self {
            mappings: mappings.cloned().collect(),
            window: usize::MAX.into(),
            touched: 0.into(),
        }
    }

    /// From now on, lets go of all pages whenever `bytes` may have become resident.
    pub fn limit(&self, bytes: usize) {
        self.window.store(bytes, Ordering::Relaxed);
    }

    /// Counts a read of `range` in `data`.
    pub fn touched(&self, data: &Span, range: Range<usize>) {
        let window = self.window.load(Ordering::Relaxed);
        if window == usize::MAX {
            return;
        }
        let bytes = data.note_read(range);
        let is_full = self.touched.fetch_add(bytes, Ordering::Relaxed) + bytes > window;
        // Of several threads that find it full, one does the work.
        if is_full && self.touched.swap(0, Ordering::Relaxed) > window {
            self.release();
        }
    }

    fn release(&self) {
        for mapping in &self.mappings {
            mapping.release();
        }
    }
}
