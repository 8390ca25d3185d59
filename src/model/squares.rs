//! Sums of squared inputs.
//!
//! Rows are summed in `f32` in short blocks that never span two sequences, and the blocks are added to `f64`
//! totals in order. So the totals do not depend on how sequences are grouped into waves and batches.

use std::ops::Range;

use rayon::prelude::*;

use super::Slot;
use crate::kernels::{Matrix, Route, SQUARES_BLOCK, Scratch, math, vectorized};

/// Columns that one task adds up.
const TASK_COLUMNS: usize = 1024;

/// The totals of one [`Slot`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Squares {
    /// Each matrix's columns in turn.
    pub sums: Vec<f64>,
    /// Rows through each matrix.
    pub counts: Vec<u64>,
}

/// The rows that went through one matrix.
#[derive(Clone)]
pub enum Seen<'a> {
    /// Rows that have been summed in these blocks.
    Summed {
        squares: &'a Matrix,
        blocks: Range<usize>,
        rows: usize,
    },
    /// Rows picked from a larger input, whose own sums are of no use.
    Picked {
        values: &'a Matrix,
        routes: &'a [Route],
        owners: &'a [u32],
    },
}

/// Cuts `rows` wherever their owner changes, and into pieces short enough to sum in `f32`.
pub fn blocks(
    rows: Range<usize>,
    owner: impl Fn(usize) -> u32,
) -> impl Iterator<Item = Range<usize>> {
    let mut start = rows.start;
    std::iter::from_fn(move || {
        let last = (start..rows.end)
            .take(SQUARES_BLOCK)
            .take_while(|&row| owner(row) == owner(start))
            .last()?;
        Some(std::mem::replace(&mut start, last + 1)..last + 1)
    })
}

impl Squares {
    pub fn empty(slot: &Slot) -> Self {
        Self {
            sums: vec![0.0; slot.width * slot.matrices],
            counts: vec![0; slot.matrices],
        }
    }

    /// `seen` has one element per matrix.
    pub(super) fn add(&mut self, seen: &[Option<Seen>]) {
        let width = self.sums.len() / self.counts.len();
        let matrices = self
            .sums
            .par_chunks_exact_mut(width)
            .zip(&mut self.counts)
            .zip(seen);
        matrices.for_each(|((sums, count), seen)| {
            let Some(seen) = seen else { return };
            *count += match seen {
                Seen::Summed { rows, .. } => *rows as u64,
                Seen::Picked { routes, .. } => routes.len() as u64,
            };
            sums.par_chunks_mut(TASK_COLUMNS)
                .enumerate()
                .for_each(|(task, sums)| {
                    vectorized(
                        #[inline(always)]
                        || seen.add_to(sums, task * TASK_COLUMNS),
                    );
                });
        });
    }

    /// How much each column of a matrix matters. A few tokens' worth of the mean stands in for unseen text.
    pub(super) fn importance(&self, matrix: usize) -> Vec<f32> {
        const PRIOR_TOKENS: f64 = 2.0;
        let width = self.sums.len() / self.counts.len();
        let sums = &self.sums[matrix * width..][..width];
        let mean = sums.iter().sum::<f64>() / width as f64 / self.counts[matrix].max(1) as f64;
        sums.iter()
            .map(|sum| (sum + PRIOR_TOKENS * mean).max(1e-20) as f32)
            .collect()
    }
}

impl Seen<'_> {
    #[inline(always)]
    fn add_to(&self, sums: &mut [f64], first_column: usize) {
        match *self {
            Self::Summed {
                squares,
                ref blocks,
                ..
            } => {
                for block in blocks.clone() {
                    widen_into(sums, &squares.row(block)[first_column..]);
                }
            }
            Self::Picked {
                values,
                routes,
                owners,
            } => {
                let mut partial = Scratch::new(sums.len());
                for block in blocks(0..routes.len(), |index| {
                    owners[routes[index].input as usize]
                }) {
                    partial.fill(0.0);
                    for route in &routes[block] {
                        math::add_squares(
                            &mut partial,
                            &values.row(route.input as usize)[first_column..],
                        );
                    }
                    widen_into(sums, &partial);
                }
            }
        }
    }
}

#[inline(always)]
fn widen_into(sums: &mut [f64], partial: &[f32]) {
    for (sum, &partial) in sums.iter_mut().zip(partial) {
        *sum += f64::from(partial);
    }
}
