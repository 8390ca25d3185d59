//! A view of a stored weight: some rows of each of its matrices.

use std::ops::Range;
use std::sync::Arc;

use super::site::Site;
use crate::gguf::{Pager, Span};
use crate::kernels::{prefetch, vectorized};
use crate::quant::{Decoder, GgmlType, StoredRows};

/// Its shape is (matrices, rows, width). A product with it takes `width` values and gives `rows`.
#[derive(Clone)]
pub struct Weight {
    pub name: Arc<str>,
    /// This is the position in the file's list of tensors.
    pub tensor: usize,
    /// A table, whose rows are looked up and not multiplied, has no site.
    pub site: Option<Site>,
    pub width: usize,
    pub rows: usize,
    /// Each expert or head is a matrix, and a dense weight is one.
    pub matrices: usize,
    /// The view starts at this row of each stored matrix.
    pub first_row: usize,
    /// Whether it is always multiplied in `f32`, because a near tie in the result has large effects.
    pub(super) is_exact: bool,
    /// The stored matrices lie this many rows apart.
    pub(super) matrix_rows: usize,
    pub(super) data: Span,
    pub(super) pager: Arc<Pager>,
    pub(super) ty: GgmlType,
    pub(super) decoder: Decoder,
    /// There is one value per stored row.
    pub(super) bias: Option<Arc<[f32]>>,
    /// There is one for all matrices, or one for each.
    pub(super) scales: Arc<[f32]>,
}

impl Weight {
    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self {
            first_row: self.first_row + rows.start,
            rows: rows.len(),
            ..self.clone()
        }
    }

    pub(super) fn scaled(self, factor: f32) -> Self {
        let scales = self.scales.iter().map(|scale| scale * factor).collect();
        Self { scales, ..self }
    }

    pub(super) fn exact(self) -> Self {
        Self {
            is_exact: true,
            ..self
        }
    }

    /// Counts the multiply-adds for one row of input through one matrix.
    pub(super) fn work(&self) -> f64 {
        (self.width * self.rows) as f64
    }

    pub(super) fn scale_of(&self, matrix: usize) -> f32 {
        self.scales[matrix % self.scales.len()] * self.ty.product_factor()
    }

    pub(super) fn bias_of(&self, matrix: usize) -> Option<&[f32]> {
        let bias = self.bias.as_ref()?;
        Some(&bias[self.stored_row(matrix, 0)..][..self.rows])
    }

    /// Decodes a row from `first_column` on. That and the length of `out` must be whole blocks.
    pub(super) fn decode(&self, matrix: usize, row: usize, first_column: usize, out: &mut [f32]) {
        let stored = self.stored();
        let row = self.stored_row(matrix, row);
        let columns = first_column..first_column + out.len();
        // The hardware's own prefetching stops at the end of each page. Only look-ups read part of a
        // row, and they do not go on to the next.
        if out.len() == self.width {
            prefetch(stored.bytes_ahead(row));
        }
        vectorized(
            #[inline(always)]
            || stored.decode(row..row + 1, columns, out),
        );
    }

    /// Says that a run reads only a small share of the rows, in no order.
    pub(super) fn expect_scattered_reads(&self) {
        self.data.expect_scattered_reads();
    }

    /// Tells the pager that these rows have been decoded, so that it can let go of their pages.
    pub(super) fn note_read(&self, matrix: usize, rows: Range<usize>) {
        let rows = self.stored_row(matrix, rows.start)..self.stored_row(matrix, rows.end);
        self.pager
            .touched(&self.data, self.stored().byte_range(rows));
    }

    fn stored_row(&self, matrix: usize, row: usize) -> usize {
        matrix * self.matrix_rows + self.first_row + row
    }

    fn stored(&self) -> StoredRows<'_> {
        StoredRows::new(self.decoder, self.data.bytes(), self.width)
    }
}
