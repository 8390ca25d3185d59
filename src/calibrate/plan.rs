//! Sizes waves and batches from the memory limit.

use std::ops::Range;

use anyhow::{Result, bail};

use super::read_ahead::Distances;
use super::{Job, Memory, Totals, traces};
use crate::gguf::LARGE_PAGE;
use crate::kernels::limit_pool;
use crate::model::{Cost, Model};

const MIB: usize = 1 << 20;
/// More rows at once gain nothing, and outgrow the L3 cache.
const BATCH_ROWS: usize = 2048;
/// Small waves give early results. These keep decoding the weights to a few percent of the work.
const SMALL_WAVE_ROWS: usize = 4096;
const ROWS_PER_EXPERT: f64 = 512.0;
const SMALL_WAVE_PROBES: usize = 48;
/// Cautious guesses, used only to judge what is long.
const WORK_PER_THREAD_SECOND: f64 = 4e10;
const READ_BYTES_PER_SECOND: f64 = 1e9;
/// Checkpoints fall between layers, so no layer may take much longer than this.
const LAYER_SECONDS: f64 = 240.0;
/// Weights that are read much earlier than this may be evicted before their turn, and are then read twice.
const LEAD_SECONDS: f64 = 3.0;

/// What a job asks of memory, apart from how it is cut up.
#[derive(Clone, Debug)]
pub struct Needs {
    pub cost: Cost,
    pub context: usize,
    pub tokens: usize,
    pub model_bytes: usize,
    /// Weights in all matrices.
    pub weights: f64,
    pub layers: usize,
    /// For sums and their copies.
    pub fixed_bytes: usize,
    pub probes: usize,
    /// Of one probe, and of the clean sequences that go with any wave of them.
    pub probe_rows: usize,
    /// The longest stored row, of which each thread reads many before it can let go of them.
    pub row_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub limit: usize,
    pub peak_bytes: usize,
    pub wave_rows: usize,
    pub batch_rows: usize,
    /// The most rows that fit, which a resumed wave may have.
    pub max_rows: usize,
    /// Whether the page cache can hold the model, which makes further waves cheap.
    pub is_cached: bool,
    pub(super) read_ahead: Distances,
    /// Waves end at multiples of this many chunks.
    pub boundaries: Option<usize>,
    /// Whether one more read of the model is spent on an early perplexity.
    pub starts_small: bool,
    /// How much of the model may be resident, if not all.
    window: Option<usize>,
    pool_bytes: usize,
    probes_per_wave: usize,
}

impl Needs {
    pub fn of_model(model: &Model, tokens: usize) -> Self {
        let tensors = model.gguf.tensors().iter();
        let mut cost = model.cost();
        // Routes, owners and predictions.
        cost.wave_bytes += 128;
        Self {
            cost,
            context: model.context,
            tokens,
            model_bytes: model.gguf.file_bytes() as usize,
            weights: tensors
                .clone()
                .map(|tensor| tensor.shape.iter().product::<usize>() as f64)
                .sum(),
            layers: model.blocks.len(),
            fixed_bytes: 0,
            probes: 0,
            probe_rows: 0,
            row_bytes: tensors
                .filter_map(|tensor| tensor.ty.row_bytes(*tensor.shape.first()?))
                .max()
                .unwrap_or(0),
        }
    }

    /// `merged_bytes` is the size of the imatrix that this job's is added to.
    pub fn of_job(job: &Job, merged_bytes: usize) -> Self {
        let mut needs = Self::of_model(job.model, job.tokens(0..job.chunks.len()));
        // The finished totals, those of the wave, and while saving each tensor's own copy in two precisions.
        needs.fixed_bytes = 5 * Totals::bytes(job.model) + 3 * merged_bytes;
        if job.input_cosines {
            needs.cost.wave_bytes += traces::row_bytes(job.model);
        }
        if let Some(probes) = job.probes {
            (needs.probes, needs.probe_rows) = (probes.own.len(), probes.rows());
            // The clean logits, their probabilities, and two rounded copies of their input.
            needs.fixed_bytes += 4 * probes.rows() * job.model.head.cost().batch_bytes;
        }
        needs
    }
}

