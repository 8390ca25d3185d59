//! The cosine between two vectors, and its mean over chunks.

use super::estimate::RunningMean;
use crate::model::Sequences;

/// Computes `a·b / √(a·a × b·b)`, which counts as zero if either vector is zero.
pub fn cosine(dot: f64, energy_a: f64, energy_b: f64) -> f32 {
    let cosine = dot / (energy_a * energy_b).sqrt();
    if cosine.is_finite() {
        cosine as f32
    } else {
        0.0
    }
}

/// Adds each sequence's mean as one sample, weighted by its tokens.
pub fn add_by_sequence(
    mean: &mut RunningMean,
    sequences: &Sequences,
    of_row: impl Fn(usize) -> f32,
) {
    for rows in &sequences.ranges {
        let total: f64 = rows.clone().map(|row| f64::from(of_row(row))).sum();
        mean.add(total / rows.len() as f64, rows.len() as f64);
    }
}
