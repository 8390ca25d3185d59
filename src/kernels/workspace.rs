//! The source of all large buffers, which counts the bytes in use.
//!
//! Buffers are reused, because faulting in fresh pages costs as much as filling them. They are
//! mapped directly, because an allocator may keep freed memory resident and break the memory limit.

use std::alloc::{Layout, handle_alloc_error};
use std::convert::Infallible;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bytemuck::Pod;
use memmap2::MmapMut;

use super::parallel;
use super::spill::{Residency, Spill};

const PAGE_BYTES: usize = 4096;
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Sizes are rounded up by at most one part in this many, so that similar ones share a buffer.
const ROUNDING_PARTS: usize = 16;
/// Workers that get a buffer however large it is.
const FEW_WORKERS: usize = 32;
/// Bytes per thread that the buffers of more workers than that may take together.
const THREAD_SHARE: usize = 9 << 20;

pub struct Workspace {
    memory: SharedPool,
    /// The buffers of a wave that does not fit in memory.
    files: Option<(Arc<Spill>, SharedPool)>,
}

#[derive(Clone)]
struct SharedPool(Arc<Mutex<Pool>>);

struct Pages {
    /// Only for a file. First, so that it is dropped before the map.
    residency: Option<Residency>,
    map: MmapMut,
}

#[derive(Default)]
struct Pool {
    /// Idle buffers, the oldest first.
    idle: Vec<Pages>,
    idle_bytes: usize,
    used_bytes: usize,
    most_used_bytes: usize,
    limit_bytes: usize,
}

impl Default for Workspace {
    fn default() -> Self {
        Self::new(256 << 20)
    }
}

impl Workspace {
    /// Bytes that a matrix under 64 KiB may take beyond `Matrix::row_bytes`, to fill its last page.
    pub const MATRIX_SLACK_BYTES: usize = PAGE_BYTES;

    /// Idle buffers are kept only while all buffers together fit in `limit_bytes`. A request is
    /// never refused.
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            memory: SharedPool::new(limit_bytes),
            files: None,
        }
    }

    /// From now on, the rows of a wave lie in files. Idle ones are kept while all fit in `limit_bytes`.
    pub fn spill_to(&mut self, spill: Spill, limit_bytes: usize) {
        self.files = Some((spill.into(), SharedPool::new(limit_bytes)));
    }

    /// The most bytes that were in use at once. Idle buffers do not count.
    pub fn high_water_mark(&self) -> usize {
        self.memory.lock().most_used_bytes
    }

    /// Gives all idle buffers back to the system.
    pub fn release_idle(&self) {
        self.memory.lock().trim(0);
        if let Some((_, pool)) = &self.files {
            pool.lock().trim(0);
        }
    }

    pub(super) fn buffer<T: Pod>(&self, len: usize) -> Buffer<T> {
        let Ok(buffer) = self
            .memory
            .buffer(len, |bytes| Ok::<_, Infallible>(map_pages(bytes)));
        buffer
    }

    /// Takes a buffer that grows with the wave. It fails if that needs a file, and none can be written.
    pub(super) fn wave_buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let Some((spill, pool)) = &self.files else {
            return Ok(self.buffer(len));
        };
        pool.buffer(len, |bytes| {
            let (map, residency) = spill.map(bytes)?;
            let residency = Some(residency);
            Ok(Pages { residency, map })
        })
    }

    /// Takes a buffer for each worker of a loop over `tasks`, so that no task waits for the pool's
    /// lock. If buffers are large and threads many, only some threads become workers, and the
    /// others help in their nested loops.
    pub(super) fn worker_buffers(&self, words: usize, tasks: usize) -> Vec<Buffer<u32>> {
        let threads = parallel::threads();
        let affordable = FEW_WORKERS.max(threads * THREAD_SHARE / Buffer::<u32>::bytes(words));
        let workers = tasks.min(threads).min(affordable);
        (0..workers).map(|_| self.buffer(words)).collect()
    }
}

impl SharedPool {
    fn new(limit_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(Pool {
            limit_bytes,
            ..Pool::default()
        })))
    }

    /// Takes idle pages of the right size, or else has `map` make them.
    fn buffer<T, E>(
        &self,
        len: usize,
        map: impl FnOnce(usize) -> Result<Pages, E>,
    ) -> Result<Buffer<T>, E> {
        let bytes = rounded_size(len * size_of::<T>());
        let mut pool = self.lock();
        let pages = pool.take_idle(bytes).map_or_else(|| map(bytes), Ok)?;
        pool.used_bytes += bytes;
        pool.most_used_bytes = pool.most_used_bytes.max(pool.used_bytes);
        Ok(Buffer {
            pages: Some(pages),
            len,
            pool: self.clone(),
            element: PhantomData,
        })
    }

    fn lock(&self) -> MutexGuard<'_, Pool> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pool {
    /// Without idle pages of this size, it makes room for new ones.
    fn take_idle(&mut self, bytes: usize) -> Option<Pages> {
        let Some(index) = self.idle.iter().rposition(|pages| pages.map.len() == bytes) else {
            self.trim(self.limit_bytes.saturating_sub(bytes));
            return None;
        };
        self.idle_bytes -= bytes;
        Some(self.idle.remove(index))
    }

    fn give_back(&mut self, pages: Pages) {
        self.used_bytes -= pages.map.len();
        self.idle_bytes += pages.map.len();
        self.idle.push(pages);
        self.trim(self.limit_bytes);
    }

    fn trim(&mut self, limit_bytes: usize) {
        while self.used_bytes + self.idle_bytes > limit_bytes && !self.idle.is_empty() {
            self.idle_bytes -= self.idle.remove(0).map.len();
        }
    }
}

