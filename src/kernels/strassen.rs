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
const ROW_SUMS: [Signed; 5] = [
    (0, 3, false),
    (2, 3, false),
    (0, 1, false),
    (2, 0, true),
    (1, 3, true),
];
const WEIGHT_SUMS: [Signed; 5] = [
    (0, 3, false),
    (1, 3, true),
    (2, 0, true),
    (0, 1, false),
    (2, 3, false),
];

/// Rows, weights, and the quarter of the result that their product is added to. In the usual numbering these
/// are M1, M3, M2, then M7, M5, M4, M6. Each product has one place; [`fork`] and [`join`] give it to the others.
const PRODUCTS: [(Term, Term, usize); 7] = [
    (Sum(0), Sum(0), 0),
    (Quarter(0), Sum(1), 1),
    (Sum(1), Quarter(0), 2),
    (Sum(4), Sum(4), 0),
    (Sum(2), Quarter(3), 1),
    (Quarter(3), Sum(2), 2),
    (Sum(3), Sum(3), 3),
];
/// The products before [`fork`], which find their quarters empty.
const FIRST_PRODUCTS: usize = 3;

/// On shorter rows the additions cost as much as the eighth product.
pub fn suits(width: usize) -> bool {
    width >= 1024 && width.is_multiple_of(4)
}

/// False if a value overflows.
fn combine(a: &[u32], b: &[u32], subtracts: bool, out: &mut [f32]) -> bool {
    let terms = bytemuck::cast_slice::<_, i16>(a)
        .iter()
        .zip(bytemuck::cast_slice::<_, i16>(b));
    let terms = bytemuck::cast_slice_mut::<_, i16>(out)
        .iter_mut()
        .zip(terms);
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

/// Two rows, and the row of [`Pairs::sums`] that belongs to them.
type Pair = ([Route; 2], usize);

/// The rows that go through the same weights.
pub struct Group {
    pub pairs: Vec<Pair>,
    pub unpaired: Vec<Route>,
}

/// An operand's rows in pairs, with their sums.
pub struct Pairs<'a> {
    operand: &'a Operand,
    /// Words in half a row.
    depth: usize,
    sums: Matrix,
    pub groups: Vec<Group>,
}

impl<'a> Pairs<'a> {
    /// Each group's routes must be of rounded rows.
    pub fn new(operand: &'a Operand, groups: &[&[Route]]) -> Self {
        let all: Vec<_> = groups
            .iter()
            .flat_map(|routes| routes.as_chunks::<2>().0)
            .collect();
        let (depth, capacity) = (
            operand.values().columns() / 4,
            operand.values().capacity() / 2,
        );
        let mut sums = Matrix::with_capacity(all.len(), ROW_SUMS.len() * depth, capacity);
        let add = |(sums, pair): (&mut [f32], &[Route; 2])| {
            let quarter = |quarter| row_quarter(operand, pair, quarter);
            let mut sums = sums.chunks_exact_mut(depth).zip(ROW_SUMS);
            sums.all(|(sum, (a, b, subtracts))| combine(quarter(a), quarter(b), subtracts, sum))
        };
        let fits: Vec<_> = sums.par_rows_mut(0..all.len()).zip(all).map(add).collect();
        let mut rows = 0..;
        let divide = |routes: &&[Route]| {
            let (all, odd) = routes.as_chunks::<2>();
            let (pairs, others): (Vec<_>, Vec<_>) = all
                .iter()
                .copied()
                .zip(&mut rows)
                .partition(|&(_, row)| fits[row]);
            let unpaired = others
                .into_iter()
                .flat_map(|(pair, _)| pair)
                .chain(odd.iter().copied());
            Group {
                pairs,
                unpaired: unpaired.collect(),
            }
        };
        Self {
            operand,
            depth,
            sums,
            groups: groups.iter().map(divide).collect(),
        }
    }

