//! The activations of a product: rounded once, with their squares summed on the way.

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::strassen;
use crate::kernels::arithmetic::BadRow;
use crate::kernels::{Arithmetic, Balance, Compute, Matrix, math, parallel, vectorized};

/// The most rows whose squares are summed in `f32`, before the sum moves to `f64`.
pub const SQUARES_BLOCK: usize = 32;
/// Rows per block when memory is reserved. A block ends early with its sequence or its expert.
const ROWS_PER_RESERVED_BLOCK: usize = SQUARES_BLOCK / 2;
/// About the fewest values that are worth a task.
const TASK_VALUES: usize = 1 << 14;

/// Writes or changes the row with this index.
pub type PrepareRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// Which factors of a balance each row of an operand gets.
pub struct BalancedRows {
    pub balance: Arc<Balance>,
    /// Each run's first row and the matrix that it goes through, in the order of the rows.
    pub runs: Vec<(usize, usize)>,
}

impl BalancedRows {
    fn factors(this: Option<&Self>, row: usize) -> &[f32] {
        this.map_or(&[], |Self { balance, runs }| {
            let (_, matrix) = runs[runs.partition_point(|&(first, _)| first <= row) - 1];
            balance.factors(matrix)
        })
    }
}

#[derive(Clone, Copy)]
struct RoundedRow {
    step: f32,
    /// In 8 bits, the sum of the row's integers.
    total: i32,
}

pub struct Operand {
    arithmetic: Arithmetic,
    /// There is one in 8 bits only.
    balance: Option<BalancedRows>,
    values: Matrix,       // (rows, width)
    rounded: Matrix<u32>, // (rows, words), with no words in `f32`
    /// `None` for a row with outliers.
    steps: Vec<Option<RoundedRow>>,
    squares: Matrix, // (blocks, width)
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
        Self::balanced(compute, values, blocks, prepare, None)
    }

    /// The same, and with a `balance` it can be in 8 bits.
    pub fn balanced(
        compute: Compute,
        mut values: Matrix,
        blocks: &[Range<usize>],
        prepare: PrepareRow,
        balance: Option<BalancedRows>,
    ) -> Result<Self, usize> {
        let workspace = compute.workspace;
        let balance = balance.filter(|rows| {
            compute.arithmetic == Arithmetic::I8 && rows.balance.width() == values.columns()
        });
        let arithmetic = match balance {
            Some(_) => Arithmetic::I8,
            None => compute.arithmetic.without_balance(),
        };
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
                        let factors = BalancedRows::factors(balance.as_ref(), row);
                        *step = match arithmetic.round_activations(values, factors, words) {
                            Ok(step) if arithmetic == Arithmetic::I8 => {
                                let bytes = bytemuck::cast_slice::<_, i8>(words).iter();
                                let total = bytes.map(|&byte| i32::from(byte)).sum();
                                Some(RoundedRow { step, total })
                            }
                            Ok(step) => Some(RoundedRow { step, total: 0 }),
                            Err(BadRow::Outliers) => None,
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
                balance,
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

    /// The step that goes with [`Self::words`], and in 8 bits the sum of the row's integers.
    #[inline(always)]
    pub(super) fn step_and_total(&self, row: usize, arithmetic: Arithmetic) -> (f32, i32) {
        if arithmetic == Arithmetic::F32 {
            return (1.0, 0);
        }
        let rounded = self.steps[row].expect("rows with outliers are multiplied in f32");
        (rounded.step, rounded.total)
    }

    /// The factors that the row was divided by, and that its weights must be multiplied with.
    pub(super) fn factors(&self, row: usize) -> &[f32] {
        BalancedRows::factors(self.balance.as_ref(), row)
    }
}

/// The words that a row needs besides its values.
fn rounded_words(arithmetic: Arithmetic, width: usize) -> usize {
    match arithmetic {
        Arithmetic::F32 => 0,
        _ => arithmetic.words(width),
    }
}
