//! The steps that lead to a plan: how much memory each part takes, and how large it is worth making.

use anyhow::{Result, bail};

use super::{Needs, PlanOptions};
use crate::engine::memory::Memory;
use crate::engine::read_ahead::Pace;
use crate::gguf::LARGE_PAGE;

pub const MIB: usize = 1 << 20;
/// On few threads, more rows at once gain nothing.
const BATCH_ROWS: usize = 4096;
/// With this many rows for each thread, even a narrow product has a few large blocks for each.
const ROWS_PER_THREAD: usize = 64;
/// Small waves give early results. These sizes keep decoding the weights to a few percent of the work.
const SMALL_WAVE_ROWS: usize = 4096;
const ROWS_PER_EXPERT: f64 = 512.0;
/// Cautious guesses, in multiply-adds and in bytes, used only to judge what takes long.
const WORK_PER_THREAD_SECOND: f64 = 4e10;
const READ_BYTES_PER_SECOND: f64 = 1e9;
/// Checkpoints fall between layers, so no layer may take much longer than this.
const LAYER_SECONDS: f64 = 240.0;
/// Weights that are read much earlier than this may be evicted before their turn, and are then read twice.
const LEAD_SECONDS: f64 = 3.0;
/// With this many large pages in flight, a disk that takes 10 ms for each gives 3 GB/s.
const MOST_READERS: usize = 16;

/// The last quarter is for the page cache, which reading ahead needs, and for other programs.
fn default_limit(memory: Memory) -> usize {
    memory.available / 4 * 3
}

#[derive(Clone, Copy)]
pub struct Sizing<'a> {
    needs: &'a Needs,
    memory: Memory,
    pub threads: usize,
    /// The threads that run at one time.
    running: usize,
}

impl<'a> Sizing<'a> {
    /// Threads beyond the first may take half of the memory that is left under the `ceiling`.
    pub fn with_threads_that_fit(
        needs: &'a Needs,
        memory: Memory,
        options: &PlanOptions,
        ceiling: usize,
    ) -> Self {
        let with = |threads| Self {
            needs,
            memory,
            threads,
            running: options.cpus.map_or(threads, |cpus| cpus.min(threads)),
        };
        let one = with(1);
        let allowed = one.fixed_bytes() + ceiling.saturating_sub(one.least_limit()) / 2;
        let mut candidates = (2..=options.threads).rev().map(with);
        candidates
            .find(|sizing| sizing.fixed_bytes() <= allowed)
            .unwrap_or(one)
    }

    /// Gives the needs with the wave in files, if that saves memory, and if the wave would otherwise not fit beside all
    /// threads and a whole batch.
    pub fn spilled_if_better(
        needs: &Needs,
        memory: Memory,
        options: &PlanOptions,
    ) -> Option<Needs> {
        let spilled = needs.may_spill.then(|| needs.spilled())?;
        let sizing =
            |needs, ceiling| Sizing::with_threads_that_fit(needs, memory, options, ceiling);
        let at_full_speed = sizing(needs, usize::MAX);
        let wanted = at_full_speed.least_limit()
            + needs.batch_bytes(at_full_speed.useful_batch_rows().min(needs.rows));
        let saves = sizing(&spilled, 0).least_limit() < sizing(needs, 0).least_limit();
        (saves && wanted > options.limit.unwrap_or(default_limit(memory))).then_some(spilled)
    }

    fn readers(&self) -> usize {
        self.threads.clamp(2, MOST_READERS)
    }

    /// Counts the memory that does not depend on the number of rows, apart from the model's pages.
    pub fn fixed_bytes(&self) -> usize {
        let needs = self.needs;
        let page = needs.model_bytes.min(LARGE_PAGE);
        // A thread holds on to the rows that it is decoding, and to the large page that they end in.
        let pages = 128 * needs.stored_row_bytes + page;
        let stack = MIB;
        let for_threads =
            needs.footprint.per_thread.total(self.threads) + self.threads * (pages + stack);
        let for_job = needs.fixed_bytes + needs.fixed_workspace_bytes;
        self.memory.resident + for_job + for_threads + self.readers() * page + 8 * MIB
    }

    fn least_window(&self) -> usize {
        self.needs.model_bytes.min(8 * MIB)
    }

    /// Gives the smallest limit that works.
    pub fn least_limit(&self) -> usize {
        let needs = self.needs;
        let rows = needs.wave_bytes(needs.least_rows) + needs.batch_bytes(needs.context);
        (self.fixed_bytes() + self.least_window() + rows).max(self.memory.peak_resident)
    }

