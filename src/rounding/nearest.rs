//! The nearest level, for types that have a code for each value. Call these inside `vectorized`.

use crate::kernels::math::{ROUNDER, larger, smaller};
use crate::kernels::{ColumnValues, PANEL_ROWS};

/// One column of a panel's codes.
pub type ColumnCodes = [u16; PANEL_ROWS];

/// Replaces each value by the nearest whole number from 0 to `top`.
#[inline(always)]
pub fn round_evenly(top: u16, values: &mut ColumnValues, codes: &mut ColumnCodes) {
    for (value, code) in values.iter_mut().zip(codes) {
        // NaN becomes 0.
        let shifted = smaller(larger(0.0, *value), f32::from(top)) + ROUNDER;
        *code = shifted.to_bits() as u16;
        *value = shifted - ROUNDER;
    }
}

/// Replaces each value by the nearest of the ascending `levels`.
#[inline(always)]
pub fn round_to_levels(levels: &[f32], values: &mut ColumnValues, codes: &mut ColumnCodes) {
    let mut nearest = [levels[0]; PANEL_ROWS];
    let mut passed = [0_u32; PANEL_ROWS];
    for pair in levels.windows(2) {
        let middle = (pair[0] + pair[1]) / 2.0;
        let upper = pair[1];
        for lane in 0..PANEL_ROWS {
            let is_above = values[lane] > middle;
            nearest[lane] = if is_above { upper } else { nearest[lane] };
            passed[lane] += u32::from(is_above);
        }
    }
    *values = nearest;
    *codes = passed.map(|count| count as u16);
}
