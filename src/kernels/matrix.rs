//! Rows of numbers, usually one row per token.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Pod;

use super::parallel;
use super::simd::{CACHE_LINE, prefetch};
use super::spill::Residency;
use super::workspace::{Buffer, Workspace, with_rounding};

/// The fewest bytes of rows that are worth a task.
const TASK_BYTES: usize = 32 << 10;
/// How far ahead [`Matrix::part_going_down`] prefetches, in rows.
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

#[inline(always)]
fn touch<T>(residency: Option<&Residency>, rows: Range<usize>, stride: usize) {
    if let Some(residency) = residency {
        let row_bytes = stride * size_of::<T>();
        residency.touch(rows.start * row_bytes..rows.end * row_bytes);
    }
}

type RowChange<'a, T, R> = dyn Fn(usize, &mut [T], &mut R) + Sync + 'a;

/// Rows in a buffer of the [`Workspace`].
pub struct Matrix<T = f32> {
    values: Buffer<T>, // (reserved_rows, stride)
    rows: usize,
    reserved_rows: usize,
    columns: usize,
    stride: usize,
}

impl Workspace {
    /// The content is unspecified until it is written.
    pub fn matrix<T: Pod>(&self, rows: usize, columns: usize) -> Matrix<T> {
        self.matrix_with_capacity(rows, columns, rows)
    }

    /// Reserves memory for `capacity` rows, so that matrices of varying height reuse one buffer.
    pub fn matrix_with_capacity<T: Pod>(
        &self,
        rows: usize,
        columns: usize,
        capacity: usize,
    ) -> Matrix<T> {
        let (reserved_rows, stride) = (rows.max(capacity), stride_for::<T>(columns));
        Matrix {
            values: self.buffer(reserved_rows * stride),
            rows,
            reserved_rows,
            columns,
            stride,
        }
    }

    /// Takes a matrix that grows with the wave, and so may lie in a file.
    pub fn wave_matrix<T: Pod>(&self, rows: usize, columns: usize) -> Result<Matrix<T>> {
        let stride = stride_for::<T>(columns);
        Ok(Matrix {
            values: self.wave_buffer(rows * stride)?,
            rows,
            reserved_rows: rows,
            columns,
            stride,
        })
    }

    /// Fills the rows in parallel. `fill` gets each row with its index.
    #[track_caller]
    pub fn matrix_from_rows(
        &self,
        rows: usize,
        columns: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Matrix {
        let mut matrix = self.matrix(rows, columns);
        matrix.update(0..rows, fill);
        matrix
    }
}

impl<T: Pod + Send + Sync> Matrix<T> {
    /// The most workspace bytes for one reserved row. A small matrix may also take
    /// [`Workspace::MATRIX_SLACK_BYTES`].
    pub fn row_bytes(columns: usize) -> usize {
        with_rounding(stride_for::<T>(columns) * size_of::<T>())
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The rows that its buffer has room for, and that the memory plan has counted.
    pub fn reserved_rows(&self) -> usize {
        self.reserved_rows
    }

    pub fn is_in_file(&self) -> bool {
        self.values.residency().is_some()
    }

    /// Counts a use of rows that lie in a file. Only a product's result needs this call from outside.
    #[inline(always)]
    pub fn touch(&self, rows: Range<usize>) {
        touch::<T>(self.values.residency(), rows, self.stride);
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[T] {
        self.touch(row..row + 1);
        &self.values[row * self.stride..][..self.columns]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        self.touch(row..row + 1);
        &mut self.values[row * self.stride..][..self.columns]
    }

    pub fn iter_rows(&self) -> impl Iterator<Item = &[T]> {
        (0..self.rows).map(|row| self.row(row))
    }

    pub fn bytes_by_row(&self) -> impl Iterator<Item = &[u8]> {
        self.iter_rows().map(bytemuck::cast_slice)
    }

    /// Gives some columns of a row, and prefetches those of a later row. The hardware does not
    /// prefetch with such a stride.
    #[inline(always)]
    pub fn part_going_down(&self, row: usize, column: usize, len: usize) -> &[T] {
        let ahead = (row + ROWS_AHEAD).min(self.rows - 1);
        prefetch(&self.row(ahead)[column..][..len]);
        &self.row(row)[column..][..len]
    }

    /// Prefetches the first cache lines of a row, after which the hardware takes over.
    #[inline(always)]
    pub fn prefetch_start(&self, row: usize) {
        let lines = 8 * CACHE_LINE / size_of::<T>();
        prefetch(&self.values[row * self.stride..][..lines.min(self.columns)]);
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

    /// Takes a trait object, so that it is not compiled anew for each caller.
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
        let (values, residency) = self.values.values_and_residency();
        let first = rows.start;
        let values = values[rows.start * stride..rows.end * stride].chunks_mut(len * stride);
        let tasks = values.zip(records.chunks_mut(len)).enumerate();
        parallel::for_each(tasks, |(task, (values, records))| {
            let rows = values.chunks_exact_mut(stride).zip(records);
            for (index, (row, record)) in (task * len..).zip(rows) {
                touch::<T>(residency, first + index..first + index + 1, stride);
                change(index, &mut row[..columns], record);
            }
        });
    }

    pub(super) fn rows_mut(&mut self) -> impl Iterator<Item = &mut [T]> {
        let rows = self.values.chunks_exact_mut(self.stride).take(self.rows);
        rows.map(|row| &mut row[..self.columns])
    }

    /// Lists the rows of each block. The blocks must follow each other from row 0 on.
    pub(super) fn blocks_mut(
        &mut self,
        blocks: &[Range<usize>],
    ) -> impl Iterator<Item = impl Iterator<Item = &mut [T]> + Send> {
        let (columns, stride) = (self.columns, self.stride);
        let mut rest = &mut self.values[..self.rows * stride];
        blocks.iter().map(move |block| {
            let values = rest.split_off_mut(..block.len() * stride);
            let rows = values.expect("blocks lie inside").chunks_exact_mut(stride);
            rows.map(move |row| &mut row[..columns])
        })
    }

    /// The values with their padding, and the distance between rows.
    pub(super) fn padded_mut(&mut self) -> (&mut [T], usize) {
        (&mut self.values, self.stride)
    }
}
