//! The delta rule with a decay for each channel of the key. Each head has a state `S` of shape
//! (key, value), which starts at zero:
//!
//! ```text
//! S   = diag(decays) * S
//! S   = S + key (x) (beta * (value - key . S))
//! out = query . S
//! ```

use std::ops::Range;

use super::bands::{BAND, Band, BandRow, scan_in_bands};
use crate::kernels::compute::Compute;
use crate::kernels::matrix::Matrix;
use crate::kernels::scratch::Scratch;
use crate::kernels::simd::{prefetch, vectorized};

/// What one token gives one head.
#[derive(Clone, Copy)]
pub struct ChannelDeltaStep<'a> {
    pub query: &'a [f32],  // (head_len)
    pub key: &'a [f32],    // (head_len)
    pub value: &'a [f32],  // (head_len)
    pub decays: &'a [f32], // (head_len)
    pub beta: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct ChannelDeltaRule {
    pub heads: usize,
    pub head_len: usize,
}

impl ChannelDeltaRule {
    /// `sequences` are consecutive ranges of rows from 0, and `step` takes a row and a head. The
    /// result has the shape (rows, heads * head_len), or is `None` after a stop.
    pub fn run<'a>(
        &self,
        compute: Compute,
        sequences: &[Range<usize>],
        step: impl Fn(usize, usize) -> ChannelDeltaStep<'a> + Sync,
    ) -> Option<Matrix> {
        let Self { heads, head_len } = *self;
        let scan = |band: &Band, state: &mut [BandRow]| {
            let mut decayed_key = Scratch::new(head_len);
            let decayed_key = &mut decayed_key[..];
            let mut recalled = [0.0; BAND];
            for row in band.sequence.clone() {
                let upcoming = step(band.upcoming(row), band.head);
                prefetch(upcoming.query);
                prefetch(upcoming.key);
                prefetch(upcoming.decays);
                prefetch(&upcoming.value[band.columns.clone()]);

                let now = step(row, band.head);
                let next = step((row + 1).min(band.sequence.end - 1), band.head);
                let value = band.part_of(now.value);
                let out = vectorized(
                    #[inline(always)]
                    || {
                        let factors = next.key.iter().zip(next.decays);
                        for (decayed, (key, decay)) in decayed_key.iter_mut().zip(factors) {
                            *decayed = key * decay;
                        }
                        advance(state, &now, &value, decayed_key, &mut recalled)
                    },
                );
                band.write(row, &out);
            }
        };
        scan_in_bands(compute, sequences, heads, head_len, head_len, &scan)
    }
}

/// Updates the state, and in the same pass reads it with this token's query and the next one's key.
///
/// `recalled` is `key . diag(decays) * S`: this token's on entry, and the next one's on return.
#[inline(always)]
fn advance(
    state: &mut [BandRow],
    step: &ChannelDeltaStep,
    value: &BandRow,
    next_decayed_key: &[f32],
    recalled: &mut BandRow,
) -> BandRow {
    let mut correction = [0.0; BAND];
    for lane in 0..BAND {
        correction[lane] = step.beta * (value[lane] - recalled[lane]);
    }
    let mut out = [0.0; BAND];
    let mut next_recalled = [0.0; BAND];
    let writers = step.decays.iter().zip(step.key);
    let readers = step.query.iter().zip(next_decayed_key);
    for ((line, (&decay, &key)), (&query, &next_key)) in state.iter_mut().zip(writers).zip(readers)
    {
        let mut updated = *line;
        for lane in 0..BAND {
            updated[lane] = decay * updated[lane] + key * correction[lane];
            out[lane] += query * updated[lane];
            next_recalled[lane] += next_key * updated[lane];
        }
        *line = updated;
    }
    *recalled = next_recalled;
    out
}
