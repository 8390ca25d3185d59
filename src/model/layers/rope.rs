//! Rotary position embedding (RoPE). At position p, pair i of a head's channels is rotated by the angle p · θᵢ.
//!
//! ```text
//! θᵢ = base^(−2i / rotary_dim) / factorᵢ · (keptᵢ + (1 − keptᵢ) / scaling_factor)
//! ```
//!
//! keptᵢ is YaRN's ramp, which falls from 1 for high frequencies to 0 for low ones. Without YaRN it is 0.

use std::f64::consts::TAU;

use crate::kernels::vectorized;
use crate::model::spec::{RopeSpec, RopeType, Sections, Temperature};

pub struct Rope {
    rope_type: RopeType,
    is_at_end: bool,
    frequencies: Vec<f64>, // (pairs)
    magnitude: f64,
    /// Cosines and sines, multiplied by `magnitude`.
    table: Vec<f32>, // (positions, 2, pairs)
}

impl Rope {
    /// Computes θᵢ for each pair.
    pub fn frequencies(spec: &RopeSpec, factors: Option<&[f32]>) -> Vec<f64> {
        let (base, scaling_factor, yarn) = (spec.base, spec.scaling_factor, spec.yarn);
        let len = spec.rotary_dim as f64;
        // YaRN's correction dimension: the pair that makes `turns` rotations over the original context.
        let pair_with = |turns: f64| {
            len * (yarn.original_context as f64 / (TAU * turns)).ln() / (2.0 * base.ln())
        };
        let ramp_start = pair_with(yarn.beta_fast).floor().max(0.0);
        let ramp_end = pair_with(yarn.beta_slow).ceil().min(len - 1.0);
        let ramp_len = (ramp_end - ramp_start).max(0.001);

        let frequency = |pair: usize| {
            if spec
                .sections
                .is_some_and(|sections| !rotates_in_text(sections, pair))
            {
                return 0.0;
            }
            let ramp = ((pair as f64 - ramp_start) / ramp_len).clamp(0.0, 1.0);
            let kept = yarn.extrapolation * (1.0 - ramp);
            let factor = factors.map_or(1.0, |factors| f64::from(factors[pair]));
            base.powf(-2.0 * pair as f64 / len) / factor * (kept + (1.0 - kept) / scaling_factor)
        };
        (0..spec.rotary_dim / 2).map(frequency).collect()
    }

    pub fn new(spec: &RopeSpec, frequencies: Vec<f64>, positions: usize) -> Self {
        let (rope_type, magnitude) = (spec.rope_type, spec.magnitude);
        let mut table = Vec::with_capacity(positions * 2 * frequencies.len());
        for position in 0..positions {
            let angles = frequencies
                .iter()
                .map(|frequency| position as f64 * frequency);
            table.extend(angles.clone().map(|angle| (magnitude * angle.cos()) as f32));
            table.extend(angles.map(|angle| (magnitude * angle.sin()) as f32));
        }
        Self {
            rope_type,
            is_at_end: spec.is_at_end,
            frequencies,
            magnitude,
            table,
        }
    }

    /// Whether [`Self::new`] would make this table again.
    pub fn is_for(&self, spec: &RopeSpec, frequencies: &[f64]) -> bool {
        self.rope_type == spec.rope_type
            && self.is_at_end == spec.is_at_end
            && self.magnitude == spec.magnitude
            && self.frequencies == frequencies
    }

    pub fn apply(&self, head: &mut [f32], position: usize) {
        self.turn(head, position, 1.0);
    }

    pub fn apply_inverse(&self, head: &mut [f32], position: usize) {
        self.turn(head, position, -1.0);
    }

    #[inline]
    fn turn(&self, head: &mut [f32], position: usize, direction: f32) {
        let pairs = self.frequencies.len();
        let first = if self.is_at_end {
            head.len() - 2 * pairs
        } else {
            0
        };
        let head = &mut head[first..];
        let (cosines, sines) = self.table[2 * pairs * position..][..2 * pairs].split_at(pairs);
        let angles = cosines.iter().zip(sines);
        vectorized(
            #[inline(always)]
            || match self.rope_type {
                RopeType::Normal => {
                    for ([a, b], (&cos, &sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                        rotate(a, b, cos, direction * sin);
                    }
                }
                RopeType::Neox => {
                    let (first, second) = head.split_at_mut(pairs);
                    for ((a, b), (&cos, &sin)) in first.iter_mut().zip(second).zip(angles) {
                        rotate(a, b, cos, direction * sin);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn rotate(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    let rotated_a = *a * cos - *b * sin;
    *b = *a * sin + *b * cos;
    *a = rotated_a;
}

/// In M-RoPE, text has its position on the first three axes and 0 on the fourth, whose pairs are not rotated.
fn rotates_in_text(sections: Sections, pair: usize) -> bool {
    let pairs = sections.pairs;
    let total: usize = pairs.iter().sum();
    let place = pair % total;
    if sections.is_interleaved {
        place < 3 * pairs[place % 3]
    } else {
        place < total - pairs[3]
    }
}

/// Gives the scale of a query at this position, with the attention temperature.
pub fn query_scale(score_scale: f32, temperature: Option<Temperature>, position: usize) -> f32 {
    match temperature {
        Some(Temperature { scale, period }) if position >= period => {
            score_scale * (1.0 + scale * ((position / period) as f32).ln_1p())
        }
        _ => score_scale,
    }
}
