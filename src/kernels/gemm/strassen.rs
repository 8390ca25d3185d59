//! One level of Strassen's scheme: seven half-size products in place of eight.
//!
//! `A` is a pair of rows cut at half their depth. `B` is a panel cut at half its depth and half its
//! columns, with the depth running down. The quarters of each are numbered along its rows.
//!
//! ```text
//! M1 = (A0 + A3)(B0 + B3)    M5 = (A0 + A1) B3           C0 = M1 + M4 - M5 + M7
//! M2 = (A2 + A3) B0          M6 = (A2 - A0)(B0 + B1)     C1 = M3 + M5
//! M3 = A0 (B1 - B3)          M7 = (A1 - A3)(B2 + B3)     C2 = M2 + M4
//! M4 = A3 (B2 - B0)                                      C3 = M1 - M2 + M3 + M6
//! ```
//!
//! Integer sums are exact, so the result has the bits of the plain product. That product also takes
//! the rows and panels whose sums of quarters overflow 16 bits.

use std::ops::Range;

use self::Side::{Quarter, Sum};
use super::block::{Round, Taper, round_depths};
use super::panel::{PANEL_COLUMNS, Panel};
use super::schedule::Schedule;
use super::{Operand, Part, Product, Route};
use crate::kernels::shared::SharedRows;
use crate::kernels::tile::strip_lines;
use crate::kernels::{Arithmetic, Matrix, parallel, vectorized};

/// The fewest routes that repay the sums of the weights.
const LEAST_ROUTES: usize = 512;
/// The fewest weight rows that repay the sums of the activations.
const LEAST_COLUMNS: usize = 512;
/// The fewest values in a row for which the additions cost less than the eighth product.
const LEAST_WIDTH: usize = 1024;
const HALF_COLUMNS: usize = PANEL_COLUMNS / 2;

/// Sums of quarters, as (first, sign, second).
type Sums = [(usize, i16, usize); 5];
const ROW_SUMS: Sums = [(0, 1, 3), (2, 1, 3), (0, 1, 1), (2, -1, 0), (1, -1, 3)];
const WEIGHT_SUMS: Sums = [(0, 1, 3), (1, -1, 3), (2, -1, 0), (0, 1, 1), (2, 1, 3)];

/// One side of a half-size product.
#[derive(Clone, Copy)]
enum Side {
    Quarter(usize),
    /// An index into [`ROW_SUMS`] or [`WEIGHT_SUMS`].
    Sum(usize),
}

/// The rows, the weights, and the quarter of `C` that their product is added to. [`fork`] and
/// [`join`] carry it to the other quarters that need it.
const PRODUCTS: [(Side, Side, usize); 7] = [
    (Sum(0), Sum(0), 0),     // M1
    (Quarter(0), Sum(1), 1), // M3
    (Sum(1), Quarter(0), 2), // M2
    (Sum(4), Sum(4), 0),     // M7
    (Sum(2), Quarter(3), 1), // M5
    (Quarter(3), Sum(2), 2), // M4
    (Sum(3), Sum(3), 3),     // M6
];
/// The products before [`fork`], each of which is the first in its quarter.
const FIRST_PRODUCTS: usize = 3;

/// The words in half a row, or `None` if the scheme does not apply.
fn half_depth(arithmetic: Arithmetic, width: usize) -> Option<usize> {
    let has_whole_words = width.is_multiple_of(2 * arithmetic.values_per_word());
    (arithmetic.allows_strassen() && has_whole_words && width >= LEAST_WIDTH)
        .then(|| arithmetic.words(width) / 2)
}

/// The words that hold the [`WEIGHT_SUMS`] of one panel.
pub fn sums_len(arithmetic: Arithmetic, width: usize) -> usize {
    half_depth(arithmetic, width).map_or(0, |depth| {
        WEIGHT_SUMS.len() * HALF_COLUMNS * strip_lines(depth)
    })
}

/// The workspace bytes of one row's share of its pair's [`ROW_SUMS`].
pub fn row_bytes(arithmetic: Arithmetic, width: usize) -> usize {
    half_depth(arithmetic, width).map_or(0, |depth| {
        Matrix::<u32>::row_bytes(ROW_SUMS.len() * depth).div_ceil(2)
    })
}

/// An operand's rows in pairs, with their [`ROW_SUMS`].
pub struct PairedRows<'a> {
    operand: &'a Operand,
    half_depth: usize,
    sums: Matrix<u32>, // (pairs, ROW_SUMS * half_depth)
    pub groups: Vec<Group>,
}

