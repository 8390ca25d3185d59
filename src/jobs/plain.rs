//! Quantizes each tensor on its own, by its imatrix entry. `quantize` starts from such a file, and must beat it.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use half::{bf16, f16};

use crate::gguf::Tensor;
use crate::imatrix::Imatrix;
use crate::kernels::{Compute, PANEL_ROWS, math, parallel};
use crate::model::Model;
use crate::quant::{Codebook, GgmlType};
use crate::rounding::quantize_plainly;

/// Panels for each thread between two writes.
const PANELS_PER_THREAD: usize = 4;
/// Bytes of a tensor that are copied at once.
const COPIED_BYTES: usize = 4 << 20;
/// The weight of a uniform prior in tokens, which matters for an expert that has seen few.
const PRIOR_TOKENS: f64 = 2.0;

pub struct PlainQuantizer<'a> {
    pub base: &'a Model,
    pub imatrix: &'a Imatrix,
    pub compute: Compute<'a>,
}

impl PlainQuantizer<'_> {
    /// Writes a tensor's bytes in this type. `advance` hears of each share of it that is done. After a stop it fails.
    pub fn write(
        &self,
        tensor: &Tensor,
        ty: GgmlType,
        out: &mut dyn Write,
        advance: &dyn Fn(f64),
    ) -> Result<()> {
        if ty == tensor.ty {
            for (index, piece) in tensor.data.bytes().chunks(COPIED_BYTES).enumerate() {
                out.write_all(piece)?;
                let start = index * COPIED_BYTES;
                self.base
                    .pager
                    .touched(&tensor.data, start..start + piece.len());
            }
            advance(1.0);
            return Ok(());
        }
        let matrix_rows = self.matrix_rows(tensor);
        let panel_at =
            |row: usize| row..(row + PANEL_ROWS).min((row + 1).next_multiple_of(matrix_rows));
        let mut panels = std::iter::successors(Some(panel_at(0)), |rows| Some(panel_at(rows.end)))
            .take_while(|rows| rows.start < tensor.rows())
            .peekable();
        while panels.peek().is_some() {
            ensure!(!self.compute.is_stopped(), "the run was stopped");
            let some = panels
                .by_ref()
                .take(PANELS_PER_THREAD * parallel::threads());
            for (rows, bytes, error) in parallel::map(some, |rows| {
                let (bytes, error) = self.quantize(tensor, ty, &Vec::from_iter(rows.clone()));
                (rows, bytes, error)
            }) {
                if !error.is_finite() {
                    bail!(
                        "the weights of {} hold NaN or infinity, or are too large for {ty}",
                        tensor.name
                    );
                }
                out.write_all(&bytes)?;
                advance(rows.len() as f64 / tensor.rows() as f64);
            }
        }
        Ok(())
    }

    /// Measures each type's squared error on a few of the tensor's rows, as a multiple of that in `q3_K`. Gives `None`
    /// if `q3_K` does not fit the rows, or has no error.
    pub fn relative_errors(&self, tensor: &Tensor, types: &[GgmlType]) -> Option<Vec<f64>> {
        GgmlType::Q3_K.row_bytes(tensor.shape[0])?;
        // Experts differ in their importance, so each of a few gives some of the rows.
        let matrix_rows = self.matrix_rows(tensor);
        let matrices = tensor.rows() / matrix_rows;
        let (sampled, count) = (matrices.min(2), matrix_rows.min(PANEL_ROWS));
        let error_in = |ty: GgmlType| -> f64 {
            let of_matrix = |index: usize| {
                let first = index * matrices / sampled * matrix_rows;
                let rows = Vec::from_iter((0..count).map(|row| first + row * matrix_rows / count));
                self.quantize(tensor, ty, &rows).1
            };
            (0..sampled).map(of_matrix).sum()
        };
        let unit = Some(error_in(GgmlType::Q3_K)).filter(|error| error.is_normal())?;
        Some(parallel::map(types, |&ty| error_in(ty) / unit))
    }

    /// Rows of the tensor that share one importance for each column.
    fn matrix_rows(&self, tensor: &Tensor) -> usize {
        let entry = self.imatrix.entries.get(&tensor.name);
        tensor.rows() / entry.map_or(1, |entry| entry.sums.len() / tensor.shape[0])
    }

    fn importance(&self, tensor: &Tensor, row: usize) -> Vec<f32> {
        let width = tensor.shape[0];
        let Some(entry) = self.imatrix.entries.get(&tensor.name) else {
            return vec![1.0; width];
        };
        let matrix = row / self.matrix_rows(tensor);
        let sums = &entry.sums[matrix * width..][..width];
        let tokens = entry.counts[matrix % entry.counts.len()].max(1) as f64;
        let mean = sums.iter().sum::<f64>() / width as f64;
        let importance = |sum: &f64| (sum / mean + PRIOR_TOKENS / tokens) as f32;
        sums.iter().map(importance).collect()
    }

    /// Gives the bytes and the weighted squared error of up to a panel of rows of one matrix.
    fn quantize(&self, tensor: &Tensor, ty: GgmlType, rows: &[usize]) -> (Vec<u8>, f64) {
        let read =
            |index: usize, values: &mut [f32]| self.base.read_row(tensor, rows[index], values);
        if let Some(codebook) = Codebook::of(ty) {
            let importance = self.importance(tensor, rows[0]);
            return quantize_plainly(
                self.compute.workspace,
                codebook,
                &importance,
                rows.len(),
                &read,
            );
        }
        let mut values = vec![0.0; rows.len() * tensor.shape[0]];
        for (index, row) in values.chunks_mut(tensor.shape[0]).enumerate() {
            read(index, row);
        }
        let fits = math::sum(&values).is_finite()
            && (ty != GgmlType::F16 || math::max_magnitude(&values) <= f16::MAX.to_f32());
        let values = values.into_iter();
        let bytes = match ty {
            GgmlType::F16 => values
                .flat_map(|value| f16::from_f32(value).to_le_bytes())
                .collect(),
            GgmlType::BF16 => values
                .flat_map(|value| bf16::from_f32(value).to_le_bytes())
                .collect(),
            GgmlType::F32 => values.flat_map(f32::to_le_bytes).collect(),
            _ => unreachable!("the palette has only types that can be written"),
        };
        (bytes, if fits { 0.0 } else { f64::INFINITY })
    }
}
