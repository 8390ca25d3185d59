//! Following: each quantized file has a stream of its own beside the base's, and the matrices that write to it make
//! up for the errors so far.
//!
//! A token's *miss* is how far its stream would end up from the base's, if the writer were not quantized:
//!
//! ```text
//! miss = (base's residual after the sublayer − own residual without the writer) / scale − weights · input
//! ```
//!
//! A token's experts share its miss.

use std::collections::VecDeque;

use crate::kernels::{Matrix, math, parallel, vectorized};
use crate::model::{Halt, Input, KeptInputs, Pass, RowRun, Sequences, Weight, Writer};

/// A miss, as a share of its input's length, counts in full up to this many times the median one.
const MOST_OVER_MEDIAN: f32 = 2.0;
/// The latest rows of a matrix that give that median, and the fewest that can.
const MEDIAN_ROWS: usize = 256;
const LEAST_MEDIAN_ROWS: usize = 16;
/// The fewest rows that are worth a task.
const TASK_ROWS: usize = 16;

/// What one file's writer should make up for.
pub struct Misses<'a> {
    weight: &'a Weight,
    values: Matrix, // (rows, width)
    /// For each row of the stream, the sum of its experts' routing weights. Empty for a dense writer.
    routed: Vec<f32>,
}

/// The lengths of one matrix's latest misses, as shares of those of their inputs.
#[derive(Default)]
pub struct RecentMisses(VecDeque<f32>);

impl<'a> Misses<'a> {
    /// `writer` is the base's. `target` is the base's residual, and `own` the file's without the writer's products.
    pub fn new(
        pass: &Pass,
        writer: Writer<'a>,
        inputs: &KeptInputs,
        [target, own]: [&Matrix; 2],
    ) -> Result<Self, Halt> {
        let mut values = pass.wave_from_rows(own.columns(), |row, gap| {
            for ((gap, target), own) in gap.iter_mut().zip(target.row(row)).zip(own.row(row)) {
                *gap = (target - own) / writer.scale;
            }
        })?;
        let mut routed = vec![];
        inputs.replay(pass, |input| {
            if let Some(assignment) = input.assignment().filter(|_| routed.is_empty()) {
                routed = vec![0.0; own.rows()];
                for choice in assignment.by_expert.iter().flatten() {
                    routed[choice.row as usize] += choice.weight;
                }
            }
            pass.add_products(input, writer.weight, |weight| -weight, &mut values)
        })?;
        Ok(Self {
            weight: writer.weight,
            values,
            routed,
        })
    }

    pub fn width(&self) -> usize {
        self.values.columns()
    }

    /// Writes a stream row's miss in the units of one matrix's codes, with its factor from [`Self::factors`].
    pub fn write(&self, row: u32, matrix: usize, factor: f32, out: &mut [f32]) {
        for (out, miss) in out.iter_mut().zip(self.values.row(row as usize)) {
            *out = if factor == 0.0 { 0.0 } else { miss * factor };
        }
        for (out, &scale) in out
            .iter_mut()
            .zip(self.weight.row_scales(matrix).unwrap_or_default())
        {
            *out = if scale == 0.0 { 0.0 } else { *out / scale };
        }
    }

    /// Gives for each row of a run the factor from its token's miss to what this matrix should make up for.
    pub fn factors(
        &self,
        sequences: &Sequences,
        input: &Input,
        run: &RowRun,
        recent: &mut RecentMisses,
    ) -> Vec<f32> {
        let origins = &input.origins[run.rows.clone()];
        let share_of = |row: u32| {
            1.0 / (self.weight.scale(run.matrix) * self.routed.get(row as usize).unwrap_or(&1.0))
        };
        let mut lengths = vec![0.0; origins.len()];
        parallel::update(&mut lengths, TASK_ROWS, |index, length| {
            let miss = self.values.row(origins[index] as usize);
            let values = input.values().row(run.rows.start + index);
            let ratio = vectorized(
                #[inline(always)]
                || math::sum_of_squares(miss) / math::sum_of_squares(values),
            );
            *length = ratio.sqrt() * share_of(origins[index]).abs();
        });

        // Sequence by sequence, so that batches change no limit.
        let sequence_of = |row: &u32| sequences.owners[*row as usize];
        let mut factors = vec![];
        for rows in origins.chunk_by(|a, b| sequence_of(a) == sequence_of(b)) {
            let lengths = &lengths[factors.len()..][..rows.len()];
            let limit = recent.limit_after(lengths);
            factors.extend(rows.iter().zip(lengths).map(|(&row, &length)| {
                // A first token's stream can be so large that its miss, even if clipped, would spoil the others'.
                let is_first = sequences.position(row as usize) == 0;
                if length <= limit {
                    share_of(row)
                } else if is_first || !length.is_finite() {
                    0.0
                } else {
                    share_of(row) * limit / length
                }
            }));
        }
        factors
    }
}

impl RecentMisses {
    fn limit_after(&mut self, lengths: &[f32]) -> f32 {
        self.0
            .extend(lengths.iter().filter(|length| length.is_finite()));
        self.0.drain(..self.0.len().saturating_sub(MEDIAN_ROWS));
        if self.0.len() < LEAST_MEDIAN_ROWS {
            return 0.0;
        }
        let mut sorted = Vec::from(self.0.clone());
        let (_, median, _) = sorted.select_nth_unstable_by(self.0.len() / 2, f32::total_cmp);
        MOST_OVER_MEDIAN * *median
    }
}
