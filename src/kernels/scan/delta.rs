//! The gated delta rule. Each head has a state `S` of shape (key, value):
//!
//! ```text
//! S   = decay * S      or diag(decays) * S, with a decay for each channel of the key
//! S   = S + key (x) (beta * (value - key . S))
//! out = query . S
//! ```

use std::ops::Range;

use super::{BAND, Band, BandRow, scan_in_bands};
use crate::kernels::{Compute, Matrix, Scratch, prefetch, vectorized};

/// The decay below which the state is zeroed, since subnormal values would be slow.
const NEGLIGIBLE: f32 = 1e-12;

/// One token's inputs to one head.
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
                let out;
                (out, recalled) = vectorized(
                    #[inline(always)]
                    || advance(state, &now, &correction, next_key),
                );
                band.write(row, &out);
            }
        };
        scan_in_bands(compute, sequences, heads, head_len, head_len, &scan)
    }
}

/// Updates the state, and in the same pass computes `query . S` and `next_key . S`.
#[inline(always)]
fn advance(
    state: &mut [BandRow],
    step: &DeltaStep,
    correction: &BandRow,
    next_key: &[f32],
) -> (BandRow, BandRow) {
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
    (out, recalled)
}

/// One token's inputs to one head.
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
                        advance_by_channel(state, &now, &value, decayed_key, &mut recalled)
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
fn advance_by_channel(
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
