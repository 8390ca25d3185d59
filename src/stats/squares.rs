//! Sums of squared inputs, which are what an imatrix holds.
//!
//! ```text
//! sums[matrix][column] = Σ x[row][column]²     over the rows that go through that matrix
//! ```
//!
//! Rows are summed in `f32` in short blocks that never span two sequences, and the blocks are added to `f64`
//! totals in order. So the totals do not depend on how sequences are grouped into waves and batches.

use std::ops::Range;
use std::sync::Arc;

use crate::kernels::{parallel, vectorized};
use crate::model::{Input, Model, Observer, Slot, Weight};

/// The fewest columns that one task sums.
const TASK_COLUMNS: usize = 128;
/// Sums per task when totals are copied.
const TASK_SUMS: usize = 1 << 14;
/// The weight of a uniform prior in tokens, so that no column's importance is zero.
const PRIOR_TOKENS: f64 = 2.0;

/// The totals of one [`Slot`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Squares {
    /// Copied on write: snapshots of the totals and imatrix entries share them.
    pub sums: Arc<Vec<f64>>, // (matrices, width)
    /// The sums of the inputs themselves, if they are kept.
    pub signed_sums: Option<Arc<Vec<f64>>>, // (matrices, width)
    /// Rows that went through each matrix.
    pub counts: Vec<u64>,
}

/// Adds the inputs of one stage to the totals of its slots.
pub struct SquaresObserver<'a> {
    slots: &'a [Slot],
    /// The index of `slots[0]` among the model's slots.
    first_slot: usize,
    squares: Vec<Squares>,
    /// The number of rows observed, from the start of the residual stream.
    observed_rows: usize,
}

impl Squares {
    pub fn empty(slot: &Slot, has_signed_sums: bool) -> Self {
        let zeros = || Arc::new(vec![0.0; slot.width * slot.matrices]);
        Self {
            sums: zeros(),
            signed_sums: has_signed_sums.then(zeros),
            counts: vec![0; slot.matrices],
        }
    }

    /// Signed sums take as much again.
    pub fn bytes(slot: &Slot) -> usize {
        (slot.width + 1) * slot.matrices * size_of::<f64>()
    }

    fn width(&self) -> usize {
        self.sums.len() / self.counts.len()
    }

    fn deep_copy(&self) -> Self {
        let copy = |own: &Arc<Vec<f64>>| {
            let mut sums = vec![0.0; own.len()];
            let parts = sums.chunks_mut(TASK_SUMS).zip(own.chunks(TASK_SUMS));
            parallel::for_each(parts, |(copy, own)| copy.copy_from_slice(own));
            Arc::new(sums)
        };
        Self {
            sums: copy(&self.sums),
            signed_sums: self.signed_sums.as_ref().map(copy),
            counts: self.counts.clone(),
        }
    }

    /// `by_matrix` has the input's rows for each matrix.
    fn add(&mut self, input: &Input, by_matrix: &[Range<usize>]) {
        for (count, rows) in self.counts.iter_mut().zip(by_matrix) {
            *count += rows.len() as u64;
        }
        parallel::for_each(
            tasks(&mut self.sums, by_matrix),
            |(rows, first_column, sums)| {
                vectorized(
                    #[inline(always)]
                    || {
                        for block in input.block_squares(rows) {
                            add_widened(sums, &block[first_column..]);
                        }
                    },
                );
            },
        );
        let Some(signed_sums) = &mut self.signed_sums else {
            return;
        };
        parallel::for_each(
            tasks(signed_sums, by_matrix),
            |(rows, first_column, sums)| {
                vectorized(
                    #[inline(always)]
                    || {
                        for row in rows {
                            add_widened(sums, &input.values().row(row)[first_column..]);
                        }
                    },
                );
            },
        );
    }

    fn importance(&self, matrix: usize) -> Vec<f32> {
        let width = self.width();
        let sums = &self.sums[matrix * width..][..width];
        let mean = sums.iter().sum::<f64>() / width as f64 / self.counts[matrix].max(1) as f64;
        sums.iter()
            .map(|sum| (sum + PRIOR_TOKENS * mean).max(1e-20) as f32)
            .collect()
    }
}

/// Cuts the sums of the matrices that have rows into parts. Each comes with those rows and its first column.
fn tasks<'a>(
    sums: &'a mut Arc<Vec<f64>>,
    by_matrix: &[Range<usize>],
) -> Vec<(Range<usize>, usize, &'a mut [f64])> {
    let width = sums.len() / by_matrix.len();
    let matrices = by_matrix.iter().filter(|rows| !rows.is_empty()).count();
    let task_len = parallel::items_per_task(matrices * width, TASK_COLUMNS);
    let mut tasks = vec![];
    for (sums, rows) in Arc::make_mut(sums).chunks_exact_mut(width).zip(by_matrix) {
        if !rows.is_empty() {
            let parts = (0..).step_by(task_len).zip(sums.chunks_mut(task_len));
            tasks.extend(parts.map(|(first_column, sums)| (rows.clone(), first_column, sums)));
        }
    }
    tasks
}

#[inline(always)]
fn add_widened(sums: &mut [f64], values: &[f32]) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum += f64::from(value);
    }
}

impl<'a> SquaresObserver<'a> {
    /// Adds to a copy of the stage's part of `totals`, so that a stage that halts leaves no trace.
    pub fn adding_to(model: &'a Model, stage: usize, totals: &[Squares], rows: usize) -> Self {
        let slots = model.slots_of(stage);
        Self {
            slots: &model.slots[slots.clone()],
            first_slot: slots.start,
            squares: totals[slots].iter().map(Squares::deep_copy).collect(),
            observed_rows: rows,
        }
    }

    /// Starts from zero, and observes only the first `rows` of the stream.
    pub fn of_first_rows(model: &'a Model, stage: usize, rows: usize) -> Self {
        let first_slot = model.slots_of(stage).start;
        let slots = &model.slots[model.slots_of(stage)];
        Self {
            slots,
            first_slot,
            squares: slots
                .iter()
                .map(|slot| Squares::empty(slot, false))
                .collect(),
            observed_rows: rows,
        }
    }

    /// Returns the importance so far of each column of a weight's matrix, if it has an entry.
    pub fn importance(&self, weight: &Weight, matrix: usize) -> Option<Vec<f32>> {
        let is_own =
            |slot: &Slot| Some(slot.site) == weight.site && slot.tensors.contains(&weight.tensor);
        Some(self.squares[self.slots.iter().position(is_own)?].importance(matrix))
    }

    /// Replaces the stage's part of `totals`.
    pub fn finish(mut self, totals: &mut [Squares]) {
        totals[self.first_slot..][..self.slots.len()].swap_with_slice(&mut self.squares);
    }
}

impl Observer for SquaresObserver<'_> {
    fn input(&mut self, input: &Input) {
        let Some(index) = self.slots.iter().position(|slot| slot.site == input.site) else {
            return;
        };
        let is_observed = |stream_row: u32| (stream_row as usize) < self.observed_rows;
        let mut by_matrix = vec![0..0; self.slots[index].matrices];
        for run in input.runs() {
            let len = input.origins[run.rows.clone()].partition_point(|&row| is_observed(row));
            by_matrix[run.matrix] = run.rows.start..run.rows.start + len;
        }
        self.squares[index].add(input, &by_matrix);
    }
}
