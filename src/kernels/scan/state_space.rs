//! The scan of Mamba-2. Each head has a state `S` of shape (state_len, head_len), which starts at
//! zero:
//!
//! ```text
//! S   = decay * S + b (x) (dt * input)
//! out = c . S
//! ```

use std::ops::Range;

use super::bands::{BAND, Band, BandRow, scan_in_bands};
use crate::kernels::compute::Compute;
use crate::kernels::matrix::Matrix;
use crate::kernels::simd::{prefetch, vectorized};

/// What one token gives one head.
#[derive(Clone, Copy)]
pub struct StateSpaceStep<'a> {
    pub input: &'a [f32], // (head_len)
    pub b: &'a [f32],     // (state_len)
    pub c: &'a [f32],     // (state_len)
    pub dt: f32,
    pub decay: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct StateSpaceScan {
    pub heads: usize,
    pub head_len: usize,
    pub state_len: usize,
}

impl StateSpaceScan {
    /// `sequences` are consecutive ranges of rows from 0, and `step` takes a row and a head. The
    /// result has the shape (rows, heads * head_len), or is `None` after a stop.
    pub fn run<'a>(
        &self,
        compute: Compute,
        sequences: &[Range<usize>],
        step: impl Fn(usize, usize) -> StateSpaceStep<'a> + Sync,
    ) -> Option<Matrix> {
        let scan = |band: &Band, state: &mut [BandRow]| {
            for row in band.sequence.clone() {
                // Many heads share b and c, which are therefore mostly in the cache already.
                prefetch(&step(band.upcoming(row), band.head).input[band.columns.clone()]);
                let now = step(row, band.head);
                let input = band.part_of(now.input);
                let out = vectorized(
                    #[inline(always)]
                    || advance(state, &now, &input),
                );
                band.write(row, &out);
            }
        };
        let Self {
            heads,
            head_len,
            state_len,
        } = *self;
        scan_in_bands(compute, sequences, heads, head_len, state_len, &scan)
    }
}

/// Updates the state, and in the same pass reads it with c.
#[inline(always)]
fn advance(state: &mut [BandRow], step: &StateSpaceStep, input: &BandRow) -> BandRow {
    let decay = step.decay;
    let mut added = *input;
    for value in &mut added {
        *value *= step.dt;
    }
    let mut out = [0.0; BAND];
    for ((line, &b), &c) in state.iter_mut().zip(step.b).zip(step.c) {
        let mut updated = *line;
        for lane in 0..BAND {
            updated[lane] = decay * updated[lane] + b * added[lane];
            out[lane] += c * updated[lane];
        }
        *line = updated;
    }
    out
}
