//! Rows of `f32`, one per token.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::Buffer;

/// Enough work to be worth a task of its own.
const TASK_VALUES: usize = 1 << 13;

pub struct Matrix {
    values: Buffer,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl Matrix {
    /// The content is unspecified until written.
    pub fn new(rows: usize, columns: usize) -> Self {
        Self::with_capacity(rows, columns, rows)
    }

    /// Takes memory for `capacity` rows, so that matrices of varying height reuse one buffer.
    pub fn with_capacity(rows: usize, columns: usize, capacity: usize) -> Self {
        let stride = Self::stride_for(columns);
        Self {
            values: Buffer::new(rows.max(capacity) * stride),
            rows,
            columns,
            stride,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.values.len() / self.stride
    }

    /// Fills the rows in parallel.
    pub fn from_rows(rows: usize, columns: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        let mut matrix = Self::new(rows, columns);
        matrix.update(0..rows, fill);
        matrix
    }

    /// Rows start on cache lines, and not a power of two apart, which would crowd them into few cache sets.
    pub(super) fn stride_for(columns: usize) -> usize {
        let stride = columns.max(1).next_multiple_of(16);
        if stride.is_multiple_of(128) {
            stride + 16
        } else {
            stride
        }
    }

    /// The memory that one row takes, with the pool's rounding.
    pub fn row_bytes(columns: usize) -> usize {
        Self::stride_for(columns) * size_of::<f32>() * 17 / 16
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.stride..][..self.columns]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.columns]
    }

    /// Changes `rows` in parallel. `change` gets each row's index within that range.
    pub fn update(&mut self, rows: Range<usize>, change: impl Fn(usize, &mut [f32]) + Sync) {
        self.update_dyn(rows, &change);
    }

    /// Not generic, so that rayon's machinery is compiled once for all callers.
    fn update_dyn(&mut self, rows: Range<usize>, change: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        self.par_rows_mut(rows)
            .enumerate()
            .for_each(|(index, row)| change(index, row));
    }

    pub fn par_rows_mut(
        &mut self,
        rows: Range<usize>,
    ) -> impl IndexedParallelIterator<Item = &mut [f32]> {
        let (columns, stride) = (self.columns, self.stride);
        let rows = self.values[rows.start * stride..rows.end * stride].par_chunks_exact_mut(stride);
        rows.with_min_len(TASK_VALUES.div_ceil(stride))
            .map(move |row| &mut row[..columns])
    }

    /// The values with their padding, and the distance between rows.
    pub(super) fn padded_mut(&mut self) -> (&mut [f32], usize) {
        (&mut self.values, self.stride)
    }
}
