//! A view of a stored weight: some rows of each of its matrices.

use std::ops::Range;
use std::sync::Arc;

use crate::gguf::Span;
use crate::kernels::{prefetch, vectorized};
use crate::quant::{Decoder, GgmlType};

#[derive(Clone)]
pub struct Weight {
    pub name: Arc<str>,
    /// The tensor's position in the file.
    pub tensor: usize,
    /// Where its squared inputs are summed, if they are.
    pub slot: Option<usize>,
    /// False in a view whose input has been recorded through another.
    pub is_recorded: bool,
    pub width: usize,
    /// Rows of each matrix in this view.
    pub rows: usize,
    /// Experts or heads; otherwise 1.
    pub matrices: usize,
    /// Always multiplied in `f32`, because a near tie in the result has large effects.
    pub exact: bool,
    pub(super) first_row: usize,
    /// Stored rows from one matrix to the next.
    pub(super) matrix_rows: usize,
    pub(super) data: Span,
    pub(super) ty: GgmlType,
    pub(super) decoder: Decoder,
    /// One per stored row.
    pub(super) bias: Option<Arc<[f32]>>,
    /// One, or one per matrix.
    pub(super) scales: Arc<[f32]>,
}

impl Weight {
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self {
            first_row: self.first_row + rows.start,
            rows: rows.len(),
            ..self.clone()
        }
    }

    pub fn halves(&self) -> (Self, Self) {
        (
            self.slice(0..self.rows / 2),
            self.slice(self.rows / 2..self.rows),
        )
    }

    pub fn scaled(self, factor: f32) -> Self {
        Self {
            scales: self.scales.iter().map(|scale| scale * factor).collect(),
            ..self
        }
    }

    pub fn exact(self) -> Self {
        Self {
            exact: true,
            ..self
        }
    }

    /// Multiply-adds for one row of input through one matrix.
    pub fn work(&self) -> f64 {
        (self.width * self.rows) as f64
    }

    pub fn row_bytes(&self) -> usize {
        self.width / self.ty.block_len() * self.ty.block_bytes()
    }

    pub(super) fn scale_of(&self, matrix: usize) -> f32 {
        self.scales[matrix % self.scales.len()]
    }

    pub(super) fn bias_of(&self, matrix: usize) -> Option<&[f32]> {
        self.bias
            .as_ref()
            .map(|bias| &bias[self.stored_row(matrix, 0)..][..self.rows])
    }

    fn stored_row(&self, matrix: usize, row: usize) -> usize {
        matrix * self.matrix_rows + self.first_row + row
    }

    pub(super) fn byte_range(&self, matrix: usize, rows: Range<usize>) -> Range<usize> {
        let start = |row| self.stored_row(matrix, row) * self.row_bytes();
        start(rows.start)..start(rows.end)
    }

    /// Decodes a row from column `start` on. That and the length of `out` must be whole blocks.
    pub(super) fn decode(&self, matrix: usize, row: usize, start: usize, out: &mut [f32]) {
        let bytes = |values: usize| values / self.ty.block_len() * self.ty.block_bytes();
        let row = &self.data.bytes()[self.stored_row(matrix, row) * self.row_bytes()..];
        let stored = &row[bytes(start)..][..bytes(out.len())];
        // The hardware's own prefetching stops at the end of each page.
        prefetch(
            row.get(self.row_bytes() + bytes(start)..)
                .and_then(|next| next.get(..stored.len()))
                .unwrap_or_default(),
        );
        vectorized(
            #[inline(always)]
            || self.decoder.decode(stored, out),
        );
    }
}
