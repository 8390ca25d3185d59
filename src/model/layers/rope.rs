//! Rotary positions (RoPE). At position p, pair i of a head's channels is turned by the angle p · θᵢ.
//!
//! ```text
//! θᵢ = base^(−2i / rotated_len) / factorᵢ · (keptᵢ + (1 − keptᵢ) / stretch)
//! ```
//!
//! keptᵢ is YaRN's ramp, which falls from 1 for fast pairs to 0 for slow ones. Without YaRN it is 0.

use std::f64::consts::TAU;

use crate::kernels::vectorized;
use crate::model::spec::{Pairing, RopeSpec, Sections, Temperature};

pub struct Rope {
    pairing: Pairing,
    frequencies: Vec<f64>, // (pairs)
    magnitude: f64,
    /// Each position has its cosines and then its sines, all times the magnitude.
    table: Vec<f32>, // (positions, 2, pairs)
}

impl Rope {
    /// Computes θᵢ for each pair.
    pub fn frequencies(spec: &RopeSpec, factors: Option<&[f32]>) -> Vec<f64> {
        let (base, stretch, yarn) = (spec.base, spec.stretch, spec.yarn);
        let len = spec.rotated_len as f64;
        // This pair makes `turns` whole turns over the original context.
        let pair_with = |turns: f64| {
            len * (yarn.original_context as f64 / (TAU * turns)).ln() / (2.0 * base.ln())
        };
        let ramp_start = pair_with(yarn.beta_fast).floor().max(0.0);
        let ramp_end = pair_with(yarn.beta_slow).ceil().min(len - 1.0);
        let ramp_len = (ramp_end - ramp_start).max(0.001);

        let frequency = |pair: usize| {
            if spec
                .sections
                .is_some_and(|sections| !turns_in_text(sections, pair))
            {
                return 0.0;
            }
            let ramp = ((pair as f64 - ramp_start) / ramp_len).clamp(0.0, 1.0);
            let kept = yarn.extrapolation * (1.0 - ramp);
            let factor = factors.map_or(1.0, |factors| f64::from(factors[pair]));
            base.powf(-2.0 * pair as f64 / len) / factor * (kept + (1.0 - kept) / stretch)
        };
        (0..spec.rotated_len / 2).map(frequency).collect()
    }

    pub fn new(spec: &RopeSpec, frequencies: Vec<f64>, positions: usize) -> Self {
        let (pairing, magnitude) = (spec.pairing, spec.magnitude);
        let mut table = Vec::with_capacity(positions * 2 * frequencies.len());
        for position in 0..positions {
            let angles = frequencies
                .iter()
                .map(|frequency| position as f64 * frequency);
            table.extend(angles.clone().map(|angle| (magnitude * angle.cos()) as f32));
            table.extend(angles.map(|angle| (magnitude * angle.sin()) as f32));
        }
        Self {
            pairing,
            frequencies,
            magnitude,
            table,
        }
    }

    /// Whether [`Self::new`] would make this table again.
    pub fn is_for(&self, spec: &RopeSpec, frequencies: &[f64]) -> bool {
        self.pairing == spec.pairing
            && self.magnitude == spec.magnitude
            && self.frequencies == frequencies
    }

    /// Turns the channels at the start of `head`.
    pub fn apply(&self, head: &mut [f32], position: usize) {
        let pairs = self.frequencies.len();
        let (cosines, sines) = self.table[2 * pairs * position..][..2 * pairs].split_at(pairs);
        let angles = cosines.iter().zip(sines);
        vectorized(
            #[inline(always)]
            || match self.pairing {
                Pairing::Adjacent => {
                    for ([a, b], (&cos, &sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                        turn(a, b, cos, sin);
                    }
                }
                Pairing::Halves => {
                    let (first, second) = head.split_at_mut(pairs);
                    for ((a, b), (&cos, &sin)) in first.iter_mut().zip(second).zip(angles) {
                        turn(a, b, cos, sin);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn turn(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    let turned_a = *a * cos - *b * sin;
    *b = *a * sin + *b * cos;
    *a = turned_a;
}

/// Text has its position on the first three axes and 0 on the fourth, whose pairs therefore stand still.
fn turns_in_text(sections: Sections, pair: usize) -> bool {
    let pairs = sections.pairs;
    let total: usize = pairs.iter().sum();
    let place = pair % total;
    if sections.is_interleaved {
        place < 3 * pairs[place % 3]
    } else {
        place < total - pairs[3]
    }
}

/// Gives the factor on a query at this position.
pub fn query_scale(score_scale: f32, temperature: Option<Temperature>, position: usize) -> f32 {
    match temperature {
        Some(Temperature { scale, period }) if position >= period => {
            score_scale * (1.0 + scale * ((position / period) as f32).ln_1p())
        }
        _ => score_scale,
    }
}
