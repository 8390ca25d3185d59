//! Tells whether a file was made from a base, by each tensor's error against what its type should give.
//!
//! A quantizer divides the range of a block into steps, so whatever the weights are like,
//!
//! ```text
//! root mean square of a block's errors ≈ factor · 2^(−bits per weight) · largest magnitude in the block
//! ```
//!
//! The median over a sample of blocks leaves out those that an imatrix has given up for one important column.
//!
//! A merged adapter is often smaller than that error. But it has a low rank, so it makes the errors of different rows
//! alike, where rounding leaves them independent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::pairs::TensorPair;
use crate::gguf::{Gguf, Tensor, split_name};
use crate::imatrix::weights_fingerprint;
use crate::kernels::math;
use crate::quant::{Decoder, GgmlType, StoredRows, is_quantizable};

/// Places at which a tensor is sampled. Neighbouring rows take one read from the disk.
const PLACES: usize = 3;
const ROWS_PER_PLACE: usize = 8;
/// The limit on a tensor's error, as a multiple of its type's usual one. An imatrix and error feedback both raise it.
const MOST_EXCESS: f32 = 1.8;
/// The limit on the squared correlation of two rows' errors, as a multiple of that by chance. Error feedback raises that too.
const MOST_CORRELATION: f32 = 5.0;
/// The most columns that the correlation is measured on, so that its limit means the same for any width.
const CORRELATION_COLUMNS: usize = 1024;
/// The median of the square of a standard normal variable.
const MEDIAN_BY_CHANCE: f32 = 0.455;
/// Quantizers copy norms and the like, but two converters may compute them differently in the last bits.
const COPY_TOLERANCE: f32 = 1e-5;
/// Half the smallest step of an `f16`, by which the scale of a faint block can be off.
const SCALE_UNDERFLOW: f32 = 1.0 / (1 << 25) as f32;

#[derive(PartialEq)]
pub enum Direction {
    FromBase,
    /// The file has more bits than the base, and holds what the base has lost.
    Swapped,
}

impl Direction {
    pub fn check(self, base: &Gguf, quantized: &Gguf) -> Result<()> {
        let [base, quantized] = [base, quantized].map(|file| file.path().display());
        ensure!(
            self == Self::FromBase,
            "{quantized} has more bits than the base {base}, so they seem to be swapped; -m names the file that the \
             others were quantized from"
        );
        Ok(())
    }
}

/// The key under which `quantize` stores [`weights_fingerprint`] of the base.
pub const BASE_KEY: &str = "quantize.base_fingerprint";

/// Whether `quantize` made the file from this base. It moves weights on purpose, further than their types explain.
pub fn names_its_base(quantized: &Gguf, base: &Gguf) -> bool {
    let named = quantized.metadata.str(BASE_KEY).ok().flatten();
    named.is_some_and(|named| named == weights_fingerprint(base))
}

/// Fails if a tensor is further from the base's than the two types explain.
pub fn check_made_from(base: &Gguf, quantized: &Gguf, pairs: &[TensorPair]) -> Result<Direction> {
    if names_its_base(quantized, base) {
        return Ok(Direction::FromBase);
    }
    let mut further_bits = 0.0;
    let mut holds_more = false;
    let mut correlations = BTreeMap::<_, Vec<_>>::new();
    for pair in pairs {
        let tensor = &quantized.tensors()[pair.quantized];
        let (original, _) = pair.locate(base, 0);
        // Tables of integers have no decoder.
        let Some(sample) = RowSample::of(tensor, pair, base) else {
            continue;
        };
        let name = &tensor.name;
        let types = [tensor.ty, original.ty];
        if types == [GgmlType::F32; 2] && !is_quantizable(name, &tensor.shape) {
            ensure!(
                sample.is_copy(),
                "its tensor {name} holds other values than the base's"
            );
            continue;
        }
        let width = tensor.shape[0];
        let [own, of_base] = types.map(|ty| UsualError::of(ty, width));
        // The file may have been made from a Q8_0 copy of the base.
        let of_q8_0 = UsualError::of(GgmlType::Q8_0, 32);
        let excess = sample.excess_over(own.with(of_base).with(of_q8_0));
        ensure!(
            excess <= MOST_EXCESS,
            "its tensor {name} holds other values than the base's, with {excess:.1} times the error of {}",
            tensor.ty
        );
        let group = correlations.entry((split_name(name).1, tensor.ty));
        group.or_default().push(sample.correlation_of_errors());
        let more_bits = bits_per_weight(tensor.ty, width) - bits_per_weight(original.ty, width);
        further_bits += f64::from(more_bits) * (width * tensor.rows()) as f64;
        holds_more |= more_bits > 0.0 && sample.excess_over(own) > MOST_EXCESS;
    }
    // An adapter changes a kind of tensor in most layers. One tensor alone may just have rows that are alike.
    for ((kind, _), group) in correlations {
        ensure!(
            group.len() == 1 || median(group) <= MOST_CORRELATION,
            "its {kind} tensors differ from the base's by a change of low rank, as after merging an adapter"
        );
    }
    Ok(match further_bits > 0.0 && holds_more {
        true => Direction::Swapped,
        false => Direction::FromBase,
    })
}

fn bits_per_weight(ty: GgmlType, width: usize) -> f32 {
    8.0 * ty.row_bytes(width).expect("a row is whole blocks") as f32 / width as f32
}

