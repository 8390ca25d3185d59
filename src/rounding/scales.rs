//! Chooses the scales of one block, in all lanes at once.
//!
//! Each group is rounded with several steps, and each result is refitted by weighted least squares. The best steps
//! give the block's units. Each group then takes the better of the two multiples that lie around its step.

use std::array::from_fn;

use half::f16;

use super::nearest::Nearest;
use crate::kernels::math::{larger, smaller};
use crate::kernels::{ColumnValues, PANEL_ROWS, vectorized};
use crate::quant::{BlockScales, Codebook, Levels, MOST_GROUPS, Scaling};

const LONGEST_GROUP: usize = 32;
/// In a type with minimums, how many steps the least or the greatest value may lie outside the levels.
const OVERHANGS: [f32; 5] = [-0.25, 0.0, 0.25, 0.5, 0.8];

pub struct ScaleSearch<'a> {
    scaling: Scaling,
    levels: Levels,
    nearest: &'a Nearest,
    /// In a type without minimums, the levels to which the trials take a group's extreme value.
    reaches: Vec<f32>,
}

/// The columns of one group.
#[derive(Clone, Copy)]
struct Group<'a> {
    values: &'a [ColumnValues],
    importance: &'a [f32],
}

/// A choice for one group: value = origin + step · level. Without minimums, levels count from that of zero.
#[derive(Clone, Copy)]
struct Fit {
    origins: ColumnValues,
    steps: ColumnValues,
    errors: ColumnValues,
}

/// Weighted sums over a group, of its levels l and of the rests r that rounding leaves, in steps.
struct Sums {
    l: ColumnValues,
    ll: ColumnValues,
    r: ColumnValues,
    rl: ColumnValues,
    rr: ColumnValues,
}

impl<'a> ScaleSearch<'a> {
    pub fn new(codebook: Codebook, nearest: &'a Nearest) -> Self {
        let Codebook {
            scaling, levels, ..
        } = codebook;
        let around = |middle: f32, gap: f32, trials: std::ops::RangeInclusive<i8>| {
            trials.map(move |trial| middle * (1.0 + gap * f32::from(trial)))
        };
        let reaches = match (levels, scaling.zero_level) {
            (_, None) => vec![],
            (Levels::Even { .. }, Some(zero)) => {
                around(-zero, 0.15 / zero.min(16.0), -6..=9).collect()
            }
            (Levels::Uneven(&[low, .., high]), _) => [low, high]
                .into_iter()
                .flat_map(|end| around(end, 0.035, -3..=5))
                .collect(),
            (Levels::Grid(grid), _) => {
                let top = grid.coordinates.iter().copied().max().unwrap_or(1);
                around(f32::from(top), 0.12, -2..=1).collect()
            }
        };
        Self {
            scaling,
            levels,
            nearest,
            reaches,
        }
    }

    /// Gives each lane's scales for a block of columns.
    pub fn block_scales(
        &self,
        block: &[ColumnValues],
        importance: &[f32],
    ) -> [BlockScales; PANEL_ROWS] {
        let Scaling {
            group_len,
            multiples: [least, most],
            offset,
            factor,
            ..
        } = self.scaling;
        let groups = block.chunks(group_len).zip(importance.chunks(group_len));
        let groups =
            Vec::from_iter(groups.map(|(values, importance)| Group { values, importance }));
        let fits = Vec::from_iter(groups.iter().map(|&group| self.best_fit(group)));

        // Signed multiples reach further below zero than above.
        let edge = if least < 0.0 { least } else { most };
        let mut scales: [_; PANEL_ROWS] = from_fn(|lane| BlockScales {
            unit: to_f16(
                extreme(fits.iter().map(|fit| fit.steps[lane])) / (factor * (edge + offset)),
            ),
            min_unit: to_f16(extreme(fits.iter().map(|fit| -fit.origins[lane])) / most),
            multiples: [0; MOST_GROUPS],
            mins: [0; MOST_GROUPS],
        });
        if least == most {
            return scales;
        }
        let units = scales.map(|scales| scales.unit.to_f32() * factor);
        let min_units = scales.map(|scales| scales.min_unit.to_f32());
        let sides: &[[f32; 2]] = match self.scaling.zero_level {
            Some(_) => &[[0.0, 0.0], [1.0, 0.0]],
            None => &[[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0]],
        };
        // A unit of zero gives NaN, which becomes the least multiple.
        let whole =
            |multiple: f32, side: f32| smaller(larger(least, multiple.floor() + side), most);
        for (index, (&group, fit)) in groups.iter().zip(&fits).enumerate() {
            let mut least_errors = [f32::INFINITY; PANEL_ROWS];
            for &[side, min_side] in sides {
                let multiples: ColumnValues =
                    from_fn(|lane| whole(fit.steps[lane] / units[lane] - offset, side));
                let mins: ColumnValues =
                    from_fn(|lane| whole(-fit.origins[lane] / min_units[lane], min_side));
                // A step of zero would hide the group's error, which is counted in steps.
                let steps = from_fn(|lane| units[lane] * nonzero(multiples[lane] + offset));
                let sums = self.round(
                    group,
                    &from_fn(|lane| -min_units[lane] * mins[lane]),
                    &steps,
                );
                for lane in 0..PANEL_ROWS {
                    let error = sums.rr[lane] * steps[lane] * steps[lane];
                    if error < least_errors[lane] {
                        least_errors[lane] = error;
                        scales[lane].multiples[index] = (multiples[lane] - least) as u16;
                        scales[lane].mins[index] = (mins[lane] - least) as u16;
                    }
                }
            }
        }
        scales
    }

