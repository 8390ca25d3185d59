//! One matrix of a refinable tensor, as the rounding reads and writes it.

use std::sync::OnceLock;

use super::request::{Refinable, RefineRequest, Refinement};
use crate::kernels::vectorized;
use crate::model::{Halt, Model, Slot};
use crate::quant::{Codebook, Decoder, StoredRows};
use crate::rounding::QuantizedMatrix;

pub struct TargetMatrix<'a> {
    tensor: Refinable<'a>,
    file: Refinement<'a>,
    base: &'a Model,
    /// The matrix starts at this row of the tensor.
    first_row: usize,
    rows: usize,
    row_bytes: usize,
    /// This keeps the first failure to write.
    failure: &'a OnceLock<Halt>,
}

impl<'a> TargetMatrix<'a> {
    pub fn new(
        request: &RefineRequest<'a>,
        slot: &Slot,
        tensor: Refinable<'a>,
        matrix: usize,
        failure: &'a OnceLock<Halt>,
    ) -> Self {
        let all_rows = tensor.quantized.rows();
        let rows = all_rows / slot.matrices;
        Self {
            tensor,
            file: request.files[tensor.file],
            base: request.base,
            first_row: matrix * rows,
            rows,
            row_bytes: tensor.quantized.data.bytes().len() / all_rows,
            failure,
        }
    }
}

impl QuantizedMatrix for TargetMatrix<'_> {
    fn codebook(&self) -> Codebook {
        self.tensor.codebook
    }

    fn rows(&self) -> usize {
        self.rows
    }

    fn read_base(&self, row: usize, values: &mut [f32]) {
        let (original, row) = self
            .tensor
            .pair
            .locate(&self.base.gguf, self.first_row + row);
        let decoder = Decoder::new(original.ty).expect("the base is bound");
        let stored = StoredRows::new(decoder, original.data.bytes(), values.len());
        vectorized(
            #[inline(always)]
            || stored.decode(row..row + 1, 0..values.len(), values),
        );
        self.base
            .pager
            .touched(&original.data, stored.byte_range(row..row + 1));
    }

    fn read_stored(&self, row: usize) -> Vec<u8> {
        let data = &self.tensor.quantized.data;
        let start = (self.first_row + row) * self.row_bytes;
        let bytes = data.bytes()[start..][..self.row_bytes].to_vec();
        self.base.pager.touched(data, start..start + self.row_bytes);
        bytes
    }

    fn write(&self, first_row: usize, bytes: &[u8]) {
        let source = self.file.source();
        let start = (self.first_row + first_row) * self.row_bytes;
        if let Err(error) = self
            .file
            .draft
            .write(source, self.tensor.quantized, start, bytes)
        {
            self.failure.get_or_init(|| Halt::failed(error));
        }
    }
}