/// The root mean square of the errors in a block.
#[derive(Clone, Copy)]
struct UsualError {
    /// The weights that depend on one scale.
    block_len: usize,
    /// The part that grows with the weights, as a share of the block's largest magnitude.
    share: f32,
    /// The part that faint weights have too.
    floor: f32,
}

impl UsualError {
    /// The factors are the medians of llama.cpp's quantizer on real models.
    fn of(ty: GgmlType, width: usize) -> Self {
        use GgmlType::*;
        let has_row_scale = ty.row_bytes(0) != Some(0);
        let block_len = if has_row_scale {
            width
        } else {
            ty.block_len().max(32)
        };
        let (factor, bits) = match (ty, bits_per_weight(ty, width)) {
            // BF16 is the coarsest of the floats.
            (F32 | F16 | BF16 | BF16_R16, _) => (0.8, 10.0),
            (Q4_1 | Q5_1 | TQ1_0 | TQ2_0 | Q2_0 | IQ1_BN | IQ2_BN | IQ2_BN_R4, bits) => {
                (1.05, bits)
            }
            (_, bits) if block_len < 256 => (0.82, bits),
            (_, bits) => (0.55, bits),
        };
        // A long block multiplies its scale by a second one, and then by the code.
        let largest_multiple = if block_len < 256 { 128.0 } else { 4096.0 };
        Self {
            block_len,
            share: factor * (-bits).exp2(),
            floor: largest_multiple * SCALE_UNDERFLOW,
        }
    }

    /// Adds an independent error.
    fn with(self, other: Self) -> Self {
        Self {
            block_len: self.block_len.max(other.block_len),
            share: self.share.hypot(other.share),
            floor: self.floor.max(other.floor),
        }
    }
}

/// The same rows of both files.
struct RowSample {
    width: usize,
    quantized: Vec<f32>, // (rows, width)
    base: Vec<f32>,      // (rows, width)
}

impl RowSample {
    fn of(tensor: &Tensor, pair: &TensorPair, base: &Gguf) -> Option<Self> {
        let mut sample = Self {
            width: tensor.shape[0],
            quantized: vec![],
            base: vec![],
        };
        let count = tensor.rows().min(ROWS_PER_PLACE);
        let starts =
            (0..PLACES).map(|place| (tensor.rows() - count) * (2 * place + 1) / (2 * PLACES));
        // The places overlap in a small tensor, and a row would be just like itself.
        let rows: BTreeSet<_> = starts.flat_map(|start| start..start + count).collect();
        for row in rows {
            let (original, base_row) = pair.locate(base, row);
            sample.quantized.extend(decode_row(tensor, row)?);
            sample.base.extend(decode_row(original, base_row)?);
        }
        tensor.data.release();
        for index in pair.originals() {
            base.tensors()[index].data.release();
        }
        Some(sample)
    }

    /// NaN passes here and in [`Self::excess_over`], and is reported where it is met.
    fn is_copy(&self) -> bool {
        let mut values = self.quantized.iter().zip(&self.base);
        !values.any(|(own, base)| (own - base).abs() > COPY_TOLERANCE * base.abs())
    }

    /// Gives the median over the blocks of their error, as a multiple of the `usual` one.
    fn excess_over(&self, usual: UsualError) -> f32 {
        let [own_blocks, base_blocks] = [&self.quantized, &self.base].map(|values| {
            values
                .chunks(self.width)
                .flat_map(move |row| row.chunks(usual.block_len))
        });
        let mut multiples = vec![];
        for (own, base) in own_blocks.zip(base_blocks) {
            let squares: f32 = own.iter().zip(base).map(|(a, b)| (a - b).powi(2)).sum();
            let largest = base.iter().fold(0.0, |most, value| value.abs().max(most));
            let error = (squares / base.len() as f32).sqrt();
            multiples.push(error / (usual.share * largest).hypot(usual.floor));
        }
        median(multiples)
    }

    /// Gives the median over all pairs of rows of (Σ a·b)² / Σ (a·b)², for their errors a and b, as a multiple of
    /// what independent errors give.
    fn correlation_of_errors(&self) -> f32 {
        let pairs = self.quantized.iter().zip(&self.base);
        let errors: Vec<_> = pairs.map(|(own, base)| own - base).collect();
        let columns = self.width.min(CORRELATION_COLUMNS);
        let rows: Vec<_> = errors
            .chunks(self.width)
            .map(|row| &row[..columns])
            .collect();
        let mut ratios = vec![];
        for (index, &row) in rows.iter().enumerate() {
            for &other in &rows[..index] {
                let by_chance = math::sum_of([row, other, other], |[a, b, _]| (a * b).powi(2));
                ratios.push(math::dot(row, other).powi(2) / by_chance);
            }
        }
        median(ratios) / MEDIAN_BY_CHANCE
    }
}

/// Gives the lower median of the finite values, or 0.
fn median(mut values: Vec<f32>) -> f32 {
    values.retain(|value| value.is_finite());
    values.sort_by(f32::total_cmp);
    let middle = values.len().saturating_sub(1) / 2;
    values.get(middle).copied().unwrap_or(0.0)
}

fn decode_row(tensor: &Tensor, row: usize) -> Option<Vec<f32>> {
    let width = tensor.shape[0];
    let stored = StoredRows::new(Decoder::new(tensor.ty).ok()?, tensor.data.bytes(), width);
    let mut values = vec![0.0; width];
    stored.decode(row..row + 1, 0..width, &mut values);
    Some(values)
}
