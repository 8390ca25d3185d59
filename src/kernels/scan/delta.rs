//! The gated delta rule. Each head has a state `S` of shape (key, value), which starts at zero:
//!
//! ```text
//! S   = decay * S
//! S   = S + key (x) (beta * (value - key . S))
//! out = query . S
//! ```
//!
//! The state's columns are independent, so a band of them stays in the L1 cache for a whole
//! sequence.

use std::ops::Range;

use rayon::prelude::*;

use crate::kernels::compute::Compute;
use crate::kernels::matrix::Matrix;
use crate::kernels::scratch::Scratch;
use crate::kernels::shared::{SharedRows, ascending};
use crate::kernels::simd::vectorized;

/// One task keeps this many columns of the state.
const BAND: usize = 32;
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
        assert!(ascending(sequences));
        let rows = sequences.last().map_or(0, |last| last.end);
        let mut result = compute.workspace.matrix(rows, self.heads * self.head_len);
        let shared = SharedRows::new(&mut result);
        let bands = self.head_len.div_ceil(BAND);
        let tasks = 0..sequences.len() * self.heads * bands;
        tasks.into_par_iter().with_max_len(1).for_each(|task| {
            if compute.is_stopped() {
                return;
            }
            let sequence = sequences[task / bands / self.heads].clone();
            let head = task / bands % self.heads;
            let start = task % bands * BAND;
            let band = start..self.head_len.min(start + BAND);
            let place = head * self.head_len + band.start..head * self.head_len + band.end;
            let write = |row: usize, out: &[f32]| {
                // SAFETY: each task has its own rows and columns.
                unsafe { shared.part(row, place.clone()) }.copy_from_slice(out);
            };
            self.scan_band(sequence, band, |row| step(row, head), write);
        });
        if compute.is_stopped() {
            return None;
        }
        Some(result)
    }

    /// Carries some columns of one head's state through a sequence.
    fn scan_band<'a>(
        &self,
        sequence: Range<usize>,
        band: Range<usize>,
        step: impl Fn(usize) -> DeltaStep<'a>,
        write: impl Fn(usize, &[f32]),
    ) {
        let mut state = Scratch::new(self.head_len * BAND);
        state.fill(0.0);
        let (state, _) = state.as_chunks_mut::<BAND>(); // (head_len, BAND)
        let mut recalled = [0.0; BAND];
        for row in sequence.clone() {
            let mut now = step(row);
            if now.decay < NEGLIGIBLE {
                now.decay = 0.0;
            }
            let next_key = step((row + 1).min(sequence.end - 1)).key;
            let mut correction = [0.0; BAND];
            let terms = now.value[band.clone()].iter().zip(recalled);
            for (correction, (value, recalled)) in correction.iter_mut().zip(terms) {
                *correction = now.beta * (value - now.decay * recalled);
            }
            let readings = vectorized(
                #[inline(always)]
                || advance(state, &now, &correction, next_key),
            );
            recalled = readings.recalled;
            write(row, &readings.out[..band.len()]);
        }
    }
}

struct StateReadings {
    /// This is `query . S`.
    out: [f32; BAND],
    /// This is `next_key . S`, before the next token's decay.
    recalled: [f32; BAND],
}

/// Updates the state, and in the same pass reads it with this token's query and the next one's key.
#[inline(always)]
fn advance(
    state: &mut [[f32; BAND]],
    step: &DeltaStep,
    correction: &[f32; BAND],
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
