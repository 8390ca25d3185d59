//! Rounds rows to 16-bit integers, scaled so that the dot product of any two fits in 32 bits.
//!
//! ```text
//! rounded = round(values / step),  step = max(norm(values) / sqrt(2^31), max|values| / 32767)
//! ```
//!
//! By the Cauchy-Schwarz inequality, a dot product is at most the product of the two norms.

use crate::kernels::math::{self, ROUNDER};

/// The square root of 2^31, less a margin for the error of a sum in `f32`.
const NORM_LIMIT: f32 = 46_300.0;
/// Values that round to less than this keep under two digits.
const FEW_ACTIVATION_STEPS: u16 = 32;
/// The limit for weights is stricter, because a huge weight also magnifies the rounding of its
/// input, and does so for every token.
const FEW_WEIGHT_STEPS: f32 = 256.0;
/// A long row has few steps for each value anyway, so there the limit is this share of their root
/// mean square.
const SMALL_SHARE_OF_RMS: f32 = 0.35;

/// Rounds `values` into `out`, pads that with zeros, and returns the size of one step, or `None` if
/// a value is not finite or its square is not. Call it inside `vectorized`.
#[inline(always)]
pub fn round_row(values: &[f32], out: &mut [i16]) -> Option<f32> {
    let (energy, peak) = math::energy_and_peak(values);
    if !energy.is_finite() {
        return None;
    }
    let step = step_for(energy, peak, values.len());
    let factor = inverse_step(step, peak);
    let (rounded, padding) = out.split_at_mut(values.len());
    for (rounded, value) in rounded.iter_mut().zip(values) {
        *rounded = (value * factor + ROUNDER).to_bits() as i16;
    }
    if !padding.is_empty() {
        padding.fill(0);
    }
    Some(step)
}

/// Gives the step for `len` values with this sum of squares and this largest magnitude.
#[inline(always)]
pub fn step_for(energy: f32, peak: f32, len: usize) -> f32 {
    let root_len = (len as f32).sqrt();
    // The squares of tiny values vanish, so their norm is bounded from the largest.
    let norm = if peak < 1e-15 {
        peak * root_len
    } else {
        energy.sqrt()
    };
    // Rounding moves each value by at most a half, and so the norm by at most half the root of the
    // length.
    (norm / (NORM_LIMIT - 0.5 * root_len)).max(peak / f32::from(i16::MAX))
}

/// Values so small that the inverse could overflow become zeros.
#[inline(always)]
pub fn inverse_step(step: f32, peak: f32) -> f32 {
    if peak < 1e-30 { 0.0 } else { 1.0 / step }
}

/// Whether a few huge values made `step` too coarse for three quarters of the other activations.
/// `rounded` holds the values in steps.
#[inline(always)]
pub fn has_outlier_activations(values: &[f32], rounded: &[i16], step: f32) -> bool {
    is_mostly_below(values, rounded, step, FEW_ACTIVATION_STEPS)
}

/// Asks the same of a row of weights.
#[inline(always)]
pub fn has_outlier_weights(values: &[f32], rounded: &[i16], step: f32) -> bool {
    let rms_steps = NORM_LIMIT / (values.len() as f32).sqrt();
    let few_steps = FEW_WEIGHT_STEPS.min(SMALL_SHARE_OF_RMS * rms_steps) as u16;
    is_mostly_below(values, rounded, step, few_steps)
}

/// Zeros are left out, because rounding keeps them exact.
#[inline(always)]
fn is_mostly_below(values: &[f32], rounded: &[i16], step: f32, few_steps: u16) -> bool {
    // An ordinary row is cleared by its first few values.
    let mut fine = 0;
    for block in rounded.chunks(256) {
        let is_fine = |level: &i16| u16::from(level.unsigned_abs() > few_steps);
        fine += usize::from(block.iter().map(is_fine).fold(0, u16::wrapping_add));
        if 4 * fine >= values.len() {
            return false;
        }
    }
    let threshold = f32::from(few_steps) * step;
    let mut coarse = 0_u32;
    let mut fine = 0_u32;
    for value in values {
        coarse += u32::from((value.abs() < threshold) & (*value != 0.0));
        fine += u32::from(value.abs() >= threshold);
    }
    coarse > 3 * fine
}
