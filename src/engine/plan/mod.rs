//! Sizes waves and batches from the memory limit. A plan decides how fast results come, never what they are.
//!
//! ```text
//! limit = fixed memory + the model's resident pages + room for rows
//! ```

mod sizing;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::Result;

use self::sizing::{MIB, Sizing};
use super::memory::Memory;
use super::needs::Needs;
use super::read_ahead::Pace;
use crate::kernels::Workspace;
use crate::model::Model;

/// Where small waves cost little, one has no more probes than this.
const SMALL_WAVE_PROBES: usize = 48;

/// What the user has asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlanOptions {
    /// Without a limit, the plan takes most of what is available.
    pub limit: Option<usize>,
    /// The plan takes fewer if the memory is too small for these.
    pub threads: usize,
    /// The CPUs that the threads share. Without it, each thread has its own.
    pub cpus: Option<usize>,
    /// Waves end at multiples of this many chunks.
    pub boundaries: Option<usize>,
    /// Whether the first chunks give a result that is worth one more read of the model.
    pub wants_early_result: bool,
    /// Waves have no more chunks than this, where small waves cost little.
    pub preferred_wave_chunks: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub limit: usize,
    pub threads: usize,
    pub peak_bytes: usize,
    /// The workspace never has more than this in use.
    pub workspace_bytes: usize,
    pub wave_rows: usize,
    pub batch_rows: usize,
    /// This many rows of chunks fit, so a resumed wave may have as many.
    pub max_rows: usize,
    /// This is the same for probes.
    pub max_probe_rows: usize,
    /// Whether the page cache can hold the model, which makes further waves cheap.
    pub is_cached: bool,
    pub(super) read_ahead: Pace,
    boundaries: Option<usize>,
    starts_small: bool,
    /// Only this much of the model may be resident. With `None`, all of it may.
    window: Option<usize>,
    /// The workspace may keep this much in idle buffers.
    idle_bytes: usize,
    probes_per_wave: usize,
}

impl Plan {
    pub fn new(needs: &Needs, options: &PlanOptions, memory: Memory) -> Result<Self> {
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
        let per_chunk_row = needs.bytes_per_chunk_row();
        let per_probe_row = needs.footprint.per_wave_row;
        let timely_rows = sizing.timely_rows();
        let mut wave_rows = timely_rows.min(wave_room / per_chunk_row);
        let mut probes = needs.probes;
        if is_cached {
            let preferred_rows = options
                .preferred_wave_chunks
                .map_or(usize::MAX, |chunks| chunks * needs.context);
            wave_rows = wave_rows.min(sizing.small_wave_rows()).min(preferred_rows);
            probes = probes.min(SMALL_WAVE_PROBES);
        }
        let probe_wave_rows = timely_rows
            .min(wave_room / per_probe_row)
            .min((1 + probes) * needs.probe_rows);

        let wave_bytes = (wave_rows * per_chunk_row).max(probe_wave_rows * per_probe_row);
        let row_bytes = wave_bytes + needs.batch_bytes(batch_rows);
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
            max_rows: most_wave_room / per_chunk_row,
            max_probe_rows: most_wave_room / per_probe_row,
            is_cached,
            read_ahead: sizing.read_ahead(wave_rows, peak_bytes),
            boundaries: options.boundaries,
            starts_small: options.wants_early_result
                && !is_cached
                && sizing.is_reading_cheap(wave_rows),
            window,
            idle_bytes,
            // One copy of the sequences is the clean one.
            probes_per_wave: (probe_wave_rows / needs.probe_rows.max(1)).max(2) - 1,
        })
    }

    /// Gives the smallest limit for which there is a plan.
    pub fn least_limit(needs: &Needs, memory: Memory) -> usize {
        Sizing::with_threads_that_fit(needs, memory, &PlanOptions::default(), 0).least_limit()
    }

    /// Limits the models' resident pages, and makes a workspace that keeps no more than planned.
    pub fn enforce<'a>(&self, models: impl IntoIterator<Item = &'a Model>) -> Workspace {
        if let Some(window) = self.window {
            let models: Vec<_> = models.into_iter().collect();
            for model in &models {
                model.pager.limit(window / models.len());
            }
        }
        Workspace::new(self.workspace_bytes + self.idle_bytes)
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

    /// Says how many of the `left` probes go into the next wave.
    pub fn probes_in_wave(&self, left: usize) -> usize {
        even_share(left, self.probes_per_wave)
    }
}

/// Cuts `total` into the fewest similar parts of at most `most`, and gives the size of the first.
fn even_share(total: usize, most: usize) -> usize {
    let parts = total.div_ceil(most).max(1);
    total.div_ceil(parts)
}
