//! Sums of squared inputs, which are what an imatrix holds.
//!
//! ```text
//! sums[matrix][column] = Σ x[row][column]²     over the rows that go through that matrix
//! ```
//!
//! Rows are summed in `f32` in short blocks that never span two sequences, and the blocks are added to `f64`
//! totals in order. So the totals do not depend on how sequences are grouped into waves and batches.

use std::ops::Range;

use crate::kernels::{Scratch, math, parallel, vectorized};
use crate::model::{Arrangement, Assigned, Input, Model, Observer, Slot, Weight, square_blocks};

/// One task adds up this many columns.
const TASK_COLUMNS: usize = 1024;
/// This many tokens' worth of the mean stands in for text that has not been seen.
const PRIOR_TOKENS: f64 = 2.0;

/// The totals of one [`Slot`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Squares {
    pub sums: Vec<f64>, // (matrices, width)
    /// This many rows went through each matrix.
    pub counts: Vec<u64>,
}

/// Adds the inputs of one stage to the totals of its slots.
pub struct SquaresObserver<'a> {
    slots: &'a [Slot],
    /// The first of them has this position among the model's slots.
    first_slot: usize,
    squares: Vec<Squares>,
    /// Rows of the stream from this one on are left out.
    observed_rows: usize,
}

/// The rows of an input that go through one matrix.
#[derive(Clone)]
enum MatrixRows<'a> {
    /// The input has summed these already, block by block.
    Consecutive(Range<usize>),
    /// An expert has picked these, so the input's own sums are of no use.
    Picked(&'a [Assigned]),
}

impl Squares {
    pub fn empty(slot: &Slot) -> Self {
        Self {
            sums: vec![0.0; slot.width * slot.matrices],
            counts: vec![0; slot.matrices],
        }
    }

    pub fn bytes(slot: &Slot) -> usize {
        (slot.width + 1) * slot.matrices * size_of::<f64>()
    }

    fn width(&self) -> usize {
        self.sums.len() / self.counts.len()
    }

    /// `by_matrix` has one element per matrix.
    fn add(&mut self, input: &Input, by_matrix: &[MatrixRows]) {
        for (count, rows) in self.counts.iter_mut().zip(by_matrix) {
            *count += rows.len() as u64;
        }
        let width = self.width();
        let mut tasks = vec![];
        for (sums, rows) in self.sums.chunks_exact_mut(width).zip(by_matrix) {
            if rows.len() > 0 {
                let parts = (0..)
                    .step_by(TASK_COLUMNS)
                    .zip(sums.chunks_mut(TASK_COLUMNS));
                tasks.extend(parts.map(|(first_column, sums)| (rows, first_column, sums)));
            }
        }
        parallel::for_each(tasks, |(rows, first_column, sums)| {
            vectorized(
                #[inline(always)]
                || rows.add_squares(input, first_column, sums),
            );
        });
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

impl<'a> SquaresObserver<'a> {
    /// Adds to a copy of the stage's part of `totals`, so that a stage that halts leaves no trace.
    pub fn adding_to(model: &'a Model, stage: usize, totals: &[Squares], rows: usize) -> Self {
        let slots = model.slots_of(stage);
        Self {
            slots: &model.slots[slots.clone()],
            first_slot: slots.start,
            squares: totals[slots].to_vec(),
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
            squares: slots.iter().map(Squares::empty).collect(),
            observed_rows: rows,
        }
    }

    /// Says how much each column of a weight's matrix matters so far, if the weight has an entry.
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
        let mut by_matrix = vec![MatrixRows::Consecutive(0..0); self.slots[index].matrices];
        if let Arrangement::Routed(assignment) = &input.arrangement {
            for (rows, assigned) in by_matrix.iter_mut().zip(&assignment.by_expert) {
                let len = assigned.partition_point(|assigned| is_observed(assigned.row));
                *rows = MatrixRows::Picked(&assigned[..len]);
            }
        } else {
            for run in input.runs() {
                let len = input.origins[run.rows.clone()].partition_point(|&row| is_observed(row));
                by_matrix[run.matrix] =
                    MatrixRows::Consecutive(run.rows.start..run.rows.start + len);
            }
        }
        self.squares[index].add(input, &by_matrix);
    }
}

impl MatrixRows<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Consecutive(rows) => rows.len(),
            Self::Picked(assigned) => assigned.len(),
        }
    }

    /// `sums` holds the columns from `first_column` on.
    #[inline(always)]
    fn add_squares(&self, input: &Input, first_column: usize, sums: &mut [f64]) {
        match self {
            Self::Consecutive(rows) => {
                for block in input.block_squares(rows.clone()) {
                    widen_into(sums, &block[first_column..]);
                }
            }
            Self::Picked(assigned) => {
                let owner = |index: usize| input.owners[assigned[index].row as usize];
                let mut partial = Scratch::new(sums.len());
                for block in square_blocks(0..assigned.len(), owner) {
                    partial.fill(0.0);
                    for Assigned { row, .. } in &assigned[block] {
                        math::add_squares(
                            &mut partial,
                            &input.values().row(*row as usize)[first_column..],
                        );
                    }
                    widen_into(sums, &partial);
                }
            }
        }
    }
}

#[inline(always)]
fn widen_into(sums: &mut [f64], partial: &[f32]) {
    for (sum, &partial) in sums.iter_mut().zip(partial) {
        *sum += f64::from(partial);
    }
}
