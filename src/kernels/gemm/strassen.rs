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
//! Integer sums are exact, so the result has the same bits as the plain product's. Rows or weights
//! whose sums would not fit in 16 bits are left to that.

use super::operand::{HALF_ROW_SUMS, Operand};
use super::output::PanelOutput;
use super::panel::{PANEL_COLUMNS, Panel, panel_len};
use super::part::Route;
use super::rounds::{Round, Scheme, depth_blocks, multiply_block};
use super::taper::Taper;
use crate::kernels::compute::Compute;
use crate::kernels::matrix::Matrix;
use crate::kernels::parallel;
use crate::kernels::simd::vectorized;
use crate::kernels::tile::kernel::Arithmetic;
use crate::kernels::workspace::Workspace;

/// A block has at most as many whole tiles as fit in this many pairs.
const PAIR_BLOCK: usize = 192;
const HALF_COLUMNS: usize = PANEL_COLUMNS / 2;
/// The sums of a pair are its quarters C0 to C3 in a row, which is also its two rows in a row.
const PAIR_SUMS: usize = 4 * HALF_COLUMNS;
/// A thread takes this much scratch memory for the sums of a block.
pub const SUMS_BYTES: usize = PAIR_BLOCK * PAIR_SUMS * size_of::<u32>();

/// The sum or the difference of two quarters.
#[derive(Clone, Copy)]
struct QuarterSum {
    first: usize,
    second: usize,
    subtracts: bool,
}

const fn plus(first: usize, second: usize) -> QuarterSum {
    QuarterSum {
        first,
        second,
        subtracts: false,
    }
}

const fn minus(first: usize, second: usize) -> QuarterSum {
    QuarterSum {
        first,
        second,
        subtracts: true,
    }
}

const ROW_SUMS: [QuarterSum; HALF_ROW_SUMS] =
    [plus(0, 3), plus(2, 3), plus(0, 1), minus(2, 0), minus(1, 3)];
const WEIGHT_SUMS: [QuarterSum; 5] = [plus(0, 3), minus(1, 3), minus(2, 0), plus(0, 1), plus(2, 3)];

/// One side of a half-size product.
#[derive(Clone, Copy)]
enum HalfFactor {
    Quarter(usize),
    /// This is an index into [`ROW_SUMS`] or [`WEIGHT_SUMS`].
    Sum(usize),
}
use HalfFactor::{Quarter, Sum};

/// Each entry has the rows, the weights, and the quarter of the result that their product is added
/// to. A product has only one place; [`fork`] and [`join`] give it to the others.
const PRODUCTS: [(HalfFactor, HalfFactor, usize); 7] = [
    (Sum(0), Sum(0), 0),     // M1
    (Quarter(0), Sum(1), 1), // M3
    (Sum(1), Quarter(0), 2), // M2
    (Sum(4), Sum(4), 0),     // M7
    (Sum(2), Quarter(3), 1), // M5
    (Quarter(3), Sum(2), 2), // M4
    (Sum(3), Sum(3), 3),     // M6
];
/// This many products come before [`fork`], and find their quarters empty.
const FIRST_PRODUCTS: usize = 3;

/// The words in half a rounded row of `width` values.
fn half_depth(width: usize) -> usize {
    Arithmetic::I16.words(width) / 2
}

/// The words that hold the [`WEIGHT_SUMS`] of one panel.
pub fn weight_sums_len(width: usize) -> usize {
    WEIGHT_SUMS.len() * panel_len(HALF_COLUMNS, half_depth(width))
}

/// Writes `a + b` or `a - b` to `out`, and returns whether every value fits in 16 bits.
fn combine(a: &[u32], b: &[u32], subtracts: bool, out: &mut [i16]) -> bool {
    let a: &[i16] = bytemuck::cast_slice(a);
    let b: &[i16] = bytemuck::cast_slice(b);
    let terms = out.iter_mut().zip(a.iter().zip(b));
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

pub struct RoutePair {
    routes: [Route; 2],
    /// The pair's sums are in this row of [`PairedRows::sums`].
    sums_row: usize,
}

/// The rows that go through the same weights.
#[derive(Default)]
pub struct PairedRoutes {
    pub pairs: Vec<RoutePair>,
    /// The plain product takes an odd row, and the pairs whose sums overflow.
    pub unpaired: Vec<Route>,
}

/// An operand's rows in pairs, with their [`ROW_SUMS`].
pub struct PairedRows<'a> {
    operand: &'a Operand,
    sums: Matrix<i16>, // (pairs, ROW_SUMS * width / 2)
    pub groups: Vec<PairedRoutes>,
}

