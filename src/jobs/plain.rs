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

/// Squared errors of a tensor's products in one type, as multiples of that from its weights in `q3_K`.
#[derive(Default)]
pub struct TypeErrors {
    pub weights: f64,
    /// The error from llama.cpp's rounding of the input to 8 bits on a CPU.
    pub input: f64,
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

    /// Measures each type's errors on a few of the tensor's rows. Gives `None` if `q3_K` does not fit the rows, or has
    /// no error.
    pub fn relative_errors(&self, tensor: &Tensor, types: &[GgmlType]) -> Option<Vec<TypeErrors>> {
        GgmlType::Q3_K.row_bytes(tensor.shape[0])?;
        // Experts differ in their importance, so each of a few gives some of the rows.
        let matrix_rows = self.matrix_rows(tensor);
        let matrices = tensor.rows() / matrix_rows;
        let (sampled, count) = (matrices.min(2), matrix_rows.min(PANEL_ROWS));
        let mut samples = vec![];
        for index in 0..sampled {
            let first = index * matrices / sampled * matrix_rows;
            let rows = Vec::from_iter((0..count).map(|row| first + row * matrix_rows / count));
            let mut values = vec![0.0; tensor.shape[0]];
            let mut squares = values.clone();
            for &row in &rows {
                self.base.read_row(tensor, row, &mut values);
                math::add_squares(&mut squares, &values);
            }
            samples.push((rows, squares));
        }
        let errors_in = |ty: GgmlType, unit: f64| {
            let mut errors = TypeErrors::default();
            for (rows, squares) in &samples {
                errors.weights += self.quantize(tensor, ty, rows).1 / unit;
                if let Some(block_len) = ty.input_block_len() {
                    let noise = rounding_noise(&self.importance(tensor, rows[0]), block_len);
                    errors.input += f64::from(math::dot(&noise, squares)) / unit;
                }
            }
            errors
        };
        let unit = Some(errors_in(GgmlType::Q3_K, 1.0).weights).filter(|it| it.is_normal())?;
        Some(parallel::map(types, |&ty| errors_in(ty, unit)))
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

/// Estimates each input column's squared error in 8 bits, from the columns' mean squares:
///
/// ```text
/// peak² = the block's largest mean square + 2 · ln(block length) · their mean
/// error = (peak / 127)² / 12,  or the column's own mean square if that is less
/// ```
///
/// The first term is a lasting outlier's, and the second is about the largest of so many normal values.
fn rounding_noise(mean_squares: &[f32], block_len: usize) -> Vec<f32> {
    let mut noise = vec![];
    for block in mean_squares.chunks(block_len) {
        let len = block.len() as f32;
        let peak_squared = math::max_magnitude(block) + 2.0 * len.ln() * math::sum(block) / len;
        let error = peak_squared / (127.0 * 127.0 * 12.0);
        noise.extend(block.iter().map(|own| own.min(error)));
    }
    noise
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimated_noise_is_within_half_of_that_of_rounding() {
        let normal = |index: usize| {
            let bytes = xxhash_rust::xxh3::xxh3_64(&index.to_le_bytes()).to_le_bytes();
            let centred = bytes.iter().map(|&byte| f32::from(byte) - 127.5);
            centred.sum::<f32>() / 209.0
        };
        for (outlier, block_len) in [(1.0, 32), (1.0, 256), (40.0, 32), (40.0, 256)] {
            let mut mean_squares = [1.0; 256];
            mean_squares[7] = outlier * outlier;
            let scale = |index: usize| f32::sqrt(mean_squares[index % 256]);
            let exact = Vec::from_iter((0..256 * 100).map(|index| normal(index) * scale(index)));
            let mut errors = exact.clone();
            math::round_to_8_bits(&mut errors, block_len);
            math::add_scaled(&mut errors, &exact, -1.0);
            let measured = math::sum_of_squares(&errors) / 100.0;
            let ratio = math::sum(&rounding_noise(&mean_squares, block_len)) / measured;
            assert!(
                (0.5..1.5).contains(&ratio),
                "{outlier} {block_len}: {ratio}"
            );
        }
    }
}
