//! The gated delta rule. The state's columns are independent, so a strip of them stays in the L1 cache for a
//! whole sequence.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;

use super::shared::{SharedRows, ascending};
use super::{Matrix, Scratch, vectorized};

const WIDTH: usize = 32;
/// A state that has decayed this far is dropped before its values become subnormal, and slow.
const NEGLIGIBLE: f32 = 1e-12;

/// What one token gives one head. The three vectors have the head's size.
#[derive(Clone, Copy)]
pub struct DeltaStep<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub decay: f32,
    pub rate: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    pub heads: usize,
    pub head_len: usize,
}

impl DeltaRule {
    /// `sequences` are consecutive ranges of rows from 0, and `step` takes a row and a head. Gives up soon after
    /// `stop` is set.
    pub fn run<'a>(
        &self,
        sequences: &[Range<usize>],
        step: impl Fn(usize, usize) -> DeltaStep<'a> + Sync,
        stop: &AtomicBool,
    ) -> Option<Matrix> {
        assert!(ascending(sequences));
        let mut result = Matrix::new(
            sequences.last().map_or(0, |last| last.end),
            self.heads * self.head_len,
        );
        let shared = SharedRows::new(&mut result);
        let strips = self.head_len.div_ceil(WIDTH);
        (0..sequences.len() * self.heads * strips)
            .into_par_iter()
            .with_max_len(1)
            .for_each(|task| {
                if stop.load(Ordering::Relaxed) {
                    return;
                }
                let (rows, head) = (
                    sequences[task / strips / self.heads].clone(),
                    task / strips % self.heads,
                );
                let columns = task % strips * WIDTH..self.head_len.min((task % strips + 1) * WIDTH);
                let place =
                    head * self.head_len + columns.start..head * self.head_len + columns.end;
                let mut state = Scratch::new(self.head_len * WIDTH);
                state.fill(0.0);
                let mut recalled = [0.0; WIDTH];
                for row in rows.clone() {
                    let (now, next_key) =
                        (step(row, head), step((row + 1).min(rows.end - 1), head).key);
                    let decay = if now.decay < NEGLIGIBLE {
                        0.0
                    } else {
                        now.decay
                    };
                    let mut correction = [0.0; WIDTH];
                    for ((correction, value), recalled) in correction
                        .iter_mut()
                        .zip(&now.value[columns.clone()])
                        .zip(recalled)
                    {
                        *correction = now.rate * (value - decay * recalled);
                    }
                    let out;
                    (out, recalled) = vectorized(
                        #[inline(always)]
                        || {
                            advance(
                                state.as_chunks_mut().0,
                                &DeltaStep { decay, ..now },
                                &correction,
                                next_key,
                            )
                        },
                    );
                    // SAFETY: each task has its own rows and columns.
                    unsafe { shared.part(row, place.clone()) }
                        .copy_from_slice(&out[..columns.len()]);
                }
            });
        (!stop.load(Ordering::Relaxed)).then_some(result)
    }
}

/// Updates the state, and in the same pass reads it with this token's query and the next one's key.
#[inline(always)]
fn advance(
    state: &mut [[f32; WIDTH]],
    step: &DeltaStep,
    correction: &[f32; WIDTH],
    next_key: &[f32],
) -> ([f32; WIDTH], [f32; WIDTH]) {
    let (mut out, mut recalled, correction) = ([0.0; WIDTH], [0.0; WIDTH], *correction);
    for (((line, &key), &query), &next_key) in
        state.iter_mut().zip(step.key).zip(step.query).zip(next_key)
    {
        let mut updated = *line;
        for lane in 0..WIDTH {
            updated[lane] = step.decay * updated[lane] + key * correction[lane];
            out[lane] += query * updated[lane];
            recalled[lane] += next_key * updated[lane];
        }
        *line = updated;
    }
    (out, recalled)
}
