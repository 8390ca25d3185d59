//! A weight tensor in the mapped file, and one matrix of it as a product reads it.

use std::ops::Range;
use std::sync::Arc;

use super::pass::Alteration;
use super::site::Site;
use crate::gguf::{Pager, Span};
use crate::kernels::{Scratch, Weights, math, prefetch, vectorized};
use crate::quant::{Decoder, GgmlType, StoredRows};

/// A multiple of every stored type's block, in values.
const LARGEST_BLOCK: usize = 256;

/// A view of a tensor, of shape (matrices, rows, width). A product takes `width` values to `rows`.
#[derive(Clone)]
pub struct Weight {
    pub name: Arc<str>,
    /// The index among the file's tensors.
    pub tensor: usize,
    /// The input that it multiplies, or `None` for a table whose rows are only looked up.
    pub site: Option<Site>,
    pub width: usize,
    pub rows: usize,
    /// The count of experts or heads, or 1 for a dense weight.
    pub matrices: usize,
    /// The view's first row in each stored matrix.
    pub first_row: usize,
    /// Whether it is always multiplied in `f32`, as a router is, where a near tie has large effects.
    pub(super) is_exact: bool,
    /// Rows in each stored matrix.
    pub(super) matrix_rows: usize,
    pub(super) data: Span,
    pub(super) pager: Arc<Pager>,
    pub(super) ty: GgmlType,
    pub(super) decoder: Decoder,
    /// One value per stored row.
    pub(super) bias: Option<Arc<[f32]>>,
    /// One factor for all matrices, or one for each.
    pub(super) scales: Arc<[f32]>,
    /// One factor per stored row.
    pub(super) row_scales: Option<Arc<[f32]>>,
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

    /// The factor on one matrix's product.
    pub fn scale(&self, matrix: usize) -> f32 {
        self.scales[matrix % self.scales.len()] * self.ty.product_factor()
    }

    /// The further factors on the rows of one matrix, if it has any.
    pub fn row_scales(&self, matrix: usize) -> Option<&[f32]> {
        Some(&self.row_scales.as_ref()?[matrix * self.matrix_rows + self.first_row..][..self.rows])
    }

    /// Multiply-adds for one input row through one matrix.
    pub(super) fn work(&self) -> f64 {
        (self.width * self.rows) as f64
    }

    /// Tells the system that only a few rows will be read, in no order.
    pub(super) fn expect_scattered_reads(&self) {
        self.data.expect_scattered_reads();
    }
}

/// One matrix of a weight, as it is stored or as a probe alters it.
#[derive(Clone)]
pub struct WeightMatrix<'a> {
    pub weight: &'a Weight,
    pub matrix: usize,
    pub alteration: Option<Arc<dyn Alteration + 'a>>,
}

impl WeightMatrix<'_> {
    pub fn is_altered_for(&self, stream_row: usize) -> bool {
        self.alteration
            .as_ref()
            .is_some_and(|each| each.stream_rows().contains(&stream_row))
    }

    /// A copy that has the alteration only if this row of the stream sees it.
    pub fn as_seen_by(&self, stream_row: usize) -> Self {
        let alteration = self
            .alteration
            .as_ref()
            .filter(|_| self.is_altered_for(stream_row));
        Self {
            alteration: alteration.cloned(),
            ..*self
        }
    }

    /// Reads part of one row of a table, from `first_column` on.
    pub fn look_up(&self, row: usize, first_column: usize, out: &mut [f32]) {
        let start = first_column - first_column % LARGEST_BLOCK;
        let end = (first_column + out.len()).next_multiple_of(LARGEST_BLOCK);
        let mut blocks = Scratch::new(end.min(self.weight.width) - start);
        self.decode_from(row, start, &mut blocks);
        out.copy_from_slice(&blocks[first_column - start..][..out.len()]);
        self.finished(row..row + 1);
    }

    /// `first_column` and the length of `out` must be whole blocks.
    fn decode_from(&self, row: usize, first_column: usize, out: &mut [f32]) {
        let (stored, stored_row) = (self.stored(), self.stored_row(row));
        let columns = first_column..first_column + out.len();
        // The hardware stops prefetching at the end of each page. Part of a row is a look-up, which
        // does not go on to the next row.
        if out.len() == self.weight.width {
            prefetch(stored.bytes_ahead(stored_row));
        }
        vectorized(
            #[inline(always)]
            || stored.decode(stored_row..stored_row + 1, columns, out),
        );
        if let Some(alteration) = &self.alteration {
            alteration.apply(row, first_column, out);
        }
        if let Some(scales) = self.weight.row_scales(self.matrix) {
            vectorized(
                #[inline(always)]
                || math::scale(out, scales[row]),
            );
        }
    }

    fn stored_row(&self, row: usize) -> usize {
        self.matrix * self.weight.matrix_rows + self.weight.first_row + row
    }

    fn stored(&self) -> StoredRows<'_> {
        let weight = self.weight;
        StoredRows::new(weight.decoder, weight.data.bytes(), weight.width)
    }
}

impl Weights for WeightMatrix<'_> {
    fn name(&self) -> &str {
        &self.weight.name
    }

    fn decode(&self, row: usize, out: &mut [f32]) {
        self.decode_from(row, 0, out);
    }

    fn finished(&self, rows: Range<usize>) {
        let rows = self.stored_row(rows.start)..self.stored_row(rows.end);
        let Weight { pager, data, .. } = self.weight;
        pager.touched(data, self.stored().byte_range(rows));
    }

    fn scale(&self) -> f32 {
        self.weight.scale(self.matrix)
    }

    fn bias(&self) -> Option<&[f32]> {
        Some(&self.weight.bias.as_ref()?[self.stored_row(0)..][..self.weight.rows])
    }
}
