//! The activations of a product: rounded once, with their squares summed on the way.

use std::ops::Range;

use rayon::prelude::*;

use super::round::{has_outlier_activations, round_row};
use super::{Arithmetic, Matrix, math, strassen, vectorized};

/// Squares are summed in `f32` over at most this many rows before they move to `f64`.
pub const SQUARES_BLOCK: usize = 32;

pub struct Operand {
    values: Matrix,
    /// Pairs of 16-bit integers. Empty in `f32` arithmetic.
    rounded: Matrix,
    /// Each row's step, or `None` for a row that is multiplied in `f32`.
    steps: Vec<Option<f32>>,
    squares: Matrix,
}

impl Operand {
    /// `blocks` must cover the rows in order; each gets one row of [`Self::squares`]. Fails with the first row
    /// that is not finite.
    pub fn new(
        values: Matrix,
        blocks: &[Range<usize>],
        arithmetic: Arithmetic,
    ) -> Result<Self, usize> {
        let (rows, columns) = (values.rows(), values.columns());
        let rounds = arithmetic == Arithmetic::I16;
        let [height, capacity] =
            [rows, values.capacity()].map(|rows| if rounds { rows } else { 0 });
        let mut rounded = Matrix::with_capacity(height, columns.div_ceil(2), capacity);
        let mut steps = vec![None; rows];
        let mut squares = Matrix::with_capacity(blocks.len(), columns, values.capacity() / 16);

        let (mut words, stride) = rounded.padded_mut();
        let mut unclaimed = &mut steps[..];
        let mut tasks = Vec::with_capacity(blocks.len());
        for block in blocks {
            assert_eq!(
                block.start,
                rows - unclaimed.len(),
                "blocks must follow each other"
            );
            let words = words.split_off_mut(..usize::from(rounds) * block.len() * stride);
            tasks.push((
                block.clone(),
                words.zip(unclaimed.split_off_mut(..block.len())),
            ));
        }
        assert!(unclaimed.is_empty(), "blocks must cover all rows");

        let tasks = tasks
            .into_par_iter()
            .zip(squares.par_rows_mut(0..blocks.len()));
        let faults = tasks.filter_map(|((block, claimed), squares)| {
            let (words, steps) = claimed.expect("blocks lie inside the matrix");
            squares.fill(0.0);
            vectorized(
                #[inline(always)]
                || {
                    for (index, row) in block.enumerate() {
                        let values = values.row(row);
                        if rounds {
                            let words = &mut words[index * stride..][..columns.div_ceil(2)];
                            let Some(step) = round_row(values, bytemuck::cast_slice_mut(words))
                            else {
                                return Some(row);
                            };
                            steps[index] = (!has_outlier_activations(values, step)).then_some(step);
                        } else if !math::sum_of_squares(values).is_finite() {
                            return Some(row);
                        }
                        math::add_squares(squares, values);
                        if index + 1 == steps.len() && !math::sum(squares).is_finite() {
                            return Some(row);
                        }
                    }
                    None
                },
            )
        });
        match faults.min() {
            Some(row) => Err(row),
            None => Ok(Self {
                values,
                rounded,
                steps,
                squares,
            }),
        }
    }

    /// The memory that one row takes, with its values and while it is multiplied.
    pub fn row_bytes(columns: usize) -> usize {
        let strassen_sums = if strassen::suits(columns) {
            Matrix::row_bytes(columns * 5 / 8)
        } else {
            0
        };
        Matrix::row_bytes(columns) * 17 / 16
            + Matrix::row_bytes(columns.div_ceil(2))
            + strassen_sums
    }

    pub fn values(&self) -> &Matrix {
        &self.values
    }

    /// For each block, the sum of squares of each column.
    pub fn squares(&self) -> &Matrix {
        &self.squares
    }

    pub(super) fn is_rounded(&self, row: usize) -> bool {
        self.steps[row].is_some()
    }

    /// A row as the tile reads it, and the factor on its results.
    #[inline(always)]
    pub(super) fn words(&self, row: usize, arithmetic: Arithmetic) -> (&[u32], f32) {
        match (arithmetic, self.steps[row]) {
            (Arithmetic::I16, Some(step)) => (bytemuck::cast_slice(self.rounded.row(row)), step),
            _ => (bytemuck::cast_slice(self.values.row(row)), 1.0),
        }
    }
}
