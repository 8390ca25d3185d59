//! Symmetric and triangular matrices: Gram matrices, their Cholesky factors, and error feedback.

mod cholesky;
mod feedback;
mod gram;

pub use cholesky::{cholesky, cholesky_bytes};
pub use feedback::{ColumnValues, ErrorPanel, PANEL_ROWS};
pub use gram::{add_gram, gram_bytes, gram_scratch_bytes};

use super::parallel;
use super::workspace::{Buffer, Workspace};

/// The fewest rows that are worth a task.
const TASK_ROWS: usize = 32;

/// The upper triangle of a square matrix. Row `r` holds the columns from `r` on, and then any extra ones.
pub struct Triangle {
    values: Buffer<f32>,
    size: usize,
    extra: usize,
}

impl Triangle {
    /// Fills the rows in parallel. `fill` gets each row with its index.
    pub fn from_rows(
        workspace: &Workspace,
        size: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Self {
        Self::with_extra_columns(workspace, size, 0, fill)
    }

    /// The same with `extra` columns to the right of the square.
    pub fn with_extra_columns(
        workspace: &Workspace,
        size: usize,
        extra: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Self {
        let values = workspace.buffer(value_count(size) + size * extra);
        let mut triangle = Self {
            values,
            size,
            extra,
        };
        triangle.update(fill);
        triangle
    }

    /// The most workspace bytes for one.
    pub fn bytes(size: usize) -> usize {
        Buffer::<f32>::bytes(value_count(size))
    }

    pub fn size(&self) -> usize {
        self.size
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        let len = self.size - row;
        &self.values[value_count(self.size) - value_count(len) + row * self.extra..]
            [..len + self.extra]
    }

    #[inline(always)]
    pub fn extra_columns(&self, row: usize) -> &[f32] {
        &self.row(row)[self.size - row..]
    }

    /// Reads the triangle as a symmetric matrix.
    #[inline(always)]
    pub fn symmetric_at(&self, row: usize, column: usize) -> f32 {
        self.row(row.min(column))[row.abs_diff(column)]
    }

    pub fn diagonal(&self) -> Vec<f32> {
        (0..self.size).map(|row| self.row(row)[0]).collect()
    }

    /// Changes the rows in parallel.
    pub fn update(&mut self, change: impl Fn(usize, &mut [f32]) + Sync) {
        parallel::update(&mut self.rows_mut(), TASK_ROWS, |index, row| {
            change(index, row)
        });
    }

    fn rows_mut(&mut self) -> Vec<&mut [f32]> {
        let mut rest = &mut self.values[..];
        let lens = (1..=self.size).rev().map(|len| len + self.extra);
        lens.filter_map(|len| rest.split_off_mut(..len)).collect()
    }
}

fn value_count(size: usize) -> usize {
    size * (size + 1) / 2
}
