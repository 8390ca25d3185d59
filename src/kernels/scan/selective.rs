//! The scan of the first Mamba. Its state `S` has the shape (state_len, channels), and each value of
//! it decays at a rate of its own:
//!
//! ```text
//! S[n] = exp(dt * a[n]) * S[n] + b[n] * dt * input      channel by channel
//! out  = c . S
//! ```

use std::ops::Range;

use super::bands::{BAND, Band, BandRow, scan_in_bands};
use crate::kernels::compute::Compute;
use crate::kernels::math::exp;
use crate::kernels::matrix::Matrix;
use crate::kernels::simd::{prefetch, vectorized};

/// What one token gives the scan.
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
    /// `sequences` are consecutive ranges of rows from 0, and `step` takes a row. The result has the
    /// shape (rows, channels), or is `None` after a stop.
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
                    || advance(state, &a, &now, &input, &dt),
                );
                band.write(row, &out);
            }
        };
        scan_in_bands(compute, sequences, 1, self.channels, self.a.len(), &scan)
    }
}

/// Updates the state, and in the same pass reads it with c.
#[inline(always)]
fn advance(
    state: &mut [BandRow],
    a: &[BandRow],
    step: &SelectiveStep,
    input: &BandRow,
    dt: &BandRow,
) -> BandRow {
    let input = *input;
    let dt = *dt;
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