impl Plan {
    /// Without a `limit`, takes most of what is available.
    pub fn new(
        needs: &Needs,
        limit: Option<usize>,
        memory: Memory,
        threads: usize,
    ) -> Result<Self> {
        let Cost {
            work,
            wave_bytes,
            batch_bytes,
            thread_bytes,
        } = needs.cost;
        let least_rows = needs.context.max(2 * needs.probe_rows);
        let most_rows = needs.tokens.max((1 + needs.probes) * needs.probe_rows);
        let per_thread =
            thread_bytes + 128 * needs.row_bytes + needs.model_bytes.min(LARGE_PAGE) + MIB;
        let fixed = memory.resident + needs.fixed_bytes + threads * per_thread + 8 * MIB;
        let least_window = needs.model_bytes.min(8 * MIB);
        let least = fixed + least_window + least_rows * wave_bytes + needs.context * batch_bytes;
        let least = least.max(memory.peak_resident);
        let ceiling = limit.unwrap_or(memory.available);
        if ceiling < least {
            // What is resident at the start varies a little from run to run.
            let (enough, ceiling) = ((least + least / 100).div_ceil(MIB) + 2, ceiling / MIB);
            let cause = if limit.is_some() {
                "the memory limit is"
            } else {
                "the memory available is"
            };
            bail!(
                "{cause} {ceiling} MiB, too little for one chunk; the smallest limit that works is {enough}MiB, \
                 and fewer threads or a smaller -c need less"
            );
        }
        // The rest is for the page cache, which reading ahead needs, and for other programs.
        let limit = limit.unwrap_or(memory.available / 4 * 3).max(least);

        let small_rows = SMALL_WAVE_ROWS
            .max((ROWS_PER_EXPERT * needs.weights / work) as usize)
            .max(64 * threads);
        let small_rows = small_rows.min(needs.tokens).max(least_rows);
        let small_bytes = fixed + small_rows * wave_bytes + BATCH_ROWS * batch_bytes;
        let is_cached = needs.model_bytes + small_bytes.min(limit) <= memory.available;
        let window = (!is_cached || needs.model_bytes + 2 * small_bytes > limit)
            .then(|| (least_window + (limit - least) / 16).min(512 * MIB));
        let room = limit - fixed - window.unwrap_or(needs.model_bytes);

        let spare = room - least_rows * wave_bytes;
        let batch_rows = (room / 2 / (batch_bytes + wave_bytes)).min(spare / batch_bytes);
        let batch_rows = batch_rows
            .min(BATCH_ROWS.max(32 * threads))
            .min(most_rows)
            .max(needs.context);
        let rows_in = |room: usize| (room - batch_rows * batch_bytes) / wave_bytes;
        let rate = WORK_PER_THREAD_SECOND * threads as f64;
        let timely_rows = (LAYER_SECONDS * rate * needs.layers as f64 / work) as usize;
        let fitting_rows = rows_in(room)
            .min(timely_rows)
            .min(most_rows)
            .max(least_rows);
        let wave_rows = if is_cached {
            fitting_rows.min(small_rows)
        } else {
            fitting_rows
        };

        let probes = if is_cached {
            needs.probes.min(SMALL_WAVE_PROBES)
        } else {
            needs.probes
        };
        let probe_wave_rows = fitting_rows.min((1 + probes) * needs.probe_rows);
        let needed = wave_rows.max(probe_wave_rows) * wave_bytes + batch_rows * batch_bytes;
        // Idle buffers of other sizes save page faults.
        let pool_bytes = room.min(needed + needed.min(512 * MIB));
        let peak_bytes =
            (fixed + window.unwrap_or(needs.model_bytes) + pool_bytes).max(memory.peak_resident);
        let read_seconds = needs.model_bytes as f64 / READ_BYTES_PER_SECOND;
        let wave_seconds = wave_rows as f64 * work / rate;
        let read_ahead = Distances {
            lead: ((needs.model_bytes as f64 * LEAD_SECONDS / wave_seconds) as usize)
                .max(256 * MIB),
            most: (memory.available.saturating_sub(peak_bytes) / 3).clamp(16 * MIB, 4096 * MIB),
        };
        Ok(Self {
            limit,
            peak_bytes,
            wave_rows,
            batch_rows,
            max_rows: rows_in(room + ceiling.saturating_sub(limit)),
            is_cached,
            read_ahead,
            boundaries: None,
            starts_small: !is_cached && wave_seconds > 10.0 * read_seconds,
            window,
            pool_bytes: pool_bytes + threads * thread_bytes,
            probes_per_wave: (probe_wave_rows / needs.probe_rows.max(1)).max(2) - 1,
        })
    }