impl<'a> PairedRows<'a> {
    /// Each group's routes must be of rounded rows.
    pub fn new(workspace: &Workspace, operand: &'a Operand, groups: &[&[Route]]) -> Self {
        let pairs: Vec<&[Route; 2]> = groups
            .iter()
            .flat_map(|routes| routes.as_chunks().0)
            .collect();
        let columns = ROW_SUMS.len() * operand.width() / 2;
        let reserved_pairs = operand.reserved_rows() / 2;
        let mut sums = workspace.matrix_with_capacity(pairs.len(), columns, reserved_pairs);
        let mut fits = vec![false; pairs.len()];
        sums.update_with(&mut fits, |pair, sums, fits| {
            *fits = add_row_quarters(operand, pairs[pair], sums);
        });

        let mut paired_groups = vec![];
        let mut sums_row = 0;
        for routes in groups {
            let (pairs, odd) = routes.as_chunks::<2>();
            let mut group = PairedRoutes::default();
            for &routes in pairs {
                if fits[sums_row] {
                    group.pairs.push(RoutePair { routes, sums_row });
                } else {
                    group.unpaired.extend(routes);
                }
                sums_row += 1;
            }
            group.unpaired.extend(odd);
            paired_groups.push(group);
        }
        Self {
            operand,
            sums,
            groups: paired_groups,
        }
    }

    /// Gives one side of a product for a pair.
    #[inline(always)]
    fn half_row(&self, pair: &RoutePair, factor: HalfFactor) -> &[u32] {
        match factor {
            Quarter(quarter) => row_quarter(self.operand, &pair.routes, quarter),
            Sum(sum) => {
                let sums: &[u32] = bytemuck::cast_slice(self.sums.row(pair.sums_row));
                &sums[sum * half_depth(self.operand.width())..]
            }
        }
    }
}

/// Writes a pair's [`ROW_SUMS`] to `out`, and returns whether they fit.
fn add_row_quarters(operand: &Operand, pair: &[Route; 2], out: &mut [i16]) -> bool {
    let mut half_rows = out.chunks_exact_mut(operand.width() / 2).zip(ROW_SUMS);
    half_rows.all(|(out, sum)| {
        let first = row_quarter(operand, pair, sum.first);
        let second = row_quarter(operand, pair, sum.second);
        combine(first, second, sum.subtracts, out)
    })
}

#[inline(always)]
fn row_quarter<'a>(operand: &'a Operand, pair: &[Route; 2], quarter: usize) -> &'a [u32] {
    let row = operand.words(pair[quarter / 2].input as usize, Arithmetic::I16);
    let half = row.len() / 2;
    &row[quarter % 2 * half..][..half]
}

/// A panel of [`PANEL_COLUMNS`] with its [`WEIGHT_SUMS`].
pub struct SummedPanel<'a> {
    panel: &'a Panel<'a>,
    sums: &'a [u32], // (WEIGHT_SUMS, half_strips, half_depth, strip_width)
    half_strips: usize,
    half_depth: usize,
}

impl<'a> SummedPanel<'a> {
    /// Writes the sums to `buffer`, which has [`weight_sums_len`] words. Gives `None` if one
    /// overflows.
    pub fn new(panel: &'a Panel<'a>, buffer: &'a mut [u32]) -> Option<Self> {
        assert_eq!(panel.padded_columns(), PANEL_COLUMNS);
        let kernel = panel.packing.kernel;
        let half_strips = panel.strips / 2;
        let half_depth = half_depth(panel.packing.width);
        let len = half_depth * kernel.strip_width();
        let strip_of = |quarter: usize, strip: usize| {
            &panel_quarter(panel, quarter)[strip * panel.packing.strip_len()..][..len]
        };
        let strips = buffer.chunks_exact_mut(kernel.strip_len(half_depth));
        let fits = parallel::map(strips.enumerate(), |(index, out)| {
            let sum = WEIGHT_SUMS[index / half_strips];
            let first = strip_of(sum.first, index % half_strips);
            let second = strip_of(sum.second, index % half_strips);
            let out = bytemuck::cast_slice_mut(&mut out[..len]);
            combine(first, second, sum.subtracts, out)
        });
        if fits.contains(&false) {
            return None;
        }
        Some(Self {
            panel,
            sums: buffer,
            half_strips,
            half_depth,
        })
    }

