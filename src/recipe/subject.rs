//! One tensor as the planner sees it, and what it takes and costs in each type.

use super::palette::{Palette, Quantizer};
use crate::quant::GgmlType;

/// The quantizers pad the header and every tensor to this.
pub const ALIGNMENT: u64 = 32;
/// Only CPUs round an input in the way that was measured, while an error in the weights costs on any device.
/// Counted in full, the rounding can take so many bits from the layers that the file is worse everywhere.
const ROUNDING_SHARE: f64 = 0.5;

/// A tensor of the model. Its rows fit its type.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub ty: GgmlType,
    pub has_entry: bool,
    /// What it costs to store this tensor as q3_K.
    pub sensitivity: f64,
    /// What it costs to round its input for a type with blocks of 32, and of 256.
    pub input_rounding: [f64; 2],
}

/// The type that a recipe gives to one tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TypeChoice<'a> {
    pub name: &'a str,
    pub ty: GgmlType,
    pub bytes: u64,
    /// Whether the calibrated file has it in another quantized type.
    pub requantized: bool,
}

impl<'a> Subject<'a> {
    pub(super) fn weights(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }

    pub(super) fn bytes_as(&self, ty: GgmlType) -> u64 {
        let Some((&row_len, rest)) = self.shape.split_first() else {
            return 0;
        };
        let rows: u64 = rest.iter().map(|&size| size as u64).product();
        (ty.row_bytes(row_len).unwrap_or(0) as u64 * rows).next_multiple_of(ALIGNMENT)
    }

    /// Returns the types that suit it, with their relative errors.
    pub(super) fn types(&self, palette: &Palette) -> Vec<(GgmlType, f64)> {
        let mut types = palette.for_tensor(self.shape[0], self.has_entry);
        // The stored weights are the original, and the quantizer copies a tensor that keeps its type.
        if palette.keeps(self.ty) {
            types.insert(0, (self.ty, 0.0));
        }
        types
    }

    /// The cost is `sensitivity × relative error`, plus a share of that of rounding the input for
    /// this type's blocks.
    pub(super) fn cost(&self, ty: GgmlType, error: f64, quantizer: Quantizer) -> f64 {
        let [short_blocks, long_blocks] = self.input_rounding;
        let rounding = match quantizer.input_block_len(ty) {
            None => 0.0,
            Some(256) => long_blocks,
            Some(_) => short_blocks,
        };
        self.sensitivity * error + ROUNDING_SHARE * rounding
    }

    pub(super) fn choice(&self, ty: GgmlType) -> TypeChoice<'a> {
        let requantized = self.ty.is_quantized() && self.ty != ty;
        TypeChoice {
            name: self.name,
            ty,
            bytes: self.bytes_as(ty),
            requantized,
        }
    }
}
