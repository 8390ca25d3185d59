//! Following: each quantized file has a stream of its own beside the base's, and the matrices that write to it make
//! up for the errors so far.
//!
//! A writer's *miss* is how far its product with the quantized stream's input is from closing the gap:
//!
//! ```text
//! miss = (base's residual after the sublayer − own residual before it) / scale − weights · input
//! ```
//!
//! Experts share a sublayer's result, so their miss is only the gap between the residuals before it.

use std::collections::VecDeque;

use crate::kernels::{Compute, Matrix, math, vectorized};
use crate::model::{AsStored, Halt, Input, Pass, RowRun, Sequences, Unobserved, Writer};

/// A miss, as a share of its input's length, counts for at most this many times the median one. The first tokens of
/// a chunk have activations so large that they would outweigh all others.
const MOST_OVER_MEDIAN: f32 = 2.0;
/// The latest rows of a matrix that give that median, and the fewest that can.
const MEDIAN_ROWS: usize = 256;
const LEAST_MEDIAN_ROWS: usize = 16;

/// What one file's writer should achieve.
pub struct Aim<'a> {
    pub writer: Writer<'a>,
    pub compute: Compute<'a>,
    pub sequences: &'a Sequences,
    /// The base's residual before and after the sublayer.
    pub base: [&'a Matrix; 2],
    /// The file's own residual before it.
    pub own: &'a Matrix,
    /// For each row of the stream, the sum of its experts' weights, once they are known.
    pub routed: Vec<f32>,
}

/// The lengths of one matrix's latest misses, as shares of those of their inputs.
#[derive(Default)]
pub struct RecentMisses(VecDeque<f32>);

impl Aim<'_> {
    /// Gives the miss of each row of a run, before any factor on the weights' product.
    pub fn misses(
        &mut self,
        input: &Input,
        run: &RowRun,
        recent: &mut RecentMisses,
    ) -> Result<Matrix, Halt> {
        let Writer {
            weight,
            scale,
            is_alone,
        } = self.writer;
        let origins = &input.origins[run.rows.clone()];
        if let Some(assignment) = input.assignment().filter(|_| self.routed.is_empty()) {
            self.routed = vec![0.0; self.own.rows()];
            for choice in assignment.by_expert.iter().flatten() {
                self.routed[choice.row as usize] += choice.weight;
            }
        }
        let pass = Pass {
            compute: self.compute,
            batch_rows: input.rows(),
            sequences: self.sequences,
            observer: &mut Unobserved,
            viewpoint: &AsStored,
        };
        let mut misses = match is_alone {
            true => pass.project(input, [weight])?,
            false => pass.matrix_from_rows(origins.len(), weight.rows, |_, row| row.fill(0.0)),
        };
        let target = self.base[usize::from(is_alone)];
        let factor = 1.0 / weight.scale(run.matrix);
        let mut lengths = vec![0.0; origins.len()];
        misses.update_with(&mut lengths, |index, miss, length| {
            let row = origins[index] as usize;
            let per_gap = 1.0 / (scale * self.routed.get(row).unwrap_or(&1.0));
            vectorized(
                #[inline(always)]
                || {
                    for ((miss, target), own) in
                        miss.iter_mut().zip(target.row(row)).zip(self.own.row(row))
                    {
                        *miss = ((target - own) * per_gap - *miss) * factor;
                    }
                    let values = input.values().row(run.rows.start + index);
                    *length = (math::sum_of_squares(miss) / math::sum_of_squares(values)).sqrt();
                },
            );
        });

        // Sequence by sequence, so that batches change no limit.
        let sequence_of = |row: &u32| self.sequences.owners[*row as usize];
        let mut limits = vec![];
        for rows in origins.chunk_by(|a, b| sequence_of(a) == sequence_of(b)) {
            let limit = recent.limit_after(&lengths[limits.len()..][..rows.len()]);
            limits.resize(limits.len() + rows.len(), limit);
        }
        misses.update(0..origins.len(), |index, miss| match lengths[index] {
            length if !length.is_finite() => miss.fill(0.0),
            length if length > limits[index] => math::scale(miss, limits[index] / length),
            _ => {}
        });
        Ok(misses)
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
