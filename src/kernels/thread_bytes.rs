//! The memory that grows with the number of threads.
//!
//! A worker packs weights or keys into a buffer of its own, and other threads can then help it. So
//! where buffers are large and threads many, only some threads get one.

use super::parallel;
use super::pool::{self, Buffer};
use super::workspace::Workspace;

/// This many workers get a buffer of any size.
const FEW_WORKERS: usize = 32;
/// Beyond those, all buffers together take no more than this for each thread.
const THREAD_SHARE: usize = 9 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadBytes {
    /// A worker's buffer comes from the workspace.
    pub buffer: usize,
    /// Every thread may keep this much scratch memory.
    pub scratch: usize,
}

impl ThreadBytes {
    pub fn max(self, other: Self) -> Self {
        Self {
            buffer: self.buffer.max(other.buffer),
            scratch: self.scratch.max(other.scratch),
        }
    }

    /// Bounds the buffers of all workers.
    pub fn in_workspace(self, threads: usize) -> usize {
        let shared = (FEW_WORKERS * self.buffer).max(threads * THREAD_SHARE);
        shared.min(threads * self.buffer)
    }

    pub fn total(self, threads: usize) -> usize {
        self.in_workspace(threads) + threads * self.scratch
    }
}

/// Bounds a worker's buffer of this many words.
pub(super) fn buffer_bytes(words: usize) -> usize {
    pool::buffer_bound(words * size_of::<u32>())
}

/// Takes the buffers for the workers on `tasks`. They are all taken here, before the loop, so that
/// no two threads ever ask the workspace at once.
pub(super) fn worker_buffers(
    workspace: &Workspace,
    words: usize,
    tasks: usize,
) -> Vec<Buffer<u32>> {
    let threads = parallel::threads();
    let affordable = FEW_WORKERS.max(threads * THREAD_SHARE / buffer_bytes(words));
    let workers = tasks.min(threads).min(affordable);
    (0..workers).map(|_| workspace.buffer(words)).collect()
}