    /// Checks the limit that was asked for, or chooses one.
    pub fn limit(&self, asked: Option<usize>) -> Result<usize> {
        let least = self.least_limit();
        let ceiling = asked.unwrap_or(self.memory.available);
        if ceiling < least {
            let cause = if asked.is_some() {
                "the memory limit is"
            } else {
                "the memory available is"
            };
            // What is resident at the start varies a little from run to run.
            let enough = (least + least / 100).div_ceil(MIB) + 2;
            let Needs {
                least_wave, remedy, ..
            } = self.needs;
            bail!(
                "{cause} {} MiB, too little for {least_wave}; the smallest limit that works is {enough}MiB, and {remedy}",
                ceiling / MIB
            );
        }
        Ok(asked.unwrap_or(default_limit(self.memory)).max(least))
    }

    /// Gives the size of a wave that is just large enough to run at full speed.
    pub fn small_wave_rows(&self) -> usize {
        let needs = self.needs;
        // Each token goes through about `work / weights` of the experts.
        let for_experts = (ROWS_PER_EXPERT * needs.weights / needs.work) as usize;
        let batch_rows = self.useful_batch_rows();
        // A few rows beyond whole batches would make all batches smaller.
        let rows = SMALL_WAVE_ROWS.max(for_experts) * needs.speedup;
        let batches = (rows + batch_rows / 2) / batch_rows;
        let wanted = (batches.max(1) * batch_rows).max(needs.efficient_rows);
        wanted.min(needs.rows).max(needs.least_rows)
    }

    fn bytes_with_small_waves(&self) -> usize {
        let wave = self.needs.wave_bytes(self.small_wave_rows());
        self.fixed_bytes() + wave + self.needs.batch_bytes(BATCH_ROWS)
    }

    pub fn is_cached(&self, limit: usize) -> bool {
        self.needs.model_bytes + self.bytes_with_small_waves().min(limit) <= self.memory.available
    }

    /// Says how much of the model may be resident, unless all of it fits with room to spare.
    pub fn window(&self, limit: usize) -> Option<usize> {
        let fits_easily = self.needs.model_bytes + 2 * self.bytes_with_small_waves() <= limit;
        if fits_easily && self.is_cached(limit) {
            return None;
        }
        let spare = limit - self.least_limit();
        Some((self.least_window() + spare / 16).min(512 * MIB))
    }

    fn useful_batch_rows(&self) -> usize {
        BATCH_ROWS.max(ROWS_PER_THREAD * self.threads)
    }

    /// A batch leaves enough for the smallest wave. It takes at most half of the room, or a quarter
    /// if each further wave costs a read of the model.
    pub fn batch_rows(&self, room: usize, is_cached: bool) -> usize {
        let needs = self.needs;
        let per_batch_row = needs.footprint.per_batch_row;
        let share = room / if is_cached { 2 } else { 4 };
        let in_share = share / (per_batch_row + needs.wave_bytes(1));
        let beside_least_wave = (room - needs.wave_bytes(needs.least_rows)) / per_batch_row;
        self.useful_batch_rows()
            .min(needs.rows)
            .min(in_share)
            .min(beside_least_wave)
            .max(needs.context)
    }

    /// Rows of the largest wave that gets through a layer within [`LAYER_SECONDS`].
    pub fn timely_rows(&self) -> usize {
        let needs = self.needs;
        let timely = (LAYER_SECONDS * needs.layers as f64 / self.wave_seconds(1)) as usize;
        timely.min(needs.rows).max(needs.least_rows)
    }

    /// Takes each thread to have a CPU, so that a dry run with `-t` shows the waves of a larger machine.
    fn wave_seconds(&self, rows: usize) -> f64 {
        rows as f64 * self.needs.work / (WORK_PER_THREAD_SECOND * self.threads as f64)
    }

    /// Whether one more read of the model is small beside the work on a wave.
    pub fn is_reading_cheap(&self, wave_rows: usize) -> bool {
        let read_seconds = self.needs.model_bytes as f64 / READ_BYTES_PER_SECOND;
        self.wave_seconds(wave_rows) > 10.0 * read_seconds
    }

    pub fn read_ahead(&self, wave_rows: usize, peak_bytes: usize) -> Pace {
        let seconds = self.wave_seconds(wave_rows) * self.threads as f64 / self.running as f64;
        let used_per_second = self.needs.model_bytes as f64 / seconds;
        let page_cache = self.memory.available.saturating_sub(peak_bytes);
        Pace {
            lead: ((used_per_second * LEAD_SECONDS) as usize).max(256 * MIB),
            most: (page_cache / 3).clamp(16 * MIB, 4096 * MIB),
            readers: self.readers(),
        }
    }
}