/// Neighbouring parts with the same routes, which therefore share their pairs.
#[derive(Default)]
pub struct Group {
    pub parts: Range<usize>,
    paired: Vec<Route>, // (pairs, 2)
    /// Each pair's row of [`PairedRows::sums`].
    sums_rows: Vec<usize>,
    /// An odd route, and the pairs whose sums overflow.
    pub unpaired: Vec<Route>,
}

impl<'a> PairedRows<'a> {
    /// Gives `None` if no part gains by the scheme.
    pub(super) fn new(product: &Product<'a>, schedule: &Schedule) -> Option<Self> {
        let (compute, operand) = (product.compute, product.operand);
        let half_depth = half_depth(operand.arithmetic(), operand.width())?;
        let runs = runs_that_gain(product);
        if runs.is_empty() || !compute.kernel.gains_from_strassen() {
            return None;
        }
        let pairs_of = |parts: &Range<usize>| schedule.routes[parts.start].ordinary.as_chunks();
        let pairs: Vec<&[Route; 2]> = runs.iter().flat_map(|run| pairs_of(run).0).collect();
        let (columns, reserved) = (
            ROW_SUMS.len() * half_depth,
            operand.values().reserved_rows(),
        );
        let mut sums = compute
            .workspace
            .matrix_with_capacity(pairs.len(), columns, reserved / 2);
        let mut fits = vec![false; pairs.len()];
        sums.update_with(&mut fits, |pair, sums, fits| {
            let quarter = |index| row_quarter(operand, pairs[pair], index);
            let mut sums = sums.chunks_exact_mut(half_depth).zip(ROW_SUMS);
            *fits = sums.all(|(out, (a, sign, b))| add(quarter(a), sign, quarter(b), out));
        });

        let mut groups = vec![];
        let mut rows = fits.into_iter().enumerate();
        for parts in runs {
            let (pairs, odd) = pairs_of(&parts);
            let mut group = Group::default();
            for (pair, (sums_row, fits)) in pairs.iter().zip(&mut rows) {
                if fits {
                    group.paired.extend(pair);
                    group.sums_rows.push(sums_row);
                } else {
                    group.unpaired.extend(pair);
                }
            }
            group.unpaired.extend(odd);
            groups.push(Group { parts, ..group });
        }
        Some(Self {
            operand,
            half_depth,
            sums,
            groups,
        })
    }

    /// Multiplies a part's pairs with its panel, and returns the routes that are left. Does nothing
    /// and gives `None` if the scheme does not apply. `spare` takes the [`WEIGHT_SUMS`].
    pub(super) fn multiply(
        &self,
        part: usize,
        panel: &Panel,
        spare: &mut [u32],
        result: &SharedRows,
        taper: Taper,
    ) -> Option<&[Route]> {
        let group = self
            .groups
            .iter()
            .find(|group| group.parts.contains(&part))?;
        if panel.padded_columns() != PANEL_COLUMNS {
            return None;
        }
        let rounds = rounds(panel, spare)?;
        let (pairs, _) = group.paired.as_chunks();
        let row = |pair: usize, product: usize| match PRODUCTS[product].0 {
            Quarter(quarter) => row_quarter(self.operand, &pairs[pair], quarter),
            Sum(sum) => &self.sums.row(group.sums_rows[pair])[sum * self.half_depth..],
        };
        panel.multiply_in_rounds::<2>(&group.paired, &rounds, row, result, taper);
        Some(&group.unpaired)
    }
}

/// Finds the runs of parts that have the same routes and are large enough. Together they have no
/// more routes than the operand has reserved rows, since the memory plan counts no more sums.
fn runs_that_gain(product: &Product) -> Vec<Range<usize>> {
    let are_alike = |a: &Part, b: &Part| a.routes == b.routes && a.is_exact == b.is_exact;
    let columns_of = |part: &Part| part.columns.len() * part.matrices().len();
    let mut runs = vec![];
    let mut spare_rows = product.operand.values().reserved_rows();
    let mut first = 0;
    for run in product.parts.chunk_by(are_alike) {
        let (routes, columns) = (run[0].routes.len(), run.iter().map(columns_of));
        let is_large = routes >= LEAST_ROUTES && columns.sum::<usize>() >= LEAST_COLUMNS;
        if is_large && routes <= spare_rows && !run[0].is_exact {
            runs.push(first..first + run.len());
            spare_rows -= routes;
        }
        first += run.len();
    }
    runs
}

#[inline(always)]
fn row_quarter<'a>(operand: &'a Operand, pair: &[Route; 2], quarter: usize) -> &'a [u32] {
    let row = operand.words(pair[quarter / 2].input as usize, operand.arithmetic());
    let half = row.len() / 2;
    &row[quarter % 2 * half..][..half]
}

