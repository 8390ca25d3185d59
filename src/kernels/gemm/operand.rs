//! The activations of a product: rounded once, with their squares summed on the way.
//!
//! ```text
//! rounded[row]   = round(values[row] / step[row])
//! squares[block] = sum over the block's rows of values[row]^2, column by column
//! ```

use std::ops::Range;

use super::round::{has_outlier_activations, round_row};
use crate::kernels::compute::Compute;
use crate::kernels::math;
use crate::kernels::matrix::Matrix;
use crate::kernels::parallel;
use crate::kernels::simd::vectorized;
use crate::kernels::tile::kernel::Arithmetic;

/// Squares are summed in `f32` over at most this many rows before they move to `f64`.
pub const SQUARES_BLOCK: usize = 32;
/// Blocks end early where a sequence or an expert's rows end, so memory is reserved for half-full
/// ones.
const ROWS_PER_RESERVED_BLOCK: usize = SQUARES_BLOCK / 2;
/// A task rounds at least about this many values.
const TASK_VALUES: usize = 1 << 14;
/// Strassen's scheme keeps this many sums of half rows for each pair of rows.
pub(super) const HALF_ROW_SUMS: usize = 5;

/// Whether rows of this width can take Strassen's scheme. Each half must be whole words, and on
/// shorter rows the additions cost as much as the eighth product.
pub(super) fn suits_strassen(width: usize) -> bool {
    width >= 1024 && width.is_multiple_of(4)
}

/// Makes or changes a row, whose index it gets.
pub type PrepareRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

pub struct Operand {
    values: Matrix, // (rows, width)
    /// The shape is (rows, width padded to whole words). It has no rows in `f32` arithmetic.
    rounded: Matrix<i16>,
    /// Each row has its step here, or NaN if it is multiplied in `f32`.
    steps: Vec<f32>,
    squares: Matrix, // (blocks, width)
}

impl Operand {
    /// `blocks` must cover the rows in order; each gets one row of [`Self::squares`]. Fails with
    /// the first row that is not finite.
    ///
    /// `prepare` gets each row with its index first, so that the row is rounded while it is in the cache.
    pub fn new(
        compute: Compute,
        mut values: Matrix,
        blocks: &[Range<usize>],
        prepare: PrepareRow,
    ) -> Result<Self, usize> {
        let workspace = compute.workspace;
        let rows = values.rows();
        let width = values.columns();
        let reserved_rows = values.reserved_rows();
        let mut rounded = match compute.arithmetic {
            Arithmetic::I16 => workspace.matrix_with_capacity(rows, padded(width), reserved_rows),
            Arithmetic::F32 => workspace.matrix(0, padded(width)),
        };
        let mut steps = vec![0.0; rows];
        let reserved_blocks = reserved_rows / ROWS_PER_RESERVED_BLOCK;
        let mut squares = workspace.matrix_with_capacity(blocks.len(), width, reserved_blocks);

        let mut blocks =
            split_into_blocks(blocks, &mut values, &mut rounded, &mut steps, &mut squares);
        let least = TASK_VALUES / (SQUARES_BLOCK * width.max(1));
        parallel::update(&mut blocks, least, |_, block| {
            let outcome = vectorized(
                #[inline(always)]
                || block.fill(prepare, compute.arithmetic),
            );
            block.bad_row = outcome.err();
        });
        let first_bad_row = blocks.iter().find_map(|block| block.bad_row);
        match first_bad_row {
            Some(row) => Err(row),
            None => Ok(Self {
                values,
                rounded,
                steps,
                squares,
            }),
        }
    }

    /// Makes a copy whose rows have gone through `change`. It takes as much memory again.
    pub fn changed(
        &self,
        compute: Compute,
        blocks: &[Range<usize>],
        change: &(dyn Fn(&mut [f32]) + Sync),
    ) -> Result<Self, usize> {
        let workspace = compute.workspace;
        let copy =
            workspace.matrix_with_capacity(self.values.rows(), self.width(), self.reserved_rows());
        Self::new(compute, copy, blocks, &|row, values| {
            values.copy_from_slice(self.values.row(row));
            change(values);
        })
    }

    /// The most that one reserved row takes from the workspace, with its values and while it is
    /// multiplied.
    ///
    /// This covers one block for every 16 rows, and each block beyond that takes
    /// `Matrix::row_bytes`. The slack of small matrices applies to each of the four terms.
    pub fn row_bytes(columns: usize) -> usize {
        let values = Matrix::<f32>::row_bytes(columns);
        let rounded = Matrix::<i16>::row_bytes(padded(columns));
        let squares = values.div_ceil(ROWS_PER_RESERVED_BLOCK);
        let strassen_sums = if suits_strassen(columns) {
            let per_pair = Matrix::<i16>::row_bytes(HALF_ROW_SUMS * columns / 2);
            per_pair.div_ceil(2)
        } else {
            0
        };
        values + rounded + squares + strassen_sums
    }

