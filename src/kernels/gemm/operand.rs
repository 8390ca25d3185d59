//! The activations of a product: rounded once, with their squares summed on the way.

use std::iter::zip;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::strassen;
use crate::kernels::arithmetic::BadRow;
use crate::kernels::{Arithmetic, Compute, Matrix, math, parallel, vectorized};

/// The most rows whose squares are summed in `f32`, before the sum moves to `f64`.
pub const SQUARES_BLOCK: usize = 32;
/// Rows per block when memory is reserved. A block ends early with its sequence or its expert.
const ROWS_PER_RESERVED_BLOCK: usize = SQUARES_BLOCK / 2;
/// About the fewest values that are worth a task.
const TASK_VALUES: usize = 1 << 14;

/// Writes or changes the row with this index.
pub type PrepareRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

pub struct Operand {
    arithmetic: Arithmetic,
    values: Matrix,       // (rows, width)
    rounded: Matrix<u32>, // (rows, words), with no words in `f32`
    /// Each row's step, or `None` if it has outliers.
    steps: Vec<Option<f32>>,
    squares: Matrix, // (blocks, width)
}

impl Operand {
    /// `blocks` must cover the rows in order. `prepare` sees each row just before it is rounded,
    /// which saves a pass over the memory.
    ///
    /// Fails with the first row that is not finite, or the last of a block whose squares overflow.
    pub fn new(
        compute: Compute,
        mut values: Matrix,
        blocks: &[Range<usize>],
        prepare: PrepareRow,
    ) -> Result<Self, usize> {
        let (arithmetic, workspace) = (compute.arithmetic, compute.workspace);
        let (rows, width, reserved) = (values.rows(), values.columns(), values.reserved_rows());
        let words = rounded_words(arithmetic, width);
        let mut rounded = workspace.matrix_with_capacity(rows, words, reserved);
        let mut steps = vec![None; rows];
        let reserved_blocks = reserved / ROWS_PER_RESERVED_BLOCK;
        let mut squares = workspace.matrix_with_capacity(blocks.len(), width, reserved_blocks);

        let mut later_steps = &mut steps[..];
        let mut tasks = Vec::with_capacity(blocks.len());
        let block_rows = values.blocks_mut(blocks).zip(rounded.blocks_mut(blocks));
        for ((block, (values, words)), squares) in zip(blocks, block_rows).zip(squares.rows_mut()) {
            let steps = later_steps.split_off_mut(..block.len()).unwrap_or_default();
            tasks.push((block.clone().zip(values.zip(words).zip(steps)), squares));
        }
        assert!(later_steps.is_empty(), "blocks must cover all rows");

        let first_bad_row = AtomicUsize::new(usize::MAX);
        let least = TASK_VALUES / (SQUARES_BLOCK * width.max(1));
        parallel::update(&mut tasks, least, |index, (rows, squares)| {
            let bad_row = vectorized(
                #[inline(always)]
                || {
                    squares.fill(0.0);
                    for (row, ((values, words), step)) in rows {
                        prepare(row, values);
                        match arithmetic.round_activations(values, words) {
                            Err(BadRow::NotFinite) => return Some(row),
                            found => *step = found.ok(),
                        }
                        math::add_squares(squares, values);
                    }
                    (!math::sum(squares).is_finite()).then(|| blocks[index].end - 1)
                },
            );
            if let Some(row) = bad_row {
                first_bad_row.fetch_min(row, Ordering::Relaxed);
            }
        });
        drop(tasks);
        match first_bad_row.into_inner() {
            usize::MAX => Ok(Self {
                arithmetic,
                values,
                rounded,
                steps,
                squares,
            }),
            row => Err(row),
        }
    }

    /// The most workspace bytes for one reserved row, in any arithmetic: its values, its words, its
    /// share of the squares, and its share of Strassen's sums during a product.
    pub fn row_bytes(width: usize) -> usize {
        let values = Matrix::<f32>::row_bytes(width);
        let rounded = Arithmetic::ALL.map(|arithmetic| {
            Matrix::<u32>::row_bytes(rounded_words(arithmetic, width))
                + strassen::row_bytes(arithmetic, width)
        });
        values + rounded.into_iter().fold(0, usize::max) + values.div_ceil(ROWS_PER_RESERVED_BLOCK)
    }

    pub fn values(&self) -> &Matrix {
        &self.values
    }

    /// Each block's sum of squares, column by column.
    pub fn squares(&self) -> &Matrix {
        &self.squares
    }

    pub(super) fn arithmetic(&self) -> Arithmetic {
        self.arithmetic
    }

    pub(super) fn width(&self) -> usize {
        self.values.columns()
    }

    /// Whether the row must be multiplied in `f32`.
    pub(in crate::kernels) fn has_outliers(&self, row: usize) -> bool {
        self.steps[row].is_none()
    }

    /// A row as a tile reads it, in `f32` or in the operand's own arithmetic.
    #[inline(always)]
    pub(super) fn words(&self, row: usize, arithmetic: Arithmetic) -> &[u32] {
        match arithmetic {
            Arithmetic::F32 => bytemuck::cast_slice(self.values.row(row)),
            _ => self.rounded.row(row),
        }
    }

    /// The step that goes with [`Self::words`].
    #[inline(always)]
    pub(super) fn step(&self, row: usize, arithmetic: Arithmetic) -> f32 {
        match arithmetic {
            Arithmetic::F32 => 1.0,
            _ => self.steps[row].expect("rows with outliers are multiplied in f32"),
        }
    }
}

/// The words that a row needs besides its values.
fn rounded_words(arithmetic: Arithmetic, width: usize) -> usize {
    match arithmetic {
        Arithmetic::F32 => 0,
        _ => arithmetic.words(width),
    }
}
