//! One level of Strassen's scheme: seven half-size products in place of eight.
//!
//! Integer sums are exact, so the result has the same bits as the plain product's. Rows or weights whose sums
//! would not fit in 16 bits are left to that.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::Buffer;
use super::pack::strip_len;
use super::tile::{STRIP, TILE_ROWS};
use super::{Arithmetic, Kernel, Matrix, Operand, Route, Scratch, Tile, vectorized};

/// Of a whole panel.
pub const STRIPS: usize = 16;
pub const COLUMNS: usize = STRIPS * STRIP;
pub const PAIR_BLOCK: usize = 32 * TILE_ROWS;
const HALF_STRIPS: usize = STRIPS / 2;
const HALF_COLUMNS: usize = COLUMNS / 2;
const DEPTH_BLOCK: usize = 512;

/// A matrix's quarters count along its rows. Those of the weights have the depth running down.
#[derive(Clone, Copy)]
enum Term {
    Quarter(usize),
    /// An index into [`ROW_SUMS`] or [`WEIGHT_SUMS`].
    Sum(usize),
}
use Term::{Quarter, Sum};

/// Two quarters, and whether the second is subtracted.
type Signed = (usize, usize, bool);
const ROW_SUMS: [Signed; 5] = [(0, 3, false), (2, 3, false), (0, 1, false), (2, 0, true), (1, 3, true)];
const WEIGHT_SUMS: [Signed; 5] = [(0, 3, false), (1, 3, true), (2, 0, true), (0, 1, false), (2, 3, false)];

/// Rows, weights, and the factor with which the product enters each quarter of the result.
const PRODUCTS: [(Term, Term, [i8; 4]); 7] = [
    (Sum(0), Sum(0), [1, 0, 0, 1]),
    (Sum(1), Quarter(0), [0, 0, 1, -1]),
    (Quarter(0), Sum(1), [0, 1, 0, 1]),
    (Quarter(3), Sum(2), [1, 0, 1, 0]),
    (Sum(2), Quarter(3), [-1, 1, 0, 0]),
    (Sum(3), Sum(3), [0, 0, 0, 1]),
    (Sum(4), Sum(4), [1, 0, 0, 0]),
];

/// On shorter rows the additions cost as much as the eighth product.
pub fn suits(width: usize) -> bool {
    width >= 2048 && width.is_multiple_of(4)
}

/// False if a value overflows.
fn combine(a: &[u32], b: &[u32], subtracts: bool, out: &mut [f32]) -> bool {
    let terms = bytemuck::cast_slice::<_, i16>(a).iter().zip(bytemuck::cast_slice::<_, i16>(b));
    let terms = bytemuck::cast_slice_mut::<_, i16>(out).iter_mut().zip(terms);
    vectorized(
        #[inline(always)]
        || {
            let mut overflow = 0;
            for (out, (&a, &b)) in terms {
                // Rounded values are never `i16::MIN`.
                let b = if subtracts { b.wrapping_neg() } else { b };
                *out = a.wrapping_add(b);
                overflow |= *out ^ a.saturating_add(b);
            }
            overflow == 0
        },
    )
}

/// An operand's rows in pairs, with their sums.
pub struct Pairs<'a> {
    operand: &'a Operand,
    /// Words in half a row.
    depth: usize,
    sums: Matrix,
    /// Each with its row of `sums`.
    pub pairs: Vec<([Route; 2], usize)>,
    pub unpaired: Vec<Route>,
}

impl<'a> Pairs<'a> {
    /// `routes` must be of rounded rows.
    pub fn new(operand: &'a Operand, routes: &[Route]) -> Self {
        let ((all, odd), depth) = (routes.as_chunks::<2>(), operand.values().columns() / 4);
        let mut sums = Matrix::with_capacity(all.len(), ROW_SUMS.len() * depth, operand.values().rows() / 2);
        let add = |(sums, pair): (&mut [f32], &[Route; 2])| {
            let quarter = |quarter| row_quarter(operand, pair, quarter);
            let mut sums = sums.chunks_exact_mut(depth).zip(ROW_SUMS);
            sums.all(|(sum, (a, b, subtracts))| combine(quarter(a), quarter(b), subtracts, sum))
        };
        let fits: Vec<_> = sums.par_rows_mut(0..all.len()).zip(all).map(add).collect();
        let (pairs, others): (Vec<_>, Vec<_>) = all.iter().copied().zip(0..).partition(|&(_, row)| fits[row]);
        let unpaired = others.into_iter().flat_map(|(pair, _)| pair).chain(odd.iter().copied()).collect();
        Self { operand, depth, sums, pairs, unpaired }
    }

