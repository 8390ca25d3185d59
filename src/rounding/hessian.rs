//! The statistics of one matrix's inputs: their Hessian, and a set of rows held out of it.
//!
//! ```text
//! H = Σ x · xᵀ     over the input rows x
//! ```
//!
//! A row of weights with the errors e then has the squared output error eᵀ·H·e.
//!
//! Each input row may be followed by its *miss*: how far the product is from what it should be. The Hessian then has
//! Σ x · missᵀ as extra columns.

use crate::kernels::{self, Compute, Matrix, PrepareRow, Triangle, Workspace, math, vectorized};

pub struct InputStatistics {
    pub hessian: Triangle,
    /// Input rows that the Hessian sums.
    pub rows: usize,
    pub held_out: Matrix, // (rows, width + misses)
}

/// A Hessian while its rows come in. They are added in blocks of a fixed length, so that it does
/// not depend on their batches.
pub struct HessianSum {
    sums: Triangle,
    block: Matrix, // (block rows, width + misses)
    rows: usize,
}

/// An even sample of the held-out rows, while they come in.
pub struct HeldOutSet {
    kept: Matrix, // (rows, width)
    /// Rows seen per row kept. The last of them is kept.
    stride: usize,
    seen: usize,
}

impl HessianSum {
    pub fn new(workspace: &Workspace, width: usize, misses: usize) -> Self {
        Self {
            sums: Triangle::with_extra_columns(workspace, width, misses, |_, row| row.fill(0.0)),
            block: workspace.matrix(block_rows(width), width + misses),
            rows: 0,
        }
    }

    /// The most workspace bytes for one, in any arithmetic. Here the misses count towards the `width`.
    pub fn bytes(width: usize) -> usize {
        let block = block_rows(width) * Matrix::<f32>::row_bytes(width);
        let packed = kernels::gram_bytes(width, packed_depth(width));
        Triangle::bytes(width) + block + Workspace::MATRIX_SLACK_BYTES + packed
    }

    pub fn scratch_bytes(width: usize) -> usize {
        kernels::gram_scratch_bytes(packed_depth(width))
    }

    /// Adds the `count` rows that `write_row` makes.
    pub fn add(&mut self, compute: Compute, count: usize, write_row: PrepareRow) {
        let capacity = self.block.rows();
        let mut done = 0;
        while done < count {
            let filled = self.rows % capacity;
            let len = (count - done).min(capacity - filled);
            self.block.update(filled..filled + len, |index, row| {
                write_row(done + index, row)
            });
            done += len;
            self.rows += len;
            if filled + len == capacity {
                self.add_block(compute, capacity);
            }
        }
    }

    pub fn finish(mut self, compute: Compute) -> Triangle {
        let filled = self.rows % self.block.rows();
        if filled > 0 {
            self.add_block(compute, filled);
        }
        self.sums
    }

    fn add_block(&mut self, compute: Compute, len: usize) {
        let rows: Vec<_> = self.block.iter_rows().take(len).collect();
        let depth = packed_depth(self.sums.size());
        kernels::add_gram(compute, &mut self.sums, &rows, depth);
    }
}

/// Each block reads and writes all of the sums. Those of a wide input miss the cache, so its blocks
/// are longer.
fn block_rows(width: usize) -> usize {
    (width / 2).clamp(256, 1024)
}

/// Words of each column that are packed at once: a whole block in 16 bits, or half of one in `f32`.
fn packed_depth(width: usize) -> usize {
    block_rows(width).div_ceil(2)
}

impl HeldOutSet {
    /// Keeps at most `most` of the `expected` rows.
    pub fn new(workspace: &Workspace, width: usize, expected: usize, most: usize) -> Self {
        let stride = expected.div_ceil(most).max(1);
        Self {
            kept: workspace.matrix_with_capacity(expected / stride, width, most),
            stride,
            seen: 0,
        }
    }

    pub fn bytes(width: usize, most: usize) -> usize {
        most * Matrix::<f32>::row_bytes(width) + Workspace::MATRIX_SLACK_BYTES
    }

    /// Samples the `count` rows that `write_row` makes.
    pub fn add(&mut self, count: usize, write_row: PrepareRow) {
        let Self { stride, seen, .. } = *self;
        let first = seen / stride;
        self.kept
            .update(first..(seen + count) / stride, |index, row| {
                write_row((first + index + 1) * stride - 1 - seen, row)
            });
        self.seen += count;
    }
}

impl InputStatistics {
    pub fn new(compute: Compute, hessian: HessianSum, held_out: HeldOutSet) -> Self {
        assert_eq!(held_out.seen / held_out.stride, held_out.kept.rows());
        Self {
            rows: hessian.rows,
            hessian: hessian.finish(compute),
            held_out: held_out.kept,
        }
    }

    /// Adds the Hessian of a wider population, scaled to weigh as much as `prior_rows` own rows.
    pub fn blend(&mut self, prior: &Triangle, prior_rows: usize) {
        let trace = |matrix: &Triangle| math::sum(&matrix.diagonal());
        let own = trace(&self.hessian);
        let factor = if own > 0.0 {
            own / trace(prior) * prior_rows as f32 / self.rows as f32
        } else {
            1.0
        };
        self.hessian.update(|index, row| {
            vectorized(
                #[inline(always)]
                || math::add_scaled(row, prior.row(index), factor),
            );
        });
        self.rows += prior_rows;
    }
}
