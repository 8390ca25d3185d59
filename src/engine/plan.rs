//! Sizes waves and batches from the memory limit. A plan decides how fast results come, never what they are.
//!
//! ```text
//! limit = fixed memory + the model's resident pages + room for rows
//! ```

use std::ops::Range;

use anyhow::{Result, bail};

use super::memory::Memory;
use super::needs::Needs;
use super::read_ahead::Distances;
use crate::gguf::LARGE_PAGE;
use crate::kernels::Workspace;
use crate::model::{Footprint, Model};

const MIB: usize = 1 << 20;
/// More rows at once gain nothing, and outgrow the L3 cache.
const BATCH_ROWS: usize = 2048;
/// Small waves give early results. These sizes keep decoding the weights to a few percent of the work.
const SMALL_WAVE_ROWS: usize = 4096;
const ROWS_PER_EXPERT: f64 = 512.0;
const SMALL_WAVE_PROBES: usize = 48;
/// These two are cautious guesses, used only to judge what is long.
const WORK_PER_THREAD_SECOND: f64 = 4e10;
const READ_BYTES_PER_SECOND: f64 = 1e9;
/// Checkpoints fall between layers, so no layer may take much longer than this.
const LAYER_SECONDS: f64 = 240.0;
/// Weights that are read much earlier than this may be evicted before their turn, and are then read twice.
const LEAD_SECONDS: f64 = 3.0;

/// What the user has asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlanOptions {
    /// Without a limit, the plan takes most of what is available.
    pub limit: Option<usize>,
    pub threads: usize,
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
    pub peak_bytes: usize,
    /// The workspace never has more than this in use.
    pub workspace_bytes: usize,
    pub wave_rows: usize,
    pub batch_rows: usize,
    /// This many rows fit, so a resumed wave may have as many.
    pub max_rows: usize,
    /// Whether the page cache can hold the model, which makes further waves cheap.
    pub is_cached: bool,
    pub(super) read_ahead: Distances,
    boundaries: Option<usize>,
    starts_small: bool,
    /// Only this much of the model may be resident. With `None`, all of it may.
    window: Option<usize>,
    /// The workspace may keep this much in idle buffers.
    idle_bytes: usize,
    probes_per_wave: usize,
}

/// The steps that lead to a [`Plan`].
struct Sizing<'a> {
    needs: &'a Needs,
    memory: Memory,
    threads: usize,
}

