//! Sizes waves and batches from the memory limit. A plan decides how fast results come, never what they are.
//!
//! ```text
//! limit = fixed memory + the model's resident pages + room for rows
//! ```

mod needs;
mod sizing;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::Result;

pub use self::needs::Needs;
use self::sizing::{MIB, Sizing};
use super::memory::Memory;
use super::read_ahead::Pace;
use crate::kernels::Workspace;
use crate::model::Model;

/// What the user has asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlanOptions {
    /// The bound on resident bytes. Without one, the plan takes most of what is available.
    pub limit: Option<usize>,
    /// The threads wanted. The plan takes fewer if their memory does not fit.
    pub threads: usize,
    /// The CPUs that the threads share. Without it, each thread has its own.
    pub cpus: Option<usize>,
    /// A number of chunks at whose every multiple a wave ends.
    pub boundaries: Option<usize>,
    /// Whether the first chunks give a result that is worth one more read of the model.
    pub wants_early_result: bool,
    /// The most chunks in a wave, if the model is cached and so small waves cost little.
    pub preferred_wave_chunks: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub limit: usize,
    pub threads: usize,
    pub peak_bytes: usize,
    /// The most workspace bytes in use at once.
    pub workspace_bytes: usize,
    pub wave_rows: usize,
    pub batch_rows: usize,
    /// Rows of the largest wave that fits, which bounds a wave from a checkpoint.
    pub max_rows: usize,
    /// Whether the page cache can hold the model, which makes further waves cheap.
    pub is_cached: bool,
    /// The most bytes of the wave in temporary files, or 0 if it fits in memory.
    pub spilled_bytes: usize,
    pub(super) read_ahead: Pace,
    boundaries: Option<usize>,
    starts_small: bool,
    /// The most resident bytes of the model, unless all of it may be.
    window: Option<usize>,
    /// The most workspace bytes in idle buffers.
    idle_bytes: usize,
}

impl Plan {
    pub fn new(needs: &Needs, options: &PlanOptions, memory: Memory) -> Result<Self> {
        let spilled = Sizing::spilled_if_better(needs, memory, options);
        let spilled_bytes = spilled.as_ref().map_or(0, |_| needs.wave_bytes(needs.rows));
        let needs = spilled.as_ref().unwrap_or(needs);
        let ceiling = options.limit.unwrap_or(memory.available);
        let sizing = Sizing::with_threads_that_fit(needs, memory, options, ceiling);
        let threads = sizing.threads;
        let limit = sizing.limit(options.limit)?;
        let is_cached = sizing.is_cached(limit);
        let window = sizing.window(limit);
        let bytes_besides_rows = sizing.fixed_bytes() + window.unwrap_or(needs.model_bytes);
        let room = limit - bytes_besides_rows;

        let batch_rows = sizing.batch_rows(room, is_cached);
        let wave_room = room - needs.batch_bytes(batch_rows);
        let mut wave_rows = sizing.timely_rows().min(wave_room / needs.wave_bytes(1));
        if is_cached {
            let preferred_rows = options
                .preferred_wave_chunks
                .map_or(usize::MAX, |chunks| chunks * needs.context);
            let small_rows = sizing.small_wave_rows().min(preferred_rows);
            wave_rows = wave_rows.min(small_rows.max(needs.least_rows));
        }

        let row_bytes = needs.wave_bytes(wave_rows) + needs.batch_bytes(batch_rows);
        let worker_bytes = needs.footprint.per_thread.in_workspace(threads);
        // Idle buffers of other sizes save page faults, and unmapping, which only one thread can do.
        let idle_bytes = (row_bytes + worker_bytes)
            .min(threads.max(8) * 64 * MIB)
            .min(room.saturating_sub(row_bytes));
        let peak_bytes = (bytes_besides_rows + row_bytes + idle_bytes).max(memory.peak_resident);
        let most_wave_room = wave_room + ceiling.saturating_sub(limit);
        Ok(Self {
            limit,
            threads,
            peak_bytes,
            workspace_bytes: row_bytes + needs.fixed_workspace_bytes + worker_bytes,
            wave_rows,
            batch_rows,
            max_rows: most_wave_room / needs.wave_bytes(1),
            is_cached,
            spilled_bytes,
            read_ahead: sizing.read_ahead(wave_rows, peak_bytes),
            boundaries: options.boundaries,
            starts_small: options.wants_early_result
                && !is_cached
                && sizing.is_reading_cheap(wave_rows),
            window,
            idle_bytes,
        })
    }

    /// Plans jobs that run one after the other. An error names a limit that is enough for all of them.
    pub fn for_each<const N: usize>(
        jobs: &[Needs; N],
        options: &PlanOptions,
        memory: Memory,
    ) -> Result<[Self; N]> {
        let least_limit = |needs: &&Needs| {
            let spilled = Sizing::spilled_if_better(needs, memory, options);
            Sizing::with_threads_that_fit(spilled.as_ref().unwrap_or(needs), memory, options, 0)
                .least_limit()
        };
        if let Some(largest) = jobs.iter().rev().max_by_key(least_limit) {
            Self::new(largest, options, memory)?;
        }
        Ok(jobs
            .each_ref()
            .map(|needs| Self::new(needs, options, memory).expect("a larger job fits")))
    }

    /// Makes a workspace that keeps no more than planned.
    pub fn workspace(&self) -> Workspace {
        Workspace::new(self.workspace_bytes + self.idle_bytes)
    }

    /// From now on, keeps no more of the models resident than planned.
    pub fn limit_pages(&self, models: &[&Model]) {
        if let Some(window) = self.window {
            for model in models {
                // The pager does not know of pages that were read while it had no limit.
                model.gguf.release();
                model.pager.limit(window / models.len());
            }
        }
    }

    /// Gives the chunks of the wave that starts at `first`. Waves up to the next boundary are of similar size.
    pub fn wave(&self, chunks: &[Vec<u32>], first: usize) -> Range<usize> {
        let boundary = self
            .boundaries
            .map_or(usize::MAX, |step| (first + 1).next_multiple_of(step));
        let left = &chunks[first..boundary.min(chunks.len())];
        let longest = left
            .iter()
            .take(self.wave_rows)
            .map(Vec::len)
            .max()
            .unwrap_or(1);
        let mut most = (self.wave_rows / longest).max(1);
        if self.starts_small && first == 0 {
            most = most.min(2);
        }
        first..first + even_share(left.len(), most)
    }

    /// Lists the waves from the chunk `first` on.
    pub fn waves<'a>(
        &'a self,
        chunks: &'a [Vec<u32>],
        first: usize,
    ) -> impl Iterator<Item = Range<usize>> + 'a {
        let wave_from = |first: usize| (first < chunks.len()).then(|| self.wave(chunks, first));
        std::iter::successors(wave_from(first), move |wave| wave_from(wave.end))
    }
}

/// Cuts `total` into the fewest similar parts of at most `most`, and gives the size of the first.
pub fn even_share(total: usize, most: usize) -> usize {
    let parts = total.div_ceil(most).max(1);
    total.div_ceil(parts)
}
