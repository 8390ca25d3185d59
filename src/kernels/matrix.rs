//! Rows of numbers, usually one row per token.

use std::ops::Range;

use bytemuck::Pod;
use rayon::prelude::*;

use super::pool::{self, Buffer, Pool};
use super::simd::CACHE_LINE;

/// Rows of this many bytes together are enough work to be worth a task of their own.
const TASK_BYTES: usize = 32 << 10;

/// The distance between rows, in values. Rows start on cache lines, and not a power of two apart,
/// which would crowd them into few cache sets.
pub fn stride_for<T>(columns: usize) -> usize {
    const { assert!(CACHE_LINE.is_multiple_of(size_of::<T>())) };
    let per_line = CACHE_LINE / size_of::<T>();
    let lines = columns.max(1).div_ceil(per_line);
    if lines.is_multiple_of(8) {
        (lines + 1) * per_line
    } else {
        lines * per_line
    }
}

/// A matrix is made by a `Workspace`, and gives its memory back on drop.
pub struct Matrix<T = f32> {
    values: Buffer<T>, // (reserved_rows, stride)
    rows: usize,
    reserved_rows: usize,
    columns: usize,
    stride: usize,
}

impl<T: Pod + Send + Sync> Matrix<T> {
    pub(super) fn in_pool(pool: &Pool, rows: usize, columns: usize, reserved_rows: usize) -> Self {
        assert!(rows <= reserved_rows);
        let stride = stride_for::<T>(columns);
        Self {
            values: pool.take(reserved_rows * stride),
            rows,
            reserved_rows,
            columns,
            stride,
        }
    }

    /// The most that one reserved row takes from the workspace, with its padding and its share of
    /// the pool's rounding. For small matrices, see `Workspace::MATRIX_SLACK_BYTES`.
    pub fn row_bytes(columns: usize) -> usize {
        pool::share_bound(stride_for::<T>(columns) * size_of::<T>())
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The rows that the matrix's maker asked memory for, which are at least [`Self::rows`].
    pub(super) fn reserved_rows(&self) -> usize {
        self.reserved_rows
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[T] {
        &self.values[row * self.stride..][..self.columns]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        &mut self.values[row * self.stride..][..self.columns]
    }

    /// Changes `rows` in parallel. `change` gets each row's index within that range.
    pub fn update(&mut self, rows: Range<usize>, change: impl Fn(usize, &mut [T]) + Sync) {
        self.update_dyn(rows, &change);
    }

    /// This takes a trait object, so that rayon's machinery is not compiled anew for each caller.
    fn update_dyn(&mut self, rows: Range<usize>, change: &(dyn Fn(usize, &mut [T]) + Sync)) {
        self.par_rows_mut(rows)
            .enumerate()
            .for_each(|(index, row)| change(index, row));
    }

    pub fn par_rows_mut(
        &mut self,
        rows: Range<usize>,
    ) -> impl IndexedParallelIterator<Item = &mut [T]> {
        let columns = self.columns;
        let stride = self.stride;
        self.values[rows.start * stride..rows.end * stride]
            .par_chunks_exact_mut(stride)
            .with_min_len(TASK_BYTES.div_ceil(stride * size_of::<T>()))
            .map(move |row| &mut row[..columns])
    }

    /// Returns the values with their padding, and the distance between rows.
    pub(super) fn padded_mut(&mut self) -> (&mut [T], usize) {
        (&mut self.values, self.stride)
    }
}
