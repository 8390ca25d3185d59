//! The gated delta rule. Each head has a state `S` of shape (key, value), which starts at zero:
//!
//! ```text
//! S   = decay * S
//! S   = S + key (x) (beta * (value - key . S))
//! out = query . S
//! ```

use std::ops::Range;

use super::bands::{BAND, Band, BandRow, scan_in_bands};
use crate::kernels::compute::Compute;
use crate::kernels::matrix::Matrix;
use crate::kernels::simd::vectorized;

/// A state that has decayed this far is dropped before its values become subnormal, and slow.
const NEGLIGIBLE: f32 = 1e-12;

/// What one token gives one head.
#[derive(Clone, Copy)]
pub struct DeltaStep<'a> {
    pub query: &'a [f32], // (head_len)
    pub key: &'a [f32],   // (head_len)
    pub value: &'a [f32], // (head_len)
    pub decay: f32,
    pub beta: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    pub heads: usize,
    pub head_len: usize,
}

impl DeltaRule {
    /// `sequences` are consecutive ranges of rows from 0, and `step` takes a row and a head. The
    /// result has the shape (rows, heads * head_len), or is `None` after a stop.
    pub fn run<'a>(
        &self,
        compute: Compute,
        sequences: &[Range<usize>],
        step: impl Fn(usize, usize) -> DeltaStep<'a> + Sync,
    ) -> Option<Matrix> {
        let Self { heads, head_len } = *self;
        let scan = |band: &Band, state: &mut [BandRow]| {
            let mut recalled = [0.0; BAND];
            for row in band.sequence.clone() {
                let mut now = step(row, band.head);
                if now.decay < NEGLIGIBLE {
                    now.decay = 0.0;
                }
                let next_key = step((row + 1).min(band.sequence.end - 1), band.head).key;
                let mut correction = [0.0; BAND];
                let terms = now.value[band.columns.clone()].iter().zip(recalled);
                for (correction, (value, recalled)) in correction.iter_mut().zip(terms) {
                    *correction = now.beta * (value - now.decay * recalled);
                }
                let readings = vectorized(
                    #[inline(always)]
                    || advance(state, &now, &correction, next_key),
                );
                recalled = readings.recalled;
                band.write(row, &readings.out);
            }
        };
        scan_in_bands(compute, sequences, heads, head_len, head_len, &scan)
    }
}

struct StateReadings {
    /// This is `query . S`.
    out: BandRow,
    /// This is `next_key . S`, before the next token's decay.
    recalled: BandRow,
}

/// Updates the state, and in the same pass reads it with this token's query and the next one's key.
#[inline(always)]
fn advance(
    state: &mut [BandRow],
    step: &DeltaStep,
    correction: &BandRow,
    next_key: &[f32],
) -> StateReadings {
    let correction = *correction;
    let mut out = [0.0; BAND];
    let mut recalled = [0.0; BAND];
    let lines = state.iter_mut().zip(step.key).zip(step.query).zip(next_key);
    for (((line, &key), &query), &next_key) in lines {
        let mut updated = *line;
        for lane in 0..BAND {
            updated[lane] = step.decay * updated[lane] + key * correction[lane];
            out[lane] += query * updated[lane];
            recalled[lane] += next_key * updated[lane];
        }
        *line = updated;
    }
    StateReadings { out, recalled }
}
