//! Coarse copies of weights, for probes: rounded the way q3_K does, at the moment they are decoded.
//!
//! ```text
//! weight ≈ unit · block's scale · level        with a 6-bit scale and a level from −4 to 3
//! ```

use serde::{Deserialize, Serialize};

use crate::kernels::math::{ROUNDER, larger, smaller, sum_of_squares};
use crate::kernels::vectorized;

/// Weights that share a scale, and scales that share a unit.
const BLOCK: usize = 16;
const SUPER_BLOCK: usize = BLOCK * BLOCK;

/// The squared error and the squared weights, both weighted by the importance of their columns.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct QuantError {
    pub error: f64,
    pub energy: f64,
}

impl QuantError {
    pub fn relative(&self) -> Option<f64> {
        Some(self.error / self.energy).filter(|relative| relative.is_finite())
    }
}

impl std::ops::AddAssign for QuantError {
    fn add_assign(&mut self, other: Self) {
        self.error += other.error;
        self.energy += other.energy;
    }
}

/// One value of each block of a super-block, so that all blocks are searched at once.
type PerBlock = [f32; BLOCK];

/// Rounds to 3 bits. `importance` has one value per column, or none.
pub fn coarsen(values: &mut [f32], importance: &[f32]) -> QuantError {
    let mut total = QuantError::default();
    for (index, values) in values.chunks_mut(SUPER_BLOCK).enumerate() {
        let importance = importance.get(index * SUPER_BLOCK..).unwrap_or_default();
        total += vectorized(
            #[inline(always)]
            || {
                let scales = search_scales(values, importance);
                round_with(scales, values, importance)
            },
        );
    }
    total
}

#[inline(always)]
fn level(scaled: f32) -> f32 {
    smaller(larger(scaled, -4.0), 3.0) + ROUNDER - ROUNDER
}

#[inline(always)]
fn importance_at(importance: &[f32], column: usize) -> f32 {
    importance.get(column).copied().unwrap_or(1.0)
}

/// Finds for each block the scale with the least weighted error.
#[inline(always)]
fn search_scales(values: &[f32], importance: &[f32]) -> PerBlock {
    let spread = 2.0 * sum_of_squares(values) / values.len() as f32;
    let mut lines = [PerBlock::default(); BLOCK]; // (place in block, block)
    let mut weights = [PerBlock::default(); BLOCK]; // (place in block, block)
    for (index, &value) in values.iter().enumerate() {
        lines[index % BLOCK][index / BLOCK] = value;
        weights[index % BLOCK][index / BLOCK] = importance_at(importance, index);
    }
    let mut extremes = PerBlock::default();
    for (line, weights) in lines.iter().zip(&mut weights) {
        for block in 0..BLOCK {
            weights[block] *= (spread + line[block] * line[block]).sqrt();
            let is_larger = line[block].abs() > extremes[block].abs();
            extremes[block] = if is_larger {
                line[block]
            } else {
                extremes[block]
            };
        }
    }

    // Each trial maps the extreme value near the level -4, and fits the scale to the levels that result.
    let mut best_fit = PerBlock::default();
    let mut scales = PerBlock::default();
    for trial in -4..=4 {
        let target = 0.22 * trial as f32 - 4.0;
        let inverses = extremes.map(|extreme| {
            if extreme == 0.0 {
                0.0
            } else {
                target / extreme
            }
        });
        let mut correlation = PerBlock::default();
        let mut power = PerBlock::default();
        for (line, weights) in lines.iter().zip(&weights) {
            for block in 0..BLOCK {
                let level = level(line[block] * inverses[block]);
                correlation[block] += weights[block] * level * line[block];
                power[block] += weights[block] * level * level;
            }
        }
        for block in 0..BLOCK {
            let scale = correlation[block] / power[block];
            if scale * correlation[block] > best_fit[block] {
                best_fit[block] = scale * correlation[block];
                scales[block] = scale;
            }
        }
    }
    scales
}

/// Rounds the scales to 6 bits, and the values to the levels of those.
#[inline(always)]
fn round_with(scales: PerBlock, values: &mut [f32], importance: &[f32]) -> QuantError {
    let largest = scales
        .iter()
        .fold(f32::MIN_POSITIVE, |top, scale| top.max(scale.abs()));
    let unit = largest / 32.0;
    let mut error = 0.0;
    let mut energy = 0.0;
    for (block, (values, scale)) in values.chunks_mut(BLOCK).zip(scales).enumerate() {
        let scale = (scale / unit + ROUNDER - ROUNDER) * unit;
        let inverse = if scale.abs() < 1e-30 {
            0.0
        } else {
            1.0 / scale
        };
        for (index, value) in values.iter_mut().enumerate() {
            let rounded = scale * level(*value * inverse);
            let importance = importance_at(importance, block * BLOCK + index);
            error += importance * (*value - rounded) * (*value - rounded);
            energy += importance * *value * *value;
            *value = rounded;
        }
    }
    QuantError {
        error: error.into(),
        energy: energy.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Values close to normal, as trained weights are.
    fn weights(len: usize) -> Vec<f32> {
        let bytes = |index: usize| xxhash_rust::xxh3::xxh3_64(&index.to_le_bytes()).to_le_bytes();
        (0..len)
            .map(|index| {
                bytes(index)
                    .iter()
                    .map(|&byte| f32::from(byte) - 127.5)
                    .sum::<f32>()
                    * 1e-4
            })
            .collect()
    }

    #[test]
    fn the_error_is_that_of_three_bits_and_is_reported() {
        let before = weights(5000);
        let mut after = before.clone();
        let total = coarsen(&mut after, &[]);
        let error: f32 = before
            .iter()
            .zip(&after)
            .map(|(a, b)| (a - b).powi(2))
            .sum();
        assert!((total.error / f64::from(error) - 1.0).abs() < 1e-4);
        assert!(
            (0.018..0.025).contains(&(total.error / total.energy)),
            "{total:?}"
        );
    }

    #[test]
    fn important_columns_keep_their_values() {
        let importance: Vec<_> = (0..4096)
            .map(|column| if column % BLOCK == 3 { 1e4 } else { 1.0 })
            .collect();
        let total = coarsen(&mut weights(4096), &importance);
        assert!(total.error / total.energy < 0.008, "{total:?}");
    }

    #[test]
    fn zeros_stay_zeros() {
        let mut zeros = [0.0; 40];
        coarsen(&mut zeros, &[]);
        assert_eq!(zeros, [0.0; 40]);
    }
}
