//! The activations of a product: rounded once, with their squares summed on the way.

use std::iter::zip;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::strassen;
use crate::kernels::arithmetic::BadRow;
use crate::kernels::{Arithmetic, Compute, Matrix, math, parallel, prefetch, vectorized};

/// The most rows whose squares are summed in `f32`, before the sum moves to `f64`.
pub const SQUARES_BLOCK: usize = 32;
/// Rows per block when memory is reserved. A block ends early with its sequence or its expert.
const ROWS_PER_RESERVED_BLOCK: usize = SQUARES_BLOCK / 2;
/// About the fewest values that are worth a task.
const TASK_VALUES: usize = 1 << 14;

/// One page of the next row. The hardware follows a longer one by itself.
const PREFETCHED_VALUES: usize = 1024;

/// Writes or changes the row with this index.
pub type PrepareRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// The factors of a balance, for an operand's rows from `first_row` up to those of the next.
pub struct BalancedRows {
    first_row: usize,
    factors: Vec<f32>,
    inverses: Vec<f32>,
}

impl BalancedRows {
    pub fn new(first_row: usize, factors: Vec<f32>) -> Self {
        Self {
            first_row,
            inverses: factors.iter().map(|factor| 1.0 / factor).collect(),
            factors,
        }
    }

    fn of_row(all: &[Self], row: usize) -> Option<&Self> {
        all[..all.partition_point(|rows| rows.first_row <= row)].last()
    }
}

pub struct Operand {
    arithmetic: Arithmetic,
    /// Empty unless it is in 8 bits.
    balances: Vec<BalancedRows>,
    values: Matrix,       // (rows, width)
    rounded: Matrix<u32>, // (rows, words), with no words in `f32`
    /// Each row's step, or NaN if it has outliers, and in 8 bits the sum of its integers.
    steps: Matrix, // (1, rows · 2)
    squares: Matrix,      // (blocks, width)
}

impl Operand {
    /// `blocks` must cover the rows in order. `prepare` sees each row just before it is rounded,
    /// which saves a pass over the memory.
    ///
    /// Fails with the first row that is not finite, or the last of a block whose squares overflow.
    pub fn new(
        compute: Compute,
        values: Matrix,
        blocks: &[Range<usize>],
        prepare: PrepareRow,
    ) -> Result<Self, usize> {
        Self::balanced(compute, values, blocks, prepare, vec![])
    }

    /// The same, but with any `balances` it is in 8 bits.
    pub fn balanced(
        compute: Compute,
        mut values: Matrix,
        blocks: &[Range<usize>],
        prepare: PrepareRow,
        balances: Vec<BalancedRows>,
    ) -> Result<Self, usize> {
        let workspace = compute.workspace;
        let arithmetic = match balances[..] {
            [] => compute.arithmetic.without_balance(),
            _ => Arithmetic::I8,
        };
        let suits = |rows: &BalancedRows| rows.factors.len() == values.columns();
        assert!(balances.iter().all(suits));
        let (rows, width, reserved) = (values.rows(), values.columns(), values.reserved_rows());
        let words = rounded_words(arithmetic, width);
        let mut rounded = workspace.matrix_with_capacity(rows, words, reserved);
        let mut steps = workspace.matrix(1, 2 * reserved);
        let reserved_blocks = reserved / ROWS_PER_RESERVED_BLOCK;
        let mut squares = workspace.matrix_with_capacity(blocks.len(), width, reserved_blocks);

        let mut later_steps = &mut steps.row_mut(0).as_chunks_mut().0[..rows];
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
                    let mut rows = rows.peekable();
                    while let Some((row, ((values, words), step))) = rows.next() {
                        if let Some((_, ((values, words), _))) = rows.peek() {
                            prefetch(&values[..width.min(PREFETCHED_VALUES)]);
                            prefetch(&words[..words.len().min(PREFETCHED_VALUES)]);
                        }
                        prepare(row, values);
                        let inverses =
                            BalancedRows::of_row(&balances, row).map_or(&[][..], |it| &it.inverses);
                        *step = match arithmetic.round_activations(values, inverses, words) {
                            Ok(step) if arithmetic == Arithmetic::I8 => {
                                let bytes = bytemuck::cast_slice::<_, i8>(words).iter();
                                [step, bytes.map(|&byte| i32::from(byte)).sum::<i32>() as f32]
                            }
                            Ok(step) => [step, 0.0],
                            Err(BadRow::Outliers) => [f32::NAN, 0.0],
                            Err(BadRow::NotFinite) => return Some(row),
                        };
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
                balances,
                values,
                rounded,
                steps,
                squares,
            }),
            row => Err(row),
        }
    }

    /// The most workspace bytes for one reserved row, in any arithmetic: its values, its words and step, its
    /// share of the squares, and its share of Strassen's sums during a product.
    pub fn row_bytes(width: usize) -> usize {
        let values = Matrix::<f32>::row_bytes(width);
        let rounded = Arithmetic::ALL.map(|arithmetic| {
            Matrix::<u32>::row_bytes(rounded_words(arithmetic, width))
                + strassen::row_bytes(arithmetic, width)
        });
        let step = Matrix::<f32>::row_bytes(2);
        step + values
            + rounded.into_iter().fold(0, usize::max)
            + values.div_ceil(ROWS_PER_RESERVED_BLOCK)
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
        self.steps.row(0)[2 * row].is_nan()
    }

    /// A row as a tile reads it, in `f32` or in the operand's own arithmetic.
    #[inline(always)]
    pub(super) fn words(&self, row: usize, arithmetic: Arithmetic) -> &[u32] {
        match arithmetic {
            Arithmetic::F32 => bytemuck::cast_slice(self.values.row(row)),
            _ => self.rounded.row(row),
        }
    }

    /// The step that goes with [`Self::words`], and in 8 bits the sum of the row's integers.
    #[inline(always)]
    pub(super) fn step_and_total(&self, row: usize, arithmetic: Arithmetic) -> (f32, i32) {
        if arithmetic == Arithmetic::F32 {
            return (1.0, 0);
        }
        let pair = &self.steps.row(0)[2 * row..];
        (pair[0], pair[1] as i32)
    }

    /// The factors that the row was divided by, and that its weights must be multiplied with.
    pub(super) fn factors(&self, row: usize) -> &[f32] {
        BalancedRows::of_row(&self.balances, row).map_or(&[], |rows| &rows.factors)
    }
}

/// The words that a row needs besides its values.
fn rounded_words(arithmetic: Arithmetic, width: usize) -> usize {
    match arithmetic {
        Arithmetic::F32 => 0,
        _ => arithmetic.words(width),
    }
}