/// Writes a full panel's [`WEIGHT_SUMS`] to `sums`, and lists the rounds of all [`PRODUCTS`]. Gives
/// `None` if a sum overflows.
fn rounds<'a>(panel: &Panel<'a>, sums: &'a mut [u32]) -> Option<Vec<Round<'a>>> {
    let kernel = panel.product.compute.kernel;
    let (half_strips, half_depth) = (panel.strips / 2, panel.depth / 2);
    let (panel_strip_len, sum_strip_len) =
        (kernel.strip_len(panel.depth), kernel.strip_len(half_depth));
    let half_strip = half_depth * kernel.strip_width();
    let quarter = |index: usize| {
        &panel.words[index % 2 * half_strips * panel_strip_len + index / 2 * half_strip..]
    };

    let strips = sums.chunks_exact_mut(sum_strip_len).enumerate();
    let fits = parallel::map(strips.take(WEIGHT_SUMS.len() * half_strips), |(at, out)| {
        let (a, sign, b) = WEIGHT_SUMS[at / half_strips];
        let strip = |index| &quarter(index)[at % half_strips * panel_strip_len..][..half_strip];
        add(strip(a), sign, strip(b), &mut out[..half_strip])
    });
    if fits.contains(&false) {
        return None;
    }

    let mut rounds = vec![];
    for (product, (_, weights, target)) in PRODUCTS.into_iter().enumerate() {
        let (strips, strip_len) = match weights {
            Quarter(index) => (quarter(index), panel_strip_len),
            Sum(index) => (&sums[index * half_strips * sum_strip_len..], sum_strip_len),
        };
        let depths = round_depths(half_depth, kernel.cached_words() / HALF_COLUMNS);
        rounds.extend(depths.map(|words| Round {
            product,
            strips,
            strip_len,
            first_sum: target * HALF_COLUMNS,
            resumes: product >= FIRST_PRODUCTS || words.start > 0,
            after: None,
            words,
        }));
    }
    let per_product = rounds.len() / PRODUCTS.len();
    rounds[FIRST_PRODUCTS * per_product - 1].after = Some(|sums| update(sums, fork));
    rounds[PRODUCTS.len() * per_product - 1].after = Some(|sums| update(sums, join));
    Some(rounds)
}

/// Writes `a + sign * b` to `out`, and returns whether every value fits in 16 bits.
fn add(a: &[u32], sign: i16, b: &[u32], out: &mut [u32]) -> bool {
    let [a, b]: [&[i16]; 2] = [a, b].map(bytemuck::cast_slice);
    let out: &mut [i16] = bytemuck::cast_slice_mut(out);
    let terms = out.iter_mut().zip(a.iter().zip(b));
    vectorized(
        #[inline(always)]
        || {
            let mut overflow = 0;
            for (out, (&a, &b)) in terms {
                // Rounded values are never `i16::MIN`, so the negation is exact.
                let b = if sign < 0 { b.wrapping_neg() } else { b };
                *out = a.wrapping_add(b);
                overflow |= *out ^ a.saturating_add(b);
            }
            overflow == 0
        },
    )
}

/// Starts both C0 and C3 from M1 + M3 - M2.
#[inline(always)]
fn fork([m1, m3, m2, _]: [u32; 4]) -> [u32; 4] {
    let start = m1.wrapping_add(m3).wrapping_sub(m2);
    [start, m3, m2, start]
}

/// Adding C2 = M2 + M4 and subtracting C1 = M3 + M5 leaves C0 = M1 + M4 - M5 + M7.
#[inline(always)]
fn join([c0, c1, c2, c3]: [u32; 4]) -> [u32; 4] {
    [c0.wrapping_add(c2).wrapping_sub(c1), c1, c2, c3]
}

/// Applies `change` column by column to each pair's C0 to C3, which lie in a row. That is also the
/// layout of the pair's two rows of sums.
fn update(sums: &mut [u32], change: impl Fn([u32; 4]) -> [u32; 4]) {
    vectorized(
        #[inline(always)]
        || {
            let (quarters, _) = sums.as_chunks_mut::<HALF_COLUMNS>();
            let (pairs, _) = quarters.as_chunks_mut::<4>();
            for [a, b, c, d] in pairs {
                for column in 0..HALF_COLUMNS {
                    [a[column], b[column], c[column], d[column]] =
                        change([a[column], b[column], c[column], d[column]]);
                }
            }
        },
    );
}