    pub fn values(&self) -> &Matrix {
        &self.values
    }

    /// Each block has a row here, with the sum of squares of each column.
    pub fn squares(&self) -> &Matrix {
        &self.squares
    }

    pub(super) fn width(&self) -> usize {
        self.values.columns()
    }

    /// The caller has planned [`Self::row_bytes`] for this many rows, so a product may keep
    /// Strassen's sums for as many routes and no more.
    pub(super) fn reserved_rows(&self) -> usize {
        self.values.reserved_rows()
    }

    pub(in crate::kernels) fn is_rounded(&self, row: usize) -> bool {
        !self.steps[row].is_nan()
    }

    /// A row as a tile reads it. In 16-bit arithmetic it must be one that [`Self::is_rounded`].
    #[inline(always)]
    pub(super) fn words(&self, row: usize, arithmetic: Arithmetic) -> &[u32] {
        match arithmetic {
            Arithmetic::I16 => bytemuck::cast_slice(self.rounded.row(row)),
            Arithmetic::F32 => bytemuck::cast_slice(self.values.row(row)),
        }
    }

    /// The factor that turns a rounded row back into values. For other rows it means nothing.
    #[inline(always)]
    pub(super) fn step(&self, row: usize) -> f32 {
        self.steps[row]
    }
}

/// A rounded row is padded to whole words, each of which holds two values.
fn padded(width: usize) -> usize {
    width.next_multiple_of(2)
}

/// The part of an operand that is filled in one go.
struct OperandBlock<'a> {
    rows: Range<usize>,
    values: &'a mut [f32], // (rows, values_stride)
    values_stride: usize,
    /// The shape is (rows, rounded_stride). It is empty in `f32` arithmetic.
    rounded: &'a mut [i16],
    rounded_stride: usize,
    steps: &'a mut [f32],   // (rows)
    squares: &'a mut [f32], // (width)
    bad_row: Option<usize>,
}

fn split_into_blocks<'a>(
    blocks: &[Range<usize>],
    values: &'a mut Matrix,
    rounded: &'a mut Matrix<i16>,
    mut steps: &'a mut [f32],
    squares: &'a mut Matrix,
) -> Vec<OperandBlock<'a>> {
    const INSIDE: &str = "blocks lie inside the matrix";
    let (mut values, values_stride) = values.padded_mut();
    let (mut rounded, rounded_stride) = rounded.padded_mut();
    let width = squares.columns();
    let (squares, squares_stride) = squares.padded_mut();
    let mut next_row = 0;
    let mut split = Vec::with_capacity(blocks.len());
    for (rows, squares) in blocks.iter().zip(squares.chunks_exact_mut(squares_stride)) {
        assert_eq!(rows.start, next_row, "blocks must follow each other");
        next_row = rows.end;
        let len = rows.len();
        split.push(OperandBlock {
            rows: rows.clone(),
            values: values.split_off_mut(..len * values_stride).expect(INSIDE),
            values_stride,
            rounded: rounded
                .split_off_mut(..len * rounded_stride)
                .unwrap_or_default(),
            rounded_stride,
            steps: steps.split_off_mut(..len).expect(INSIDE),
            squares: &mut squares[..width],
            bad_row: None,
        });
    }
    assert!(steps.is_empty(), "blocks must cover all rows");
    split
}

impl OperandBlock<'_> {
    /// Rounds the block's rows and sums their squares. Fails with the first row that is not finite,
    /// or with the last if only the sum is not.
    #[inline(always)]
    fn fill(&mut self, prepare: PrepareRow, arithmetic: Arithmetic) -> Result<(), usize> {
        let squares = &mut *self.squares;
        let width = squares.len();
        squares.fill(0.0);
        self.steps.fill(f32::NAN);
        for (index, row) in self.rows.clone().enumerate() {
            let values = &mut self.values[index * self.values_stride..][..width];
            prepare(row, values);
            if arithmetic == Arithmetic::I16 {
                let rounded = &mut self.rounded[index * self.rounded_stride..][..padded(width)];
                let step = round_row(values, rounded).ok_or(row)?;
                if !has_outlier_activations(values, rounded, step) {
                    self.steps[index] = step;
                }
            } else if !math::sum_of_squares(values).is_finite() {
                return Err(row);
            }
            math::add_squares(squares, values);
        }
        if math::sum(squares).is_finite() {
            Ok(())
        } else {
            Err(self.rows.end - 1)
        }
    }
}
