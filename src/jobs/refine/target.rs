//! One matrix of a refinable tensor, as the rounding reads and writes it.

use std::sync::OnceLock;

use super::request::{Refinable, RefineRequest, Refinement};
use crate::gguf::Pager;
use crate::kernels::vectorized;
use crate::model::{Halt, Slot};
use crate::quant::{Codebook, Decoder, StoredRows};
use crate::rounding::QuantizedMatrix;

pub struct TargetMatrix<'a> {
    tensor: Refinable<'a>,
    file: Refinement<'a>,
    original: StoredRows<'a>,
    pager: &'a Pager,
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
        let original = tensor.original;
        let decoder = Decoder::new(original.ty).expect("the base is bound");
        let all_rows = original.rows();
        let rows = all_rows / slot.matrices;
        Self {
            tensor,
            file: request.files[tensor.file],
            original: StoredRows::new(decoder, original.data.bytes(), slot.width),
            pager: &request.base.pager,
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
        let rows = self.first_row + row..self.first_row + row + 1;
        vectorized(
            #[inline(always)]
            || self.original.decode(rows.clone(), 0..values.len(), values),
        );
        self.pager
            .touched(&self.tensor.original.data, self.original.byte_range(rows));
    }

    fn read_stored(&self, row: usize) -> Vec<u8> {
        let data = &self.tensor.quantized.data;
        let start = (self.first_row + row) * self.row_bytes;
        let bytes = data.bytes()[start..][..self.row_bytes].to_vec();
        self.pager.touched(data, start..start + self.row_bytes);
        bytes
    }

    fn write(&self, first_row: usize, bytes: &[u8]) {
        let Refinement { source, draft } = self.file;
        let start = (self.first_row + first_row) * self.row_bytes;
        if let Err(error) = draft.write(source, self.tensor.quantized, start, bytes) {
            self.failure.get_or_init(|| Halt::failed(error));
        }
    }
}