    /// Makes the buffers and the model's pages keep to the plan.
    pub fn enforce<'a>(&self, models: impl ExactSizeIterator<Item = &'a Model>) {
        limit_pool(self.pool_bytes);
        let count = models.len();
        for (model, window) in models.zip(self.window.iter().cycle()) {
            model.pager.limit(window / count);
        }
    }

    /// The chunks of the wave that starts at `first`. Waves up to the next boundary are of similar size.
    pub fn wave(&self, chunks: &[Vec<u32>], first: usize) -> Range<usize> {
        let end = self.boundaries.map_or(chunks.len(), |step| {
            (first + 1).next_multiple_of(step).min(chunks.len())
        });
        let longest = chunks[first..end]
            .iter()
            .take(self.wave_rows)
            .map(Vec::len)
            .max()
            .unwrap_or(1);
        let most = if self.starts_small && first == 0 {
            2
        } else {
            usize::MAX
        };
        let most = (self.wave_rows / longest).clamp(1, most);
        first..first + (end - first).div_ceil((end - first).div_ceil(most))
    }

    /// The waves from the chunk `first` on.
    pub fn waves<'a>(
        &'a self,
        chunks: &'a [Vec<u32>],
        first: usize,
    ) -> impl Iterator<Item = Range<usize>> + 'a {
        let wave_from = |first: usize| (first < chunks.len()).then(|| self.wave(chunks, first));
        std::iter::successors(wave_from(first), move |wave| wave_from(wave.end))
    }

    /// How many of the `left` probes go into the next wave.
    pub fn probes_in_wave(&self, left: usize) -> usize {
        left.div_ceil(left.div_ceil(self.probes_per_wave).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    /// About DeepSeek-V3 in Q8_0, on 213 chunks.
    fn giant() -> Needs {
        Needs {
            cost: Cost {
                work: 4e10,
                wave_bytes: 150_000,
                batch_bytes: 400_000,
                thread_bytes: 20 * MIB,
            },
            context: 512,
            tokens: 213 * 512,
            model_bytes: 665 * GIB,
            weights: 6.7e11,
            layers: 61,
            fixed_bytes: 5 * GIB,
            probes: 0,
            probe_rows: 0,
            row_bytes: 20_000,
        }
    }

    fn memory(available: usize) -> Memory {
        Memory {
            available,
            resident: 50 * MIB,
            peak_resident: 60 * MIB,
        }
    }

    #[test]
    fn a_giant_model_is_read_a_few_times_and_a_cached_one_often() {
        let chunks = vec![vec![0; 512]; 213];
        let waves = |available| {
            let plan = Plan::new(&giant(), None, memory(available), 8).unwrap();
            assert!(plan.peak_bytes <= available);
            plan.waves(&chunks, 0)
                .map(|wave| wave.len())
                .collect::<Vec<_>>()
        };
        assert_eq!(waves(30 * GIB), [2, 211]);
        assert!(
            waves(1000 * GIB)
                .iter()
                .all(|&chunks| (15..=16).contains(&chunks))
        );
    }

    #[test]
    fn the_limit_that_a_refusal_names_works_and_is_tight() {
        let plan = |limit| Plan::new(&giant(), Some(limit), memory(30 * GIB), 8);
        let refusal = plan(GIB).unwrap_err().to_string();
        let named: usize = refusal
            .split("works is ")
            .nth(1)
            .unwrap()
            .split("MiB")
            .next()
            .unwrap()
            .parse()
            .unwrap();
        assert!(plan(named * MIB * 98 / 100).is_err());
        for limit in (named * MIB..40 * GIB).step_by(97 * MIB) {
            let plan = plan(limit).unwrap();
            assert!(
                plan.peak_bytes <= limit
                    && plan.wave_rows >= 512
                    && plan.wave_rows <= plan.max_rows
            );
        }
    }

    #[test]
    fn weights_are_read_further_ahead_when_they_are_used_faster() {
        let distances = |tokens| {
            Plan::new(
                &Needs { tokens, ..giant() },
                Some(12 * GIB),
                memory(30 * GIB),
                8,
            )
            .unwrap()
            .read_ahead
        };
        let (short, long) = (distances(1024), distances(100_000));
        assert!(
            long.lead < GIB && short.lead > short.most && short.most <= 4 * GIB,
            "{short:?} {long:?}"
        );
    }

    #[test]
    fn waves_end_at_boundaries() {
        let plan = Plan {
            boundaries: Some(20),
            ..Plan::new(&giant(), None, memory(1000 * GIB), 8).unwrap()
        };
        let ends: Vec<_> = plan
            .waves(&vec![vec![0; 512]; 45], 0)
            .map(|wave| wave.end)
            .collect();
        assert_eq!(ends, [10, 20, 30, 40, 45]);
    }
}