/// The size of the buffer that serves a request for `bytes`: whole pages, and at least one.
fn rounded_size(bytes: usize) -> usize {
    let bytes = bytes.max(1);
    let power_below = bytes.next_power_of_two() / 2;
    let step = (power_below / ROUNDING_PARTS).clamp(PAGE_BYTES, 8 * HUGE_PAGE_BYTES);
    bytes.next_multiple_of(step)
}

/// `bytes` with their share of [`rounded_size`]'s rounding. A small buffer may take a page more.
pub fn with_rounding(bytes: usize) -> usize {
    bytes + bytes.div_ceil(ROUNDING_PARTS)
}

fn map_pages(bytes: usize) -> Pages {
    let Ok(map) = MmapMut::map_anon(bytes) else {
        handle_alloc_error(Layout::array::<u8>(bytes).unwrap_or(Layout::new::<u8>()))
    };
    if bytes >= HUGE_PAGE_BYTES {
        crate::system::prefer_huge_pages(&map);
    }
    Pages {
        residency: None,
        map,
    }
}

/// Page-aligned values whose initial content is unspecified. They return to their pool on drop.
pub struct Buffer<T> {
    /// The pages, until `drop` takes them.
    pages: Option<Pages>,
    len: usize,
    pool: SharedPool,
    element: PhantomData<T>,
}

impl<T> Buffer<T> {
    /// The most workspace bytes for up to `len` values.
    pub fn bytes(len: usize) -> usize {
        with_rounding(len * size_of::<T>()) + PAGE_BYTES
    }

    /// What must hear of each use, if the values lie in a file.
    #[inline(always)]
    pub(super) fn residency(&self) -> Option<&Residency> {
        self.pages.as_ref()?.residency.as_ref()
    }
}

impl<T: Pod> Buffer<T> {
    #[inline(always)]
    pub(super) fn values_and_residency(&mut self) -> (&mut [T], Option<&Residency>) {
        match &mut self.pages {
            Some(Pages { residency, map }) => (
                &mut bytemuck::cast_slice_mut(map)[..self.len],
                residency.as_ref(),
            ),
            None => (&mut [], None),
        }
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take() {
            self.pool.lock().give_back(pages);
        }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        let bytes = self.pages.as_ref().map(|pages| &pages.map[..]);
        &bytemuck::cast_slice(bytes.unwrap_or_default())[..self.len]
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        self.values_and_residency().0
    }
}

/// The memory that grows with the number of threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadBytes {
    /// Workspace bytes of each worker's buffer.
    pub buffer: usize,
    /// Bytes of `Scratch` that each thread may keep.
    pub scratch: usize,
}

impl ThreadBytes {
    pub fn max(self, other: Self) -> Self {
        Self {
            buffer: self.buffer.max(other.buffer),
            scratch: self.scratch.max(other.scratch),
        }
    }

    /// The most bytes for the buffers of all workers.
    pub fn in_workspace(self, threads: usize) -> usize {
        let shared = (FEW_WORKERS * self.buffer).max(threads * THREAD_SHARE);
        shared.min(threads * self.buffer)
    }

    pub fn total(self, threads: usize) -> usize {
        self.in_workspace(threads) + threads * self.scratch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_stays_within_its_bounds() {
        let near_powers = (1..36).flat_map(|power| (1 << power) - 1..(1 << power) + 2);
        for bytes in (0..300_000).step_by(61).chain(near_powers) {
            assert!((bytes..=Buffer::<u8>::bytes(bytes)).contains(&rounded_size(bytes)));
            if bytes >= ROUNDING_PARTS * PAGE_BYTES {
                assert!(rounded_size(bytes) <= with_rounding(bytes), "{bytes}");
            }
        }
    }

    #[test]
    fn idle_buffers_are_reused_and_give_way_to_those_in_use() {
        let workspace = Workspace::new(3 * PAGE_BYTES);
        workspace.buffer::<u8>(PAGE_BYTES)[0] = 7;
        assert_eq!(workspace.buffer::<u8>(PAGE_BYTES - 1)[0], 7);
        assert_eq!(workspace.memory.lock().idle_bytes, PAGE_BYTES);

        let too_large = workspace.buffer::<u8>(4 * PAGE_BYTES);
        assert_eq!(workspace.memory.lock().idle_bytes, 0);
        drop(too_large);
        assert_eq!(workspace.memory.lock().idle_bytes, 0);
    }
}