    /// Runs the pairs past the panel in blocks, which idle threads can take.
    pub fn multiply(
        &self,
        compute: Compute,
        rows: &PairedRows,
        pairs: &[RoutePair],
        output: &PanelOutput,
        taper: Taper,
    ) {
        let mut scheme = Strassen {
            rows,
            half_strips: self.half_strips,
            rounds: vec![],
            row_factors: vec![],
        };
        let round_depth = compute.kernel.cached_words() / HALF_COLUMNS;
        for (product, (row_factor, weights, quarter)) in PRODUCTS.into_iter().enumerate() {
            let (strips, strip_len) = self.strips(weights);
            for words in depth_blocks(self.half_depth, round_depth) {
                scheme.row_factors.push(row_factor);
                scheme.rounds.push(Round {
                    strips,
                    strip_len,
                    first_sum: quarter * HALF_COLUMNS,
                    resumes: product >= FIRST_PRODUCTS || words.start > 0,
                    words,
                });
            }
        }
        let most = compute.kernel.rows_in_whole_tiles(PAIR_BLOCK);
        let blocks = taper.blocks(pairs.len(), most, compute.kernel.tile_rows());
        parallel::for_each(blocks, |block| {
            if !compute.is_stopped() {
                output.note_traffic(2 * block.len(), PRODUCTS.len() as f64 / 4.0);
                multiply_block(&scheme, &pairs[block], output);
            }
        });
    }

    /// Returns the strips of one side of a product, and the words from one strip to the next.
    fn strips(&self, factor: HalfFactor) -> (&[u32], usize) {
        let packing = &self.panel.packing;
        match factor {
            Quarter(quarter) => (panel_quarter(self.panel, quarter), packing.strip_len()),
            Sum(sum) => {
                let strip_len = packing.kernel.strip_len(self.half_depth);
                (&self.sums[sum * self.half_strips * strip_len..], strip_len)
            }
        }
    }
}

/// The [`PRODUCTS`] in order, each in equally many rounds.
struct Strassen<'a> {
    rows: &'a PairedRows<'a>,
    half_strips: usize,
    rounds: Vec<Round<'a>>,
    row_factors: Vec<HalfFactor>, // (rounds)
}

impl Scheme for Strassen<'_> {
    type Item = RoutePair;

    fn rounds(&self) -> &[Round<'_>] {
        &self.rounds
    }

    fn strips(&self) -> usize {
        self.half_strips
    }

    fn routes(pair: &RoutePair) -> &[Route] {
        &pair.routes
    }

    #[inline(always)]
    fn row(&self, pair: &RoutePair, round: usize) -> &[u32] {
        self.rows.half_row(pair, self.row_factors[round])
    }

    #[inline(always)]
    fn after_round(&self, round: usize, sums: &mut [u32]) {
        let done = round + 1;
        if done == self.rounds.len() / PRODUCTS.len() * FIRST_PRODUCTS {
            update(sums, fork);
        } else if done == self.rounds.len() {
            update(sums, join);
        }
    }
}

/// The panel's words from the first line of a quarter's first strip on.
fn panel_quarter<'a>(panel: &Panel<'a>, quarter: usize) -> &'a [u32] {
    let packing = &panel.packing;
    let first_strip = quarter % 2 * (panel.strips / 2);
    let first_line = quarter / 2 * half_depth(packing.width);
    &panel.words[first_strip * packing.strip_len() + first_line * packing.kernel.strip_width()..]
}

/// Both quarters on the diagonal start from M1 + M3 - M2.
#[inline(always)]
fn fork([m1, m3, m2, _]: [u32; 4]) -> [u32; 4] {
    let start = m1.wrapping_add(m3).wrapping_sub(m2);
    [start, m3, m2, start]
}

/// Adding C2 = M2 + M4 and taking away C1 = M3 + M5 leaves M1 + M4 - M5 + M7 in the first quarter.
#[inline(always)]
fn join([c0, c1, c2, c3]: [u32; 4]) -> [u32; 4] {
    [c0.wrapping_add(c2).wrapping_sub(c1), c1, c2, c3]
}

/// Applies `change` to the four quarters of each pair in `sums`, column by column.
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
