//! Working memory that is reused, because faulting in fresh pages costs as much as filling them.

use std::alloc::{Layout, handle_alloc_error};
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Mapped directly: an allocator may keep freed memory resident, which would break the memory limit.
struct Pool {
    idle: Vec<MmapMut>,
    /// Bytes in use and idle.
    mapped: usize,
    limit: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: Vec::new(),
    mapped: 0,
    limit: 256 << 20,
});

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Idle buffers are given back to the system whenever all buffers together exceed `bytes`.
pub fn limit_pool(bytes: usize) {
    let mut pool = pool();
    pool.limit = bytes;
    pool.trim();
}

impl Pool {
    fn trim(&mut self) {
        while self.mapped > self.limit && !self.idle.is_empty() {
            self.mapped -= self.idle.remove(0).len();
        }
    }

    fn take(&mut self, bytes: usize) -> MmapMut {
        if let Some(index) = self.idle.iter().rposition(|map| map.len() == bytes) {
            return self.idle.remove(index);
        }
        self.mapped += bytes;
        self.trim();
        let map = MmapMut::map_anon(bytes).unwrap_or_else(|_| {
            handle_alloc_error(Layout::array::<u8>(bytes).unwrap_or(Layout::new::<u8>()))
        });
        #[cfg(target_os = "linux")]
        if bytes >= HUGE_PAGE {
            // Only a hint, which saves page faults and TLB misses.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        map
    }
}

/// Page-aligned values whose initial content is unspecified.
pub struct Buffer {
    map: Option<MmapMut>,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        // Sizes are rounded up by at most a sixteenth, so that near misses share a buffer.
        let bytes = (len * size_of::<f32>()).max(1);
        let step = (bytes.next_power_of_two() / 32).clamp(4096, 8 * HUGE_PAGE);
        Self {
            map: Some(pool().take(bytes.next_multiple_of(step))),
            len,
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let mut pool = pool();
        pool.idle.extend(self.map.take());
        pool.trim();
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(self.map.as_deref().unwrap_or_default())[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(self.map.as_deref_mut().unwrap_or_default())[..self.len]
    }
}

thread_local! {
    static IDLE_SCRATCH: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// A small cache-aligned buffer of this thread's, taken without a lock. Its initial content is unspecified.
pub struct Scratch {
    values: Vec<f32>,
    start: usize,
    len: usize,
}

impl Scratch {
    pub fn new(len: usize) -> Self {
        let mut values = IDLE_SCRATCH.with_borrow_mut(Vec::pop).unwrap_or_default();
        let padded = len + CACHE_LINE / size_of::<f32>();
        if values.len() < padded {
            values = vec![0.0; padded];
        }
        let start = values.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        Self { values, start, len }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        IDLE_SCRATCH.with_borrow_mut(|idle| idle.push(std::mem::take(&mut self.values)));
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..self.start + self.len]
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..self.start + self.len]
    }
}