    /// The sums of a panel of [`STRIPS`] strips, if they fit.
    pub fn with_panel<'b>(
        &'b self,
        panel: &'b [u32],
        buffer: &'b mut Option<Buffer>,
    ) -> Option<Strassen<'b>> {
        let (len, sum_len) = (self.depth * STRIP, strip_len(self.depth));
        let sums = buffer.get_or_insert_with(|| Buffer::new(WEIGHT_SUMS.len() * HALF_STRIPS * sum_len));
        let fits = sums.par_chunks_exact_mut(sum_len).enumerate().all(|(index, sum)| {
            let (a, b, subtracts) = WEIGHT_SUMS[index / HALF_STRIPS];
            let strip = |quarter| {
                &self.panel_quarter(panel, quarter)[index % HALF_STRIPS * strip_len(2 * self.depth)..]
            };
            combine(&strip(a)[..len], &strip(b)[..len], subtracts, &mut sum[..len])
        });
        fits.then(|| Strassen { pairs: self, panel, sums: bytemuck::cast_slice(sums) })
    }

    fn panel_quarter<'b>(&self, panel: &'b [u32], quarter: usize) -> &'b [u32] {
        &panel[quarter % 2 * HALF_STRIPS * strip_len(2 * self.depth) + quarter / 2 * self.depth * STRIP..]
    }

    /// The rows of the tile that starts at pair `first`.
    fn tile_rows(
        &self,
        pairs: &[([Route; 2], usize)],
        first: usize,
        term: Term,
        words: &Range<usize>,
    ) -> [&[u32]; TILE_ROWS] {
        let mut rows: [&[u32]; TILE_ROWS] = Default::default();
        for (index, row) in (first..).zip(&mut rows) {
            let (pair, sums_row) = &pairs[index.min(pairs.len() - 1)];
            *row = &match term {
                Quarter(quarter) => row_quarter(self.operand, pair, quarter),
                Sum(sum) => bytemuck::cast_slice(&self.sums.row(*sums_row)[sum * self.depth..]),
            }[words.clone()];
        }
        rows
    }
}

fn row_quarter<'a>(operand: &'a Operand, pair: &[Route; 2], quarter: usize) -> &'a [u32] {
    let row = operand.words(pair[quarter / 2].input as usize, Arithmetic::I16).0;
    &row[quarter % 2 * row.len() / 2..][..row.len() / 2]
}

pub struct Strassen<'a> {
    pairs: &'a Pairs<'a>,
    panel: &'a [u32],
    sums: &'a [u32],
}

impl Strassen<'_> {
    /// Multiplies up to [`PAIR_BLOCK`] pairs. `announce` gets each pair shortly before `finish` gets it with its
    /// two rows of [`COLUMNS`] sums.
    pub fn multiply(
        &self,
        kernel: Kernel,
        pairs: &[([Route; 2], usize)],
        announce: impl Fn(&[Route]),
        finish: impl Fn(&[Route], &[u32]),
    ) {
        let depth = self.pairs.depth;
        let mut scratch = Scratch::new(pairs.len() * 2 * COLUMNS + TILE_ROWS * HALF_COLUMNS);
        scratch.fill(0.0);
        let (part, totals) =
            bytemuck::cast_slice_mut::<_, u32>(&mut scratch).split_at_mut(TILE_ROWS * HALF_COLUMNS);
        let block = depth.div_ceil(depth.div_ceil(DEPTH_BLOCK)).next_multiple_of(16);
        for (product, (row_term, weight_term, signs)) in PRODUCTS.into_iter().enumerate() {
            let (panel, strip_len) = match weight_term {
                Quarter(quarter) => (self.pairs.panel_quarter(self.panel, quarter), strip_len(2 * depth)),
                Sum(sum) => (&self.sums[sum * HALF_STRIPS * strip_len(depth)..], strip_len(depth)),
            };
            for words in (0..depth).step_by(block).map(|start| start..depth.min(start + block)) {
                let is_last = product + 1 == PRODUCTS.len() && words.end == depth;
                let mut upcoming = self.pairs.tile_rows(pairs, 0, row_term, &words);
                let tiles = pairs.chunks(TILE_ROWS).zip(totals.chunks_mut(TILE_ROWS * 2 * COLUMNS));
                for (index, (tile_pairs, totals)) in tiles.enumerate() {
                    let rows = upcoming;
                    upcoming = self.pairs.tile_rows(pairs, (index + 1) * TILE_ROWS, row_term, &words);
                    let finished = &tile_pairs[..if is_last { tile_pairs.len() } else { 0 }];
                    finished.iter().for_each(|(pair, _)| announce(pair));
                    let (panel, strips, sums_stride) =
                        (&panel[words.start * STRIP..], HALF_STRIPS, HALF_COLUMNS);
                    let tile = Tile {
                        rows,
                        panel,
                        strip_len,
                        strips,
                        sums: part,
                        sums_stride,
                        resume: false,
                        upcoming,
                    };
                    kernel.multiply(Arithmetic::I16, tile);
                    vectorized(
                        #[inline(always)]
                        || distribute(part, signs, totals),
                    );
                    finished
                        .iter()
                        .zip(totals.chunks_exact(2 * COLUMNS))
                        .for_each(|((pair, _), sums)| finish(pair, sums));
                }
            }
        }
    }
}

/// A pair's four quarters lie one after the other in `totals`.
#[inline(always)]
fn distribute(part: &[u32], signs: [i8; 4], totals: &mut [u32]) {
    let (part, totals) = (part.as_chunks::<HALF_COLUMNS>().0, totals.as_chunks_mut::<HALF_COLUMNS>().0);
    for (part, quarters) in part.iter().zip(totals.chunks_exact_mut(4)) {
        for (quarter, sign) in quarters.iter_mut().zip(signs) {
            let terms = quarter.iter_mut().zip(part);
            match sign {
                1 => terms.for_each(|(total, &term)| *total = total.wrapping_add(term)),
                -1 => terms.for_each(|(total, &term)| *total = total.wrapping_sub(term)),
                _ => {}
            }
        }
    }
}
