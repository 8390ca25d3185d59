//! Rows of numbers, usually one row per token.

use std::ops::Range;

use bytemuck::Pod;

use super::parallel;
use super::pool::{self, Buffer, Pool};
use super::simd::{CACHE_LINE, prefetch};

/// Rows of this many bytes together are enough work to be worth a task of their own.
const TASK_BYTES: usize = 32 << 10;
const ROWS_AHEAD: usize = 4;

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

type RowChange<'a, T, R> = dyn Fn(usize, &mut [T], &mut R) + Sync + 'a;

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

    /// Lists the rows as they lie in memory, without their padding.
    pub fn bytes_by_row(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.rows).map(|row| bytemuck::cast_slice(self.row(row)))
    }

    /// Gives some columns of a row, and starts to bring those of a later row into the cache. The
    /// hardware does not foresee reads that go down the rows.
    #[inline(always)]
    pub fn part_going_down(&self, row: usize, column: usize, len: usize) -> &[T] {
        let ahead = (row + ROWS_AHEAD).min(self.rows - 1);
        prefetch(&self.row(ahead)[column..][..len]);
        &self.row(row)[column..][..len]
    }

    /// Starts to bring a row into the cache. The hardware goes on by itself after the first lines.
    #[inline(always)]
    pub fn prefetch_start(&self, row: usize) {
        let lines = 8 * CACHE_LINE / size_of::<T>();
        prefetch(&self.row(row)[..lines.min(self.columns)]);
    }

    /// Changes `rows` in parallel. `change` gets each row's index within that range.
    #[track_caller]
    pub fn update(&mut self, rows: Range<usize>, change: impl Fn(usize, &mut [T]) + Sync) {
        let mut nothing = vec![(); rows.len()];
        self.update_rows(rows, &mut nothing, &|index, row, ()| change(index, row));
    }

    /// Changes the first rows in parallel, each together with one of the `records`.
    #[track_caller]
    pub fn update_with<R: Send>(
        &mut self,
        records: &mut [R],
        change: impl Fn(usize, &mut [T], &mut R) + Sync,
    ) {
        self.update_rows(0..records.len(), records, &change);
    }

    /// This takes a trait object, so that it is not compiled anew for each caller.
    #[track_caller]
    fn update_rows<R: Send>(
        &mut self,
        rows: Range<usize>,
        records: &mut [R],
        change: &RowChange<T, R>,
    ) {
        let columns = self.columns;
        let stride = self.stride;
        let least = TASK_BYTES.div_ceil(stride * size_of::<T>());
        let len = parallel::items_per_task(rows.len(), least);
        let values = self.values[rows.start * stride..rows.end * stride].chunks_mut(len * stride);
        let tasks = values.zip(records.chunks_mut(len)).enumerate();
        parallel::for_each(tasks, |(task, (values, records))| {
            let rows = values.chunks_exact_mut(stride).zip(records);
            for (index, (row, record)) in (task * len..).zip(rows) {
                change(index, &mut row[..columns], record);
            }
        });
    }

    /// Returns the values with their padding, and the distance between rows.
    pub(super) fn padded_mut(&mut self) -> (&mut [T], usize) {
        (&mut self.values, self.stride)
    }
}
