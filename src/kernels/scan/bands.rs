//! How a scan is divided into tasks.
//!
//! A head's state has one column for each channel of its result, and the columns are independent.
//! So a task takes a band of them through a whole sequence, and that band stays in the L1 cache.

use std::ops::Range;

use crate::kernels::compute::Compute;
use crate::kernels::matrix::Matrix;
use crate::kernels::parallel;
use crate::kernels::scratch::Scratch;
use crate::kernels::shared::{SharedRows, ascending};

/// One task keeps this many columns of the state.
pub const BAND: usize = 32;
/// A task asks the cache for a token's values this many tokens before it needs them.
const LOOKAHEAD: usize = 4;

/// One row of a band's state, or one token's part of the result.
pub type BandRow = [f32; BAND];

/// One task: some columns of one head, in one sequence.
pub struct Band<'a> {
    pub sequence: Range<usize>,
    pub head: usize,
    /// These count within the head. Only its last band may have fewer than [`BAND`].
    pub columns: Range<usize>,
    result: &'a SharedRows<'a>,
    result_columns: Range<usize>,
}

impl Band<'_> {
    /// Takes this band's part of a head's values, and fills it up with zeros.
    #[inline(always)]
    pub fn part_of(&self, values: &[f32]) -> BandRow {
        let values = &values[self.columns.clone()];
        values.try_into().unwrap_or_else(|_| {
            let mut part = [0.0; BAND];
            part[..values.len()].copy_from_slice(values);
            part
        })
    }

    /// Gives the row whose values should start on their way into the cache during `row`.
    #[inline(always)]
    pub fn upcoming(&self, row: usize) -> usize {
        (row + LOOKAHEAD).min(self.sequence.end - 1)
    }

    pub fn write(&self, row: usize, out: &BandRow) {
        assert!(self.sequence.contains(&row));
        let columns = self.result_columns.clone();
        self.result.prefetch(self.upcoming(row), columns.clone());
        // SAFETY: each band has its own rows and columns, and only its own task sees it.
        unsafe { self.result.part(row, columns) }.copy_from_slice(&out[..self.columns.len()]);
    }
}

/// Calls `scan` in parallel for each band, with a state of `state_rows` that is all zeros.
///
/// `sequences` are consecutive ranges of rows from 0. The result has the shape
/// (rows, heads * head_len), or is `None` after a stop.
pub fn scan_in_bands(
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
    if compute.is_stopped() {
        return None;
    }
    Some(result)
}
