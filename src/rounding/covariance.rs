//! What is known of one matrix's inputs: their covariance, and some rows that are held out of it.
//!
//! ```text
//! H = Σ x · xᵀ     over the rows x
//! ```
//!
//! Rows are added in blocks of a fixed length, so H does not depend on the batches in which they come.

use crate::kernels::{self, Compute, Matrix, PrepareRow, Triangle, Workspace, math, vectorized};

pub struct Covariance {
    sums: Triangle,
    block: Matrix, // (block rows, width)
    rows: usize,
}

/// An even sample of the rows that are held out.
pub struct HeldOut {
    kept: Matrix, // (rows, width)
    /// The last of every so many rows is kept.
    stride: usize,
    seen: usize,
}

pub struct Evidence {
    pub covariance: Triangle,
    /// The covariance has this many rows in it.
    pub rows: usize,
    pub held_out: Matrix, // (rows, width)
}

impl Covariance {
    pub fn new(workspace: &Workspace, width: usize) -> Self {
        Self {
            sums: Triangle::from_rows(workspace, width, |_, row| row.fill(0.0)),
            block: workspace.matrix(block_rows(width), width),
            rows: 0,
        }
    }

    /// The most that one takes from the workspace.
    pub fn bytes(width: usize) -> usize {
        let rows = block_rows(width);
        let block = rows * Matrix::<f32>::row_bytes(width) + Workspace::MATRIX_SLACK_BYTES;
        Triangle::bytes(width) + block + kernels::gram_bytes(width, rows)
    }

    pub fn scratch_bytes(width: usize) -> usize {
        kernels::gram_scratch_bytes(block_rows(width))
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
        let rows: Vec<_> = (0..len).map(|row| self.block.row(row)).collect();
        kernels::add_gram(compute, &mut self.sums, &rows);
    }
}

/// Each block reads and writes all of the sums, which for a narrow input stay in the cache.
fn block_rows(width: usize) -> usize {
    (width / 2).clamp(256, 1024)
}

impl HeldOut {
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

    /// Takes in the `count` rows that `write_row` makes.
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

impl Evidence {
    pub fn new(compute: Compute, covariance: Covariance, held_out: HeldOut) -> Self {
        assert_eq!(held_out.seen / held_out.stride, held_out.kept.rows());
        Self {
            rows: covariance.rows,
            covariance: covariance.finish(compute),
            held_out: held_out.kept,
        }
    }

    /// Adds a wider population's covariance, with the weight of `prior_rows` of its own rows.
    pub fn blend(&mut self, prior: &Triangle, prior_rows: usize) {
        let trace = |matrix: &Triangle| math::sum(&matrix.diagonal());
        let own = trace(&self.covariance);
        let factor = if own > 0.0 {
            own / trace(prior) * prior_rows as f32 / self.rows as f32
        } else {
            1.0
        };
        self.covariance.update(|index, row| {
            vectorized(
                #[inline(always)]
                || math::add_scaled(row, prior.row(index), factor),
            );
        });
        self.rows += prior_rows;
    }
}
