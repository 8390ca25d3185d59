//! Bounds how much of the mapped model is resident.
//!
//! A wave reads each weight once, so the pages that were read first are released first.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::map::Span;

pub struct Pager {
    /// The most bytes that may be resident. `usize::MAX` turns the counting off.
    window: AtomicUsize,
    resident: Mutex<Resident>,
}

#[derive(Default)]
struct Resident {
    /// Large pages, the oldest first.
    pages: VecDeque<Span>,
    bytes: usize,
}

impl Default for Pager {
    fn default() -> Self {
        Self {
            window: usize::MAX.into(),
            resident: Mutex::default(),
        }
    }
}

impl Pager {
    /// From now on, lets go of the oldest pages whenever more than `bytes` may be resident.
    pub fn limit(&self, bytes: usize) {
        self.window.store(bytes, Ordering::Relaxed);
    }

    /// Counts a read of `range` in `data`.
    pub fn touched(&self, data: &Span, range: Range<usize>) {
        let window = self.window.load(Ordering::Relaxed);
        if window == usize::MAX {
            return;
        }
        for page in data.note_read(range) {
            let mut resident = self.resident.lock().unwrap_or_else(PoisonError::into_inner);
            // The lock is held during the release, or other readers could outrun it.
            Span::release_all(resident.add(page, window));
        }
    }
}

impl Resident {
    /// Returns the pages to release.
    fn add(&mut self, page: Span, window: usize) -> Vec<Span> {
        self.bytes += page.bytes().len();
        self.pages.push_back(page);
        let mut finished = vec![];
        if self.bytes > window {
            // A quarter of the window goes at once, because each release interrupts all threads.
            while self.bytes > window - window / 4
                && let Some(oldest) = self.pages.pop_front()
            {
                self.bytes -= oldest.bytes().len();
                finished.push(oldest);
            }
        }
        finished
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::map::{LARGE_PAGE, Mapping};
    use super::*;

    #[test]
    fn only_the_oldest_pages_are_released() {
        let mapping = Arc::new(Mapping::from_bytes(vec![0; 9 * LARGE_PAGE]));
        let file = Span::new(&mapping, 0, 9 * LARGE_PAGE).unwrap();
        let start_of = |page: usize| page * LARGE_PAGE..page * LARGE_PAGE + 1;
        let pager = Pager::default();
        pager.limit(8 * LARGE_PAGE);
        for page in [5, 0, 5, 7, 1, 2, 3, 4, 6, 8] {
            pager.touched(&file, start_of(page));
        }
        let is_released = |&page: &usize| file.note_read(start_of(page)).count() == 1;
        assert_eq!((0..9).filter(is_released).collect::<Vec<_>>(), [0, 5, 7]);
    }
}