    /// The sums of a panel of [`STRIPS`] strips, if they fit.
    pub fn with_panel<'b>(
        &'b self,
        panel: &'b [u32],
        buffer: &'b mut Option<Buffer>,
    ) -> Option<Strassen<'b>> {
        let (len, sum_len) = (self.depth * STRIP, strip_len(self.depth));
        let sums =
            buffer.get_or_insert_with(|| Buffer::new(WEIGHT_SUMS.len() * HALF_STRIPS * sum_len));
        let fits = sums
            .par_chunks_exact_mut(sum_len)
            .enumerate()
            .all(|(index, sum)| {
                let (a, b, subtracts) = WEIGHT_SUMS[index / HALF_STRIPS];
                let strip = |quarter| {
                    &self.panel_quarter(panel, quarter)
                        [index % HALF_STRIPS * strip_len(2 * self.depth)..]
                };
                combine(
                    &strip(a)[..len],
                    &strip(b)[..len],
                    subtracts,
                    &mut sum[..len],
                )
            });
        fits.then(|| Strassen {
            pairs: self,
            panel,
            sums: bytemuck::cast_slice(sums),
        })
    }

    fn panel_quarter<'b>(&self, panel: &'b [u32], quarter: usize) -> &'b [u32] {
        &panel[quarter % 2 * HALF_STRIPS * strip_len(2 * self.depth)
            + quarter / 2 * self.depth * STRIP..]
    }

    /// The rows of the tile that starts at pair `first`.
    fn tile_rows(
        &self,
        pairs: &[Pair],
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
    let row = operand
        .words(pair[quarter / 2].input as usize, Arithmetic::I16)
        .0;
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
        pairs: &[Pair],
        announce: impl Fn(&[Route]),
        finish: impl Fn(&[Route], &[u32]),
    ) {
        let depth = self.pairs.depth;
        let mut sums = Scratch::new(pairs.len().next_multiple_of(TILE_ROWS) * 2 * COLUMNS);
        let sums: &mut [u32] = bytemuck::cast_slice_mut(&mut sums);
        let block = depth
            .div_ceil(depth.div_ceil(DEPTH_BLOCK))
            .next_multiple_of(16);
        let blocks = (0..depth)
            .step_by(block)
            .map(|start| start..depth.min(start + block));
        let mut rounds = (0..PRODUCTS.len())
            .flat_map(|product| blocks.clone().map(move |words| (product, words)))
            .peekable();
        let rows_of = |first, (product, words): &(usize, Range<usize>)| {
            self.pairs
                .tile_rows(pairs, first, PRODUCTS[*product].0, words)
        };
        let mut upcoming = rows_of(0, &(0, 0..depth.min(block)));
        while let Some(round) = rounds.next() {
            let (product, ref words) = round;
            let (_, weight_term, quarter) = PRODUCTS[product];
            let (panel, strip_len) = match weight_term {
                Quarter(quarter) => (
                    self.pairs.panel_quarter(self.panel, quarter),
                    strip_len(2 * depth),
                ),
                Sum(sum) => (
                    &self.sums[sum * HALF_STRIPS * strip_len(depth)..],
                    strip_len(depth),
                ),
            };
            let forks = product + 1 == FIRST_PRODUCTS && words.end == depth;
            let is_last = rounds.peek().is_none();
            let tiles = pairs
                .chunks(TILE_ROWS)
                .zip(sums.chunks_exact_mut(TILE_ROWS * 2 * COLUMNS));
            for ((tile_pairs, sums), next) in tiles.zip((1..).map(|tile| tile * TILE_ROWS)) {
                let rows = upcoming;
                upcoming = match rounds.peek() {
                    Some(next_round) if next >= pairs.len() => rows_of(0, next_round),
                    _ => rows_of(next, &round),
                };
                if is_last {
                    tile_pairs.iter().for_each(|(pair, _)| announce(pair));
                }
                let tile = Tile {
                    rows,
                    panel: &panel[words.start * STRIP..],
                    strip_len,
                    strips: HALF_STRIPS,
                    sums: &mut sums[quarter * HALF_COLUMNS..],
                    sums_stride: 2 * COLUMNS,
                    resume: product >= FIRST_PRODUCTS || words.start > 0,
                    upcoming,
                };
                kernel.multiply(Arithmetic::I16, tile);
                if forks {
                    update(sums, fork);
                } else if is_last {
                    update(sums, join);
                    let finished = tile_pairs.iter().zip(sums.chunks_exact(2 * COLUMNS));
                    finished.for_each(|((pair, _), sums)| finish(pair, sums));
                }
            }
        }
    }
}

/// Both quarters on the diagonal start from M1 + M3 - M2.
#[inline(always)]
fn fork([m1, m3, m2, _]: [u32; 4]) -> [u32; 4] {
    let start = m1.wrapping_add(m3).wrapping_sub(m2);
    [start, m3, m2, start]
}

/// Adding M2 + M4 and taking away M3 + M5 leaves M1 + M4 - M5 + M7 in the first quarter.
#[inline(always)]
fn join([first, second, third, fourth]: [u32; 4]) -> [u32; 4] {
    [
        first.wrapping_add(third).wrapping_sub(second),
        second,
        third,
        fourth,
    ]
}

/// A pair's four quarters lie one after the other in `sums`.
fn update(sums: &mut [u32], change: impl Fn([u32; 4]) -> [u32; 4]) {
    vectorized(
        #[inline(always)]
        || {
            for [a, b, c, d] in sums
                .as_chunks_mut::<HALF_COLUMNS>()
                .0
                .as_chunks_mut::<4>()
                .0
            {
                for column in 0..HALF_COLUMNS {
                    [a[column], b[column], c[column], d[column]] =
                        change([a[column], b[column], c[column], d[column]]);
                }
            }
        },
    );
}
