//! Large buffers that are reused, because faulting in fresh pages costs as much as filling them.
//!
//! They are mapped directly: an allocator may keep freed memory resident, which would break the
//! memory limit.

use std::alloc::{Layout, handle_alloc_error};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use memmap2::MmapMut;

/// Every buffer is a whole number of these, and at least one.
pub const PAGE_BYTES: usize = 4096;
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// A size is rounded up by at most one part in this many, so that near misses share a buffer.
const ROUNDING_PARTS: usize = 16;

/// The size of the buffer that serves a request for `bytes`.
fn rounded_size(bytes: usize) -> usize {
    let bytes = bytes.max(1);
    let power_below = bytes.next_power_of_two() / 2;
    let step = (power_below / ROUNDING_PARTS).clamp(PAGE_BYTES, 8 * HUGE_PAGE_BYTES);
    bytes.next_multiple_of(step)
}

/// The most that `bytes` take as a share of a buffer. A small buffer may take a page more than its
/// shares together.
pub fn share_bound(bytes: usize) -> usize {
    bytes + bytes.div_ceil(ROUNDING_PARTS)
}

/// The most that a buffer of up to `bytes` takes.
pub fn buffer_bound(bytes: usize) -> usize {
    share_bound(bytes) + PAGE_BYTES
}

/// A handle to a set of buffers. Clones share the set.
#[derive(Clone)]
pub struct Pool(Arc<Mutex<PoolState>>);

struct PoolState {
    /// The buffer that has been idle for longest comes first.
    idle: Vec<MmapMut>,
    idle_bytes: usize,
    used_bytes: usize,
    most_used_bytes: usize,
    limit_bytes: usize,
}

impl Pool {
    /// Idle buffers go back to the system whenever all buffers together exceed `limit_bytes`.
    pub fn new(limit_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(PoolState {
            idle: Vec::new(),
            idle_bytes: 0,
            used_bytes: 0,
            most_used_bytes: 0,
            limit_bytes,
        })))
    }

    pub fn take<T: Pod>(&self, len: usize) -> Buffer<T> {
        let map = self.lock().take(rounded_size(len * size_of::<T>()));
        Buffer {
            map: Some(map),
            len,
            pool: self.clone(),
            element: PhantomData,
        }
    }

    pub fn most_used_bytes(&self) -> usize {
        self.lock().most_used_bytes
    }

    pub fn release_idle(&self) {
        let mut state = self.lock();
        state.idle.clear();
        state.idle_bytes = 0;
    }

    fn lock(&self) -> MutexGuard<'_, PoolState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PoolState {
    fn take(&mut self, bytes: usize) -> MmapMut {
        self.used_bytes += bytes;
        self.most_used_bytes = self.most_used_bytes.max(self.used_bytes);
        if let Some(index) = self.idle.iter().rposition(|map| map.len() == bytes) {
            self.idle_bytes -= bytes;
            return self.idle.remove(index);
        }
        self.trim();
        map_pages(bytes)
    }

    fn give_back(&mut self, map: MmapMut) {
        self.used_bytes -= map.len();
        self.idle_bytes += map.len();
        self.idle.push(map);
        self.trim();
    }

    fn trim(&mut self) {
        while self.used_bytes + self.idle_bytes > self.limit_bytes && !self.idle.is_empty() {
            self.idle_bytes -= self.idle.remove(0).len();
        }
    }
}

fn map_pages(bytes: usize) -> MmapMut {
    let Ok(map) = MmapMut::map_anon(bytes) else {
        handle_alloc_error(Layout::array::<u8>(bytes).unwrap_or(Layout::new::<u8>()))
    };
    #[cfg(target_os = "linux")]
    if bytes >= HUGE_PAGE_BYTES {
        // This is only a hint, which saves page faults and TLB misses.
        let _ = map.advise(memmap2::Advice::HugePage);
    }
    map
}

/// Page-aligned values whose initial content is unspecified. They return to their pool on drop.
pub struct Buffer<T> {
    /// This is `None` only while the buffer is dropped.
    map: Option<MmapMut>,
    len: usize,
    pool: Pool,
    element: PhantomData<T>,
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if let Some(map) = self.map.take() {
            self.pool.lock().give_back(map);
        }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &bytemuck::cast_slice(self.map.as_deref().unwrap_or_default())[..self.len]
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(self.map.as_deref_mut().unwrap_or_default())[..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_stays_within_its_bounds() {
        let near_powers = (1..36).flat_map(|power| (1 << power) - 1..(1 << power) + 2);
        for bytes in (0..300_000).step_by(61).chain(near_powers) {
            assert!((bytes..=buffer_bound(bytes)).contains(&rounded_size(bytes)));
            if bytes >= ROUNDING_PARTS * PAGE_BYTES {
                assert!(rounded_size(bytes) <= share_bound(bytes), "{bytes}");
            }
        }
    }

    #[test]
    fn idle_buffers_are_reused_and_give_way_to_those_in_use() {
        let pool = Pool::new(3 * PAGE_BYTES);
        pool.take::<u8>(PAGE_BYTES)[0] = 7;
        assert_eq!(pool.take::<u8>(PAGE_BYTES - 1)[0], 7);
        assert_eq!(pool.lock().idle_bytes, PAGE_BYTES);

        let too_large = pool.take::<u8>(4 * PAGE_BYTES);
        assert_eq!(pool.lock().idle_bytes, 0);
        drop(too_large);
        assert_eq!(pool.lock().idle_bytes, 0);
    }
}
