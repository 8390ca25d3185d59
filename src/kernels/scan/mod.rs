//! Mixers that carry a state from each token to the next. The state starts at zero.
//!
//! A head's state has one column for each channel of its result, and the columns are independent.
//! So a task takes a *band* of them through a whole sequence, and the band stays in the L1 cache.
//!
//! Every `run` takes `sequences` as consecutive ranges of rows from 0, and asks `step` for a row's
//! and a head's inputs. Its result has the shape (rows, heads * head_len), or is `None` after a stop.

mod delta;
mod mamba;

use std::ops::Range;

pub use delta::{ChannelDeltaRule, ChannelDeltaStep, DeltaRule, DeltaStep};
pub use mamba::{SelectiveScan, SelectiveStep, StateSpaceScan, StateSpaceStep};

use super::shared::{SharedRows, ascending};
use super::{Compute, Matrix, Scratch, parallel};

/// Columns of the state in one band.
const BAND: usize = 32;
/// How far ahead inputs and results are prefetched, in tokens.
const LOOKAHEAD: usize = 4;

/// One row of a band's state, or one token's part of the result.
type BandRow = [f32; BAND];

/// One task: some columns of one head, in one sequence.
struct Band<'a> {
    sequence: Range<usize>,
    head: usize,
    /// Columns within the head. Only the head's last band may have fewer than [`BAND`].
    columns: Range<usize>,
    result: &'a SharedRows<'a>,
    result_columns: Range<usize>,
}

impl Band<'_> {
    /// This band's part of a head's values, padded with zeros.
    #[inline(always)]
    fn part_of(&self, values: &[f32]) -> BandRow {
        let values = &values[self.columns.clone()];
        values.try_into().unwrap_or_else(|_| {
            let mut part = [0.0; BAND];
            part[..values.len()].copy_from_slice(values);
            part
        })
    }

    /// The row to prefetch during `row`.
    #[inline(always)]
    fn upcoming(&self, row: usize) -> usize {
        (row + LOOKAHEAD).min(self.sequence.end - 1)
    }

    fn write(&self, row: usize, out: &BandRow) {
        assert!(self.sequence.contains(&row));
        let columns = self.result_columns.clone();
        self.result.prefetch(self.upcoming(row), columns.clone());
        // SAFETY: each band has its own rows and columns, and only its own task sees it.
        unsafe { self.result.part(row, columns) }.copy_from_slice(&out[..self.columns.len()]);
    }
}

/// Calls `scan` in parallel for each band, with a state of `state_rows` that is all zeros.
fn scan_in_bands(
    compute: Compute,
    sequences: &[Range<usize>],
    heads: usize,
    head_len: usize,
    state_rows: usize,
    scan: &(dyn Fn(&Band, &mut [BandRow]) + Sync),
) -> Option<Matrix> {
    assert!(ascending(sequences));
    let rows = sequences.last().map_or(0, |last| last.end);
    let mut result = compute.workspace.matrix(rows, heads * head_len);
    let shared = SharedRows::new(&mut result);
    let bands = head_len.div_ceil(BAND);
    parallel::for_each_index(sequences.len() * heads * bands, |task| {
        if compute.is_stopped() {
            return;
        }
        let head = task / bands % heads;
        let start = task % bands * BAND;
        let end = head_len.min(start + BAND);
        let band = Band {
            sequence: sequences[task / bands / heads].clone(),
            head,
            columns: start..end,
            result: &shared,
            result_columns: head * head_len + start..head * head_len + end,
        };
        let mut state = Scratch::new(state_rows * BAND);
        state.fill(0.0);
        scan(&band, state.as_chunks_mut().0);
    });
    (!compute.is_stopped()).then_some(result)
}
