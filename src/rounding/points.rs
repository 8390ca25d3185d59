//! The nearest points, for the grid types. The search tries every point, in all lanes at once.
//!
//! A point's coordinates p are positive, and take the signs of the values x. With an importance d for each
//! column, and without a term that all points share:
//!
//! ```text
//! cost = Σ d · p² − Σ 2 · d · |x| · p
//! ```
//!
//! Giving one coordinate the wrong sign adds 4 · d · |x| · p. Types that need an even number of negative values
//! may have to pay that once in a run.

use super::nearest::ColumnCodes;
use crate::kernels::math::smaller;
use crate::kernels::{ColumnValues, PANEL_ROWS, vectorized};
use crate::quant::{GRID_RUN, MINUS, PointGrid};

/// The search keeps this many lanes in registers.
const SEARCH_LANES: usize = 16;

pub struct PointSearch {
    grid: PointGrid,
    coordinates: Vec<f32>, // (points, point_len)
}

/// The best point so far, in each lane.
#[derive(Clone, Copy)]
struct BestPoints {
    costs: [f32; SEARCH_LANES],
    points: [u32; SEARCH_LANES],
}

/// The best points for some columns with the signs of their values, and with one sign changed.
#[derive(Clone, Copy)]
struct PointChoices {
    plain: BestPoints,
    flipped: BestPoints,
}

impl PointSearch {
    pub fn new(grid: PointGrid) -> Self {
        let coordinates = grid
            .coordinates
            .iter()
            .map(|&level| f32::from(level))
            .collect();
        Self { grid, coordinates }
    }

    /// Replaces the values of one run by signed coordinates.
    pub fn round(
        &self,
        importance: &[f32; GRID_RUN],
        values: &mut [ColumnValues],
        codes: &mut [ColumnCodes],
    ) {
        match self.grid.point_len {
            4 => self.round_with::<4>(importance, values, codes),
            _ => self.round_with::<GRID_RUN>(importance, values, codes),
        }
    }

    fn round_with<const LEN: usize>(
        &self,
        importance: &[f32; GRID_RUN],
        values: &mut [ColumnValues],
        codes: &mut [ColumnCodes],
    ) {
        let (points, _) = self.coordinates.as_chunks::<LEN>();
        let parts = GRID_RUN / LEN;
        let mut norms = Vec::with_capacity(parts * points.len()); // (parts, points)
        for importance in importance.chunks_exact(LEN) {
            let norm = |point: &[f32; LEN]| -> f32 {
                (0..LEN)
                    .map(|axis| importance[axis] * point[axis] * point[axis])
                    .sum()
            };
            norms.extend(points.iter().map(norm));
        }
        for first_lane in (0..PANEL_ROWS).step_by(SEARCH_LANES) {
            // These are 2 · d · |x|.
            let pulls: [[f32; SEARCH_LANES]; GRID_RUN] = std::array::from_fn(|column| {
                std::array::from_fn(|lane| {
                    2.0 * importance[column] * values[column][first_lane + lane].abs()
                })
            });
            let mut choices = [PointChoices::NONE; GRID_RUN / 4];
            let by_part = pulls
                .as_chunks::<LEN>()
                .0
                .iter()
                .zip(norms.chunks_exact(points.len()));
            for (choices, (pulls, norms)) in choices.iter_mut().zip(by_part) {
                *choices = vectorized(
                    #[inline(always)]
                    || match self.grid.has_even_signs {
                        true => search::<LEN, true>(points, norms, pulls),
                        false => search::<LEN, false>(points, norms, pulls),
                    },
                );
            }
            for lane in 0..SEARCH_LANES {
                let row = first_lane + lane;
                let in_lane = LaneChoice {
                    values: std::array::from_fn(|column| values[column][row]),
                    pulls: pulls.each_ref().map(|pulls| pulls[lane]),
                    choices: &choices[..parts],
                    lane,
                };
                in_lane.settle(points, self.grid.has_even_signs, |column, level, code| {
                    values[column][row] = level;
                    codes[column][row] = code;
                });
            }
        }
    }
}

/// One row's run, once the search has found the best points for each of its parts.
struct LaneChoice<'a> {
    values: [f32; GRID_RUN],
    pulls: [f32; GRID_RUN],
    choices: &'a [PointChoices],
    lane: usize,
}

impl LaneChoice<'_> {
    /// Calls `set` with each column's signed coordinate and code. If a sign must change, the cheapest does.
    fn settle<const LEN: usize>(
        &self,
        points: &[[f32; LEN]],
        has_even_signs: bool,
        mut set: impl FnMut(usize, f32, u16),
    ) {
        let Self { choices, lane, .. } = *self;
        let negatives = self.values.iter().filter(|&&value| value < 0.0).count();
        let extra =
            |part: &usize| choices[*part].flipped.costs[lane] - choices[*part].plain.costs[lane];
        let mut flipped_part = None;
        if has_even_signs && negatives % 2 == 1 {
            flipped_part = (0..choices.len()).min_by(|a, b| extra(a).total_cmp(&extra(b)));
        }
        for (part, choices) in choices.iter().enumerate() {
            let first = part * LEN;
            let mut index = choices.plain.points[lane] as usize;
            let mut flipped_axis = None;
            if flipped_part == Some(part) {
                index = choices.flipped.points[lane] as usize;
                let price = |axis: &usize| self.pulls[first + axis] * points[index][*axis];
                flipped_axis = (0..LEN).min_by(|a, b| price(a).total_cmp(&price(b)));
            }
            for (axis, &coordinate) in points[index].iter().enumerate() {
                let is_negative = (self.values[first + axis] < 0.0) != (flipped_axis == Some(axis));
                // Signs are random, so a branch on them would be slow.
                let level = f32::from_bits(coordinate.to_bits() | (u32::from(is_negative) << 31));
                set(
                    first + axis,
                    level,
                    index as u16 | (MINUS * u16::from(is_negative)),
                );
            }
        }
    }
}

#[inline(always)]
fn search<const LEN: usize, const MAY_FLIP: bool>(
    points: &[[f32; LEN]],
    norms: &[f32],
    pulls: &[[f32; SEARCH_LANES]; LEN],
) -> PointChoices {
    let mut best = PointChoices::NONE;
    for (index, (point, &norm)) in (0..).zip(points.iter().zip(norms)) {
        for lane in 0..SEARCH_LANES {
            let mut cost = norm;
            let mut least_gain = f32::INFINITY;
            for (pull, coordinate) in pulls.iter().zip(point) {
                let gain = pull[lane] * coordinate;
                cost -= gain;
                least_gain = smaller(least_gain, gain);
            }
            best.plain.offer(lane, index, cost);
            if MAY_FLIP {
                best.flipped.offer(lane, index, cost + 2.0 * least_gain);
            }
        }
    }
    best
}

impl PointChoices {
    const NONE: Self = Self {
        plain: BestPoints::NONE,
        flipped: BestPoints::NONE,
    };
}

impl BestPoints {
    const NONE: Self = Self {
        costs: [f32::INFINITY; SEARCH_LANES],
        points: [0; SEARCH_LANES],
    };

    #[inline(always)]
    fn offer(&mut self, lane: usize, point: u32, cost: f32) {
        let is_better = cost < self.costs[lane];
        self.points[lane] = if is_better { point } else { self.points[lane] };
        self.costs[lane] = smaller(self.costs[lane], cost);
    }
}
