//! The scans of Mamba, with one head of all channels, and of Mamba-2. Each head has a state `S` of
//! shape (state_len, head_len):
//!
//! ```text
//! S[n] = exp(dt * a[n]) * S[n] + b[n] * dt * input     selective scan, channel by channel
//! S    = decay * S + b (x) (dt * input)                Mamba-2's state-space scan
//! out  = c . S
//! ```

use std::ops::Range;

use super::{BAND, Band, BandRow, scan_in_bands};
use crate::kernels::math::exp;
use crate::kernels::{Compute, Matrix, prefetch, vectorized};

/// One token's inputs.
#[derive(Clone, Copy)]
pub struct SelectiveStep<'a> {
    pub input: &'a [f32], // (channels)
    pub dt: &'a [f32],    // (channels)
    pub b: &'a [f32],     // (state_len)
    pub c: &'a [f32],     // (state_len)
}

#[derive(Clone, Copy, Debug)]
pub struct SelectiveScan<'a> {
    pub channels: usize,
    pub a: &'a [Vec<f32>], // (state_len, channels)
}

impl SelectiveScan<'_> {
    pub fn run<'a>(
        &self,
        compute: Compute,
        sequences: &[Range<usize>],
        step: impl Fn(usize) -> SelectiveStep<'a> + Sync,
    ) -> Option<Matrix> {
        let scan = |band: &Band, state: &mut [BandRow]| {
            let a: Vec<_> = self.a.iter().map(|line| band.part_of(line)).collect();
            for row in band.sequence.clone() {
                let upcoming = step(band.upcoming(row));
                prefetch(&upcoming.input[band.columns.clone()]);
                prefetch(&upcoming.dt[band.columns.clone()]);
                let now = step(row);
                let input = band.part_of(now.input);
                let dt = band.part_of(now.dt);
                let out = vectorized(
                    #[inline(always)]
                    || advance_selective(state, &a, &now, &input, &dt),
                );
                band.write(row, &out);
            }
        };
        scan_in_bands(compute, sequences, 1, self.channels, self.a.len(), &scan)
    }
}

/// Updates the state, and in the same pass computes `c . S`.
#[inline(always)]
fn advance_selective(
    state: &mut [BandRow],
    a: &[BandRow],
    step: &SelectiveStep,
    input: &BandRow,
    dt: &BandRow,
) -> BandRow {
    let (input, dt) = (*input, *dt);
    let mut out = [0.0; BAND];
    for (((line, &a), &b), &c) in state.iter_mut().zip(a).zip(step.b).zip(step.c) {
        let mut updated = *line;
        for lane in 0..BAND {
            let decay = exp(dt[lane] * a[lane]);
            updated[lane] = decay * updated[lane] + b * (dt[lane] * input[lane]);
            out[lane] += c * updated[lane];
        }
        *line = updated;
    }
    out
}

/// One token's inputs to one head.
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
        let (heads, head_len) = (self.heads, self.head_len);
        scan_in_bands(compute, sequences, heads, head_len, self.state_len, &scan)
    }
}

/// Updates the state, and in the same pass computes `c . S`.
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
