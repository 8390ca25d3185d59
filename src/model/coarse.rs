//! Coarse copies of weights, for probes: rounded the way q3_K does, at the moment they are decoded.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::kernels::math::{ROUNDER, larger, smaller};
use crate::kernels::vectorized;

/// Weights that share a scale, and scales that share one of their own.
const BLOCK: usize = 16;
pub const SUPER_BLOCK: usize = BLOCK * BLOCK;

/// Which rows of a pass see which tensors coarsely.
#[derive(Default)]
pub struct Coarse {
    /// The first rows are exact. Every other row repeats the token of the one a multiple of this before.
    pub clean_rows: usize,
    pub rows_by_tensor: HashMap<usize, Range<usize>>,
    pub damage_by_tensor: HashMap<usize, Damage>,
    /// The tensor, matrix and first row of each view in that sum, which counts once however often it is read.
    pub counted: HashSet<(usize, usize, usize)>,
}

/// Squared error and squared weights, both weighted by the importance of their columns.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Damage {
    pub error: f64,
    pub energy: f64,
}

impl Damage {
    pub fn relative(&self) -> Option<f64> {
        Some(self.error / self.energy).filter(|relative| relative.is_finite())
    }
}

impl std::ops::AddAssign for Damage {
    fn add_assign(&mut self, other: Self) {
        self.error += other.error;
        self.energy += other.energy;
    }
}

/// One value of each block of a super-block, so that all blocks are searched at once.
type Across = [f32; BLOCK];

/// Rounds to 3 bits. `importance` has one value per column, or none.
pub fn coarsen(values: &mut [f32], importance: &[f32]) -> Damage {
    let mut damage = Damage::default();
    for (index, values) in values.chunks_mut(SUPER_BLOCK).enumerate() {
        let importance = importance.get(index * SUPER_BLOCK..).unwrap_or_default();
        damage += vectorized(
            #[inline(always)]
            || coarsen_super_block(values, importance),
        );
    }
    damage
}

#[inline(always)]
fn level(scaled: f32) -> f32 {
    smaller(larger(scaled, -4.0), 3.0) + ROUNDER - ROUNDER
}

#[inline(always)]
fn coarsen_super_block(values: &mut [f32], importance: &[f32]) -> Damage {
    let importance_of = |index: usize| importance.get(index).copied().unwrap_or(1.0);
    let spread = 2.0 * crate::kernels::math::sum_of_squares(values) / values.len() as f32;
    let (mut lines, mut weights): ([Across; BLOCK], [Across; BLOCK]) = Default::default();
    for (index, &value) in values.iter().enumerate() {
        lines[index % BLOCK][index / BLOCK] = value;
        weights[index % BLOCK][index / BLOCK] = importance_of(index);
    }
    let mut extremes: Across = Default::default();
    for (line, weights) in lines.iter().zip(&mut weights) {
        for block in 0..BLOCK {
            weights[block] *= (spread + line[block] * line[block]).sqrt();
            extremes[block] = if line[block].abs() > extremes[block].abs() {
                line[block]
            } else {
                extremes[block]
            };
        }
    }

    // Each trial maps the extreme value near the level -4, and fits the scale to the levels that result.
    let (mut best_fit, mut scales): (Across, Across) = Default::default();
    for trial in -4..=4 {
        let inverses = extremes.map(|extreme| {
            if extreme == 0.0 {
                0.0
            } else {
                (0.22 * trial as f32 - 4.0) / extreme
            }
        });
        let (mut correlation, mut power): (Across, Across) = Default::default();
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
                (best_fit[block], scales[block]) = (scale * correlation[block], scale);
            }
        }
    }

    let unit = scales
        .iter()
        .fold(f32::MIN_POSITIVE, |top, scale| top.max(scale.abs()))
        / 32.0;
    let (mut error, mut energy) = (0.0, 0.0);
    for (block, (values, scale)) in values.chunks_mut(BLOCK).zip(scales).enumerate() {
        let scale = (scale / unit + ROUNDER - ROUNDER) * unit;
        let inverse = if scale.abs() < 1e-30 {
            0.0
        } else {
            1.0 / scale
        };
        for (index, value) in values.iter_mut().enumerate() {
            let (rounded, importance) = (
                scale * level(*value * inverse),
                importance_of(block * BLOCK + index),
            );
            error += importance * (*value - rounded) * (*value - rounded);
            energy += importance * *value * *value;
            *value = rounded;
        }
    }
    Damage {
        error: error.into(),
        energy: energy.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Close to normal, as trained weights are.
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
        let (before, mut after) = (weights(5000), weights(5000));
        let damage = coarsen(&mut after, &[]);
        let error: f32 = before
            .iter()
            .zip(&after)
            .map(|(a, b)| (a - b).powi(2))
            .sum();
        assert!((damage.error / f64::from(error) - 1.0).abs() < 1e-4);
        assert!(
            (0.018..0.025).contains(&(damage.error / damage.energy)),
            "{damage:?}"
        );
    }

    #[test]
    fn important_columns_keep_their_values() {
        let importance: Vec<_> = (0..4096)
            .map(|column| if column % BLOCK == 3 { 1e4 } else { 1.0 })
            .collect();
        let damage = coarsen(&mut weights(4096), &importance);
        assert!(damage.error / damage.energy < 0.008, "{damage:?}");
    }

    #[test]
    fn zeros_stay_zeros() {
        let mut zeros = [0.0; 40];
        coarsen(&mut zeros, &[]);
        assert_eq!(zeros, [0.0; 40]);
    }
}
