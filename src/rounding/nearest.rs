//! The nearest codes to some values, in all lanes at once. Values are in steps from their origin.
//!
//! For the grid types, every point is tried. Its coordinates p are positive, and take the signs of
//! the values x. With an importance d for each column, and without a term that all points share:
//!
//! ```text
//! cost = Σ d · p² − Σ 2 · d · |x| · p
//! ```
//!
//! Giving one coordinate the wrong sign adds 4 · d · |x| · p. Types that need an even number of
//! negative values may have to pay that once in a run.

use crate::kernels::math::{ROUNDER, larger, smaller};
use crate::kernels::{ColumnValues, PANEL_ROWS, vectorized};
use crate::quant::{GRID_RUN, Levels, MINUS, PointGrid};

/// Lanes that the search keeps in registers.
const SEARCH_LANES: usize = 16;

/// One column of a panel's codes.
pub type ColumnCodes = [u16; PANEL_ROWS];

/// Finds the nearest codes of any type.
pub enum Nearest {
    Even { top: u16 },
    Uneven(&'static [f32; 16]),
    Grid(PointSearch),
}

impl Nearest {
    pub fn new(levels: Levels) -> Self {
        match levels {
            Levels::Even { top } => Self::Even { top },
            Levels::Uneven(levels) => Self::Uneven(levels),
            Levels::Grid(grid) => Self::Grid(PointSearch::new(grid)),
        }
    }

    /// Replaces whole runs of values by their levels. Only grids read the columns' `importance`.
    pub fn round(
        &self,
        importance: &[f32],
        values: &mut [ColumnValues],
        codes: &mut [ColumnCodes],
    ) {
        if let Self::Grid(search) = self {
            let runs = values.chunks_mut(GRID_RUN).zip(codes.chunks_mut(GRID_RUN));
            for ((values, codes), importance) in runs.zip(importance.as_chunks().0) {
                search.round(importance, values, codes);
            }
            return;
        }
        vectorized(
            #[inline(always)]
            || {
                for (values, codes) in values.iter_mut().zip(codes) {
                    match *self {
                        Self::Even { top } => round_evenly(top, values, codes),
                        Self::Uneven(levels) => round_to_levels(levels, values, codes),
                        Self::Grid(_) => {}
                    }
                }
            },
        );
    }
}

/// Replaces each value by the nearest whole number from 0 to `top`.
#[inline(always)]
pub fn round_evenly(top: u16, values: &mut ColumnValues, codes: &mut ColumnCodes) {
    for (value, code) in values.iter_mut().zip(codes) {
        // NaN becomes 0.
        let shifted = smaller(larger(0.0, *value), f32::from(top)) + ROUNDER;
        *code = shifted.to_bits() as u16;
        *value = shifted - ROUNDER;
    }
}

/// Replaces each value by the nearest of the ascending `levels`.
#[inline(always)]
pub fn round_to_levels(levels: &[f32], values: &mut ColumnValues, codes: &mut ColumnCodes) {
    let mut nearest = [levels[0]; PANEL_ROWS];
    let mut passed = [0_u32; PANEL_ROWS];
    for pair in levels.windows(2) {
        let middle = (pair[0] + pair[1]) / 2.0;
        let upper = pair[1];
        for lane in 0..PANEL_ROWS {
            let is_above = values[lane] > middle;
            nearest[lane] = if is_above { upper } else { nearest[lane] };
            passed[lane] += u32::from(is_above);
        }
    }
    *values = nearest;
    *codes = passed.map(|count| count as u16);
}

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

/// The best points for some columns with the signs of their values, and with one sign flipped.
type PointChoices = [BestPoints; 2];

impl PointSearch {
    pub fn new(grid: PointGrid) -> Self {
        let coordinates = grid.coordinates.iter().copied().map(f32::from).collect();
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
            // 2 · d · |x|
            let pulls: [[f32; SEARCH_LANES]; GRID_RUN] = std::array::from_fn(|column| {
                std::array::from_fn(|lane| {
                    2.0 * importance[column] * values[column][first_lane + lane].abs()
                })
            });
            let mut choices = [[BestPoints::NONE; 2]; GRID_RUN / 4];
            let (pulls_by_part, _) = pulls.as_chunks::<LEN>();
            let by_part = pulls_by_part.iter().zip(norms.chunks_exact(points.len()));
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
        let extra = |part: &usize| {
            let [plain, flipped] = &choices[*part];
            flipped.costs[lane] - plain.costs[lane]
        };
        let mut flipped_part = None;
        if has_even_signs && negatives % 2 == 1 {
            flipped_part = (0..choices.len()).min_by(|a, b| extra(a).total_cmp(&extra(b)));
        }
        for (part, [plain, flipped]) in choices.iter().enumerate() {
            let first = part * LEN;
            let mut index = plain.points[lane] as usize;
            let mut flipped_axis = None;
            if flipped_part == Some(part) {
                index = flipped.points[lane] as usize;
                let price = |axis: &usize| self.pulls[first + axis] * points[index][*axis];
                flipped_axis = (0..LEN).min_by(|a, b| price(a).total_cmp(&price(b)));
            }
            for (axis, &coordinate) in points[index].iter().enumerate() {
                let is_negative = (self.values[first + axis] < 0.0) != (flipped_axis == Some(axis));
                // Signs are random, so a branch on them would be slow.
                let level = f32::from_bits(coordinate.to_bits() | (u32::from(is_negative) << 31));
                let code = index as u16 | (MINUS * u16::from(is_negative));
                set(first + axis, level, code);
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
    let [mut plain, mut flipped] = [BestPoints::NONE; 2];
    for (index, (point, &norm)) in (0..).zip(points.iter().zip(norms)) {
        for lane in 0..SEARCH_LANES {
            let mut cost = norm;
            let mut least_gain = f32::INFINITY;
            for (pull, coordinate) in pulls.iter().zip(point) {
                let gain = pull[lane] * coordinate;
                cost -= gain;
                least_gain = smaller(least_gain, gain);
            }
            plain.offer(lane, index, cost);
            if MAY_FLIP {
                flipped.offer(lane, index, cost + 2.0 * least_gain);
            }
        }
    }
    [plain, flipped]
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