    fn best_fit(&self, group: Group) -> Fit {
        let (mut lows, mut highs) = ([0.0; PANEL_ROWS], [0.0; PANEL_ROWS]);
        for values in group.values {
            lows = from_fn(|lane| smaller(lows[lane], values[lane]));
            highs = from_fn(|lane| larger(highs[lane], values[lane]));
        }
        let mut best = Fit {
            origins: [0.0; PANEL_ROWS],
            steps: [0.0; PANEL_ROWS],
            errors: [f32::INFINITY; PANEL_ROWS],
        };
        if let (Levels::Even { top }, None) = (self.levels, self.scaling.zero_level) {
            for below in OVERHANGS {
                for above in OVERHANGS {
                    let steps = from_fn(|lane| {
                        (highs[lane] - lows[lane]) / (f32::from(top) + below + above)
                    });
                    let origins = from_fn(|lane| smaller(lows[lane] + below * steps[lane], 0.0));
                    self.improve(&mut best, group, &origins, &steps);
                }
            }
        }
        let mut extremes: ColumnValues = from_fn(|lane| extreme([lows[lane], highs[lane]]));
        if let Levels::Grid(_) = self.levels {
            extremes = extremes.map(f32::abs);
        }
        for reach in &self.reaches {
            self.improve(
                &mut best,
                group,
                &[0.0; PANEL_ROWS],
                &extremes.map(|extreme| extreme / reach),
            );
        }
        best
    }

    /// Rounds the group, refits the steps and any origins to its levels, and keeps that where it is the best so far.
    fn improve(&self, best: &mut Fit, group: Group, origins: &ColumnValues, steps: &ColumnValues) {
        let Sums { l, ll, r, rl, rr } = self.round(group, origins, steps);
        let total: f32 = group.importance.iter().sum();
        let has_minimums = self.scaling.zero_level.is_none();
        vectorized(
            #[inline(always)]
            || {
                for lane in 0..PANEL_ROWS {
                    let determinant = total * ll[lane] - l[lane] * l[lane];
                    let shift = (ll[lane] * r[lane] - l[lane] * rl[lane]) / determinant;
                    // Minimums cannot be negative, and one all-important column leaves the shift undetermined.
                    let can_shift = has_minimums
                        & (determinant > 1e-4 * total * ll[lane])
                        & (origins[lane] + shift * steps[lane] <= 0.0);
                    let shift = if can_shift { shift } else { 0.0 };
                    let stretch =
                        (rl[lane] - shift * l[lane]) / larger(ll[lane], f32::MIN_POSITIVE);
                    let error = (rr[lane] - shift * r[lane] - stretch * rl[lane])
                        * steps[lane]
                        * steps[lane];
                    let is_better = error < best.errors[lane];
                    let choose = |new: f32, old: f32| if is_better { new } else { old };
                    best.origins[lane] =
                        choose(origins[lane] + shift * steps[lane], best.origins[lane]);
                    best.steps[lane] = choose(steps[lane] * (1.0 + stretch), best.steps[lane]);
                    best.errors[lane] = choose(error, best.errors[lane]);
                }
            },
        );
    }

    fn round(&self, group: Group, origins: &ColumnValues, steps: &ColumnValues) -> Sums {
        let zero = self.scaling.zero_level.unwrap_or(0.0);
        let levels = &mut [[0.0; PANEL_ROWS]; LONGEST_GROUP][..group.values.len()];
        let mut codes = [[0; PANEL_ROWS]; LONGEST_GROUP];
        vectorized(
            #[inline(always)]
            || {
                let mut inverses = *steps;
                inverses.iter_mut().for_each(|step| *step = 1.0 / *step);
                for (levels, values) in levels.iter_mut().zip(group.values) {
                    for lane in 0..PANEL_ROWS {
                        levels[lane] = (values[lane] - origins[lane]) * inverses[lane] + zero;
                    }
                }
                self.nearest.round(group.importance, levels, &mut codes);
                let [mut l, mut ll, mut r, mut rl, mut rr] = [[0.0; PANEL_ROWS]; 5];
                for ((levels, values), importance) in
                    levels.iter().zip(group.values).zip(group.importance)
                {
                    for lane in 0..PANEL_ROWS {
                        let level = levels[lane] - zero;
                        let rest = (values[lane] - origins[lane]) * inverses[lane] - level;
                        let (weighted_level, weighted_rest) =
                            (importance * level, importance * rest);
                        l[lane] += weighted_level;
                        ll[lane] += weighted_level * level;
                        r[lane] += weighted_rest;
                        rl[lane] += weighted_rest * level;
                        rr[lane] += weighted_rest * rest;
                    }
                }
                Sums { l, ll, r, rl, rr }
            },
        )
    }
}

/// The value with the largest magnitude.
fn extreme(values: impl IntoIterator<Item = f32>) -> f32 {
    let further = |a: f32, b: f32| if b.abs() > a.abs() { b } else { a };
    values.into_iter().fold(0.0, further)
}

fn nonzero(multiple: f32) -> f32 {
    if multiple == 0.0 { 1e-4 } else { multiple }
}

/// Saturates, since an infinite scale would make the whole block NaN.
fn to_f16(value: f32) -> f16 {
    f16::from_f32(value.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()))
}