impl Plan {
    pub fn new(needs: &Needs, options: &PlanOptions, memory: Memory) -> Result<Self> {
        let sizing = Sizing {
            needs,
            memory,
            threads: options.threads,
        };
        let ceiling = options.limit.unwrap_or(memory.available);
        let limit = sizing.limit(options.limit)?;
        let is_cached = sizing.is_cached(limit);
        let window = sizing.window(limit);
        let bytes_besides_rows = sizing.fixed_bytes() + window.unwrap_or(needs.model_bytes);
        let room = limit - bytes_besides_rows;

        let batch_rows = sizing.batch_rows(room);
        let largest_rows = sizing.largest_wave_rows(room, batch_rows);
        let mut wave_rows = largest_rows;
        let mut probes = needs.probes;
        if is_cached {
            let preferred_rows = options
                .preferred_wave_chunks
                .map_or(usize::MAX, |chunks| chunks * needs.context);
            wave_rows = wave_rows.min(sizing.small_wave_rows()).min(preferred_rows);
            probes = probes.min(SMALL_WAVE_PROBES);
        }
        let probe_wave_rows = largest_rows.min((1 + probes) * needs.probe_rows);

        let row_bytes = needs.row_bytes(wave_rows.max(probe_wave_rows), batch_rows);
        // Idle buffers of other sizes save page faults.
        let idle_bytes = row_bytes.min(512 * MIB).min(room.saturating_sub(row_bytes));
        let peak_bytes = (bytes_besides_rows + row_bytes + idle_bytes).max(memory.peak_resident);
        Ok(Self {
            limit,
            peak_bytes,
            workspace_bytes: row_bytes
                + needs.fixed_workspace_bytes
                + options.threads * needs.footprint.per_thread,
            wave_rows,
            batch_rows,
            max_rows: sizing.rows_in(room + ceiling.saturating_sub(limit), batch_rows),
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

    /// Limits the models' resident pages, and makes a workspace that keeps no more than planned.
    pub fn enforce(&self, models: &[Model]) -> Workspace {
        if let Some(window) = self.window {
            for model in models {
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

impl Sizing<'_> {
    /// Counts the memory that does not depend on the number of rows, apart from the model's pages.
    fn fixed_bytes(&self) -> usize {
        let needs = self.needs;
        // A thread holds on to the rows that it is decoding, and to the large page that they end in.
        let pages = 128 * needs.stored_row_bytes + needs.model_bytes.min(LARGE_PAGE);
        let stack = MIB;
        let per_thread = needs.footprint.per_thread + pages + stack;
        let for_job = needs.fixed_bytes + needs.fixed_workspace_bytes;
        self.memory.resident + for_job + self.threads * per_thread + 8 * MIB
    }

    fn least_window(&self) -> usize {
        self.needs.model_bytes.min(8 * MIB)
    }

    /// Gives the smallest limit that works.
    fn least_limit(&self) -> usize {
        let rows = self
            .needs
            .row_bytes(self.needs.least_rows(), self.needs.context);
        (self.fixed_bytes() + self.least_window() + rows).max(self.memory.peak_resident)
    }

    /// Checks the limit that was asked for, or chooses one.
    fn limit(&self, asked: Option<usize>) -> Result<usize> {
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
            bail!(
                "{cause} {} MiB, too little for one chunk; the smallest limit that works is {enough}MiB, \
                 and fewer threads or a smaller -c need less",
                ceiling / MIB
            );
        }
        // The last quarter is for the page cache, which reading ahead needs, and for other programs.
        Ok(asked.unwrap_or(self.memory.available / 4 * 3).max(least))
    }

    /// Gives the size of a wave that is just large enough to run at full speed.
    fn small_wave_rows(&self) -> usize {
        let needs = self.needs;
        // Each token goes through about `work / weights` of the experts.
        let for_experts = (ROWS_PER_EXPERT * needs.weights / needs.work) as usize;
        let wanted = SMALL_WAVE_ROWS.max(for_experts).max(64 * self.threads);
        wanted.min(needs.tokens).max(needs.least_rows())
    }

    fn bytes_with_small_waves(&self) -> usize {
        self.fixed_bytes() + self.needs.row_bytes(self.small_wave_rows(), BATCH_ROWS)
    }

    fn is_cached(&self, limit: usize) -> bool {
        self.needs.model_bytes + self.bytes_with_small_waves().min(limit) <= self.memory.available
    }

    /// Says how much of the model may be resident, unless all of it fits with room to spare.
    fn window(&self, limit: usize) -> Option<usize> {
        let fits_easily = self.needs.model_bytes + 2 * self.bytes_with_small_waves() <= limit;
        if fits_easily && self.is_cached(limit) {
            return None;
        }
        let spare = limit - self.least_limit();
        Some((self.least_window() + spare / 16).min(512 * MIB))
    }

    /// A batch takes at most half of the room, and leaves enough for the smallest wave.
    fn batch_rows(&self, room: usize) -> usize {
        let needs = self.needs;
        let Footprint {
            per_wave_row,
            per_batch_row,
            ..
        } = needs.footprint;
        let in_half = room / 2 / (per_batch_row + per_wave_row);
        let beside_least_wave = (room - needs.least_rows() * per_wave_row) / per_batch_row;
        let useful = BATCH_ROWS.max(32 * self.threads).min(needs.most_rows());
        useful
            .min(in_half)
            .min(beside_least_wave)
            .max(needs.context)
    }

    /// Counts the rows of a wave that fit in `room` beside a batch.
    fn rows_in(&self, room: usize, batch_rows: usize) -> usize {
        (room - self.needs.row_bytes(0, batch_rows)) / self.needs.footprint.per_wave_row
    }

    /// The largest wave is bounded by memory, by the time that one layer may take, and by the job.
    fn largest_wave_rows(&self, room: usize, batch_rows: usize) -> usize {
        let needs = self.needs;
        let timely = (LAYER_SECONDS * needs.layers as f64 / self.wave_seconds(1)) as usize;
        let fitting = self.rows_in(room, batch_rows);
        fitting
            .min(timely)
            .min(needs.most_rows())
            .max(needs.least_rows())
    }

    fn wave_seconds(&self, rows: usize) -> f64 {
        rows as f64 * self.needs.work / (WORK_PER_THREAD_SECOND * self.threads as f64)
    }

    /// Whether one more read of the model is small beside the work on a wave.
    fn is_reading_cheap(&self, wave_rows: usize) -> bool {
        let read_seconds = self.needs.model_bytes as f64 / READ_BYTES_PER_SECOND;
        self.wave_seconds(wave_rows) > 10.0 * read_seconds
    }

    fn read_ahead(&self, wave_rows: usize, peak_bytes: usize) -> Distances {
        let used_per_second = self.needs.model_bytes as f64 / self.wave_seconds(wave_rows);
        let page_cache = self.memory.available.saturating_sub(peak_bytes);
        Distances {
            lead: ((used_per_second * LEAD_SECONDS) as usize).max(256 * MIB),
            most: (page_cache / 3).clamp(16 * MIB, 4096 * MIB),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    /// This is about DeepSeek-V3 in Q8_0, on 213 chunks.
    fn giant() -> Needs {
        Needs {
            footprint: Footprint {
                per_wave_row: 150_000,
                per_batch_row: 400_000,
                per_thread: 20 * MIB,
            },
            work: 4e10,
            context: 512,
            tokens: 213 * 512,
            model_bytes: 665 * GIB,
            weights: 6.7e11,
            layers: 61,
            fixed_bytes: 5 * GIB,
            fixed_workspace_bytes: 0,
            probes: 0,
            probe_rows: 0,
            stored_row_bytes: 20_000,
        }
    }

    fn memory(available: usize) -> Memory {
        Memory {
            available,
            resident: 50 * MIB,
            peak_resident: 60 * MIB,
        }
    }

    fn options(limit: Option<usize>) -> PlanOptions {
        PlanOptions {
            limit,
            threads: 8,
            wants_early_result: true,
            ..PlanOptions::default()
        }
    }

    fn wave_lens(options: PlanOptions, available: usize, chunks: usize) -> Vec<usize> {
        let plan = Plan::new(&giant(), &options, memory(available)).unwrap();
        assert!(plan.peak_bytes <= available);
        plan.waves(&vec![vec![0; 512]; chunks], 0)
            .map(|wave| wave.len())
            .collect()
    }

    #[test]
    fn a_giant_model_is_read_a_few_times_and_a_cached_one_often() {
        assert_eq!(wave_lens(options(None), 30 * GIB, 213), [2, 211]);
        let patient = PlanOptions {
            wants_early_result: false,
            ..options(None)
        };
        assert_eq!(wave_lens(patient, 30 * GIB, 213), [213]);
        let cached = wave_lens(options(None), 1000 * GIB, 213);
        assert!(cached.iter().all(|chunks| (15..=16).contains(chunks)));
    }

    #[test]
    fn the_limit_that_a_refusal_names_works_and_is_tight() {
        let plan = |limit| Plan::new(&giant(), &options(Some(limit)), memory(30 * GIB));
        let refusal = plan(GIB).unwrap_err().to_string();
        let (_, after) = refusal.split_once("works is ").unwrap();
        let (digits, _) = after.split_once("MiB").unwrap();
        let named: usize = digits.parse().unwrap();
        assert!(plan(named * MIB * 98 / 100).is_err());
        for limit in (named * MIB..40 * GIB).step_by(97 * MIB) {
            let plan = plan(limit).unwrap();
            assert!(plan.peak_bytes <= limit);
            assert!((512..=plan.max_rows).contains(&plan.wave_rows));
        }
    }

    #[test]
    fn weights_are_read_further_ahead_when_they_are_used_faster() {
        let distances = |tokens| {
            let needs = Needs { tokens, ..giant() };
            Plan::new(&needs, &options(Some(12 * GIB)), memory(30 * GIB))
                .unwrap()
                .read_ahead
        };
        let short = distances(1024);
        let long = distances(100_000);
        assert!(
            long.lead < GIB && short.lead > short.most && short.most <= 4 * GIB,
            "{short:?} {long:?}"
        );
    }

    #[test]
    fn waves_end_at_boundaries() {
        let options = PlanOptions {
            boundaries: Some(20),
            ..options(None)
        };
        assert_eq!(wave_lens(options, 1000 * GIB, 45), [10, 10, 10, 10, 5]);
    }

    #[test]
    fn smaller_waves_are_granted_only_if_the_model_is_cached() {
        let options = PlanOptions {
            preferred_wave_chunks: Some(3),
            ..options(None)
        };
        assert_eq!(wave_lens(options, 1000 * GIB, 9), [3, 3, 3]);
        assert_eq!(wave_lens(options, 30 * GIB, 213), [2, 211]);
    }
}
