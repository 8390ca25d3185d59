//! A block of weight rows, decoded and laid out for the tiles.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::Buffer;
use super::pack::{Condition, pack_strip, strip_len};
use super::tile::STRIP;
use super::{Arithmetic, Factor, Part, math, strassen};

/// The most columns that a panel has.
pub const PANEL_COLUMNS: usize = strassen::COLUMNS;
const PANEL_STRIPS: usize = PANEL_COLUMNS / STRIP;

/// Packed weights: the factor's strips, then those of `up`.
pub struct Panel<'a> {
    pub words: &'a [u32],
    steps: [f32; PANEL_COLUMNS],
    pub strips: usize,
    pub columns: Range<usize>,
    pub arithmetic: Arithmetic,
    /// For each strip of the result's columns, whether the weights of either factor have outliers.
    outliers: [bool; PANEL_STRIPS],
}

/// A weight is NaN or infinite.
pub struct NotFinite {
    pub in_up: bool,
}

impl<'a> Panel<'a> {
    /// Packs the weights that give the part's `columns`. Their rows have `width` values.
    pub fn pack(
        part: &Part,
        columns: Range<usize>,
        width: usize,
        arithmetic: Arithmetic,
        buffer: &'a mut Buffer,
    ) -> Result<Self, NotFinite> {
        let strip_len = strip_len(arithmetic.words(width));
        let words: &mut [u32] = bytemuck::cast_slice_mut(buffer);
        let factors = [Some(part.factor), part.up];
        let per_factor = columns.len().div_ceil(STRIP);
        let strips = per_factor * factors.iter().flatten().count();
        let mut steps = [0.0; PANEL_COLUMNS];
        let mut conditions = [Condition::Usable; PANEL_STRIPS];
        let targets = words
            .par_chunks_exact_mut(strip_len)
            .zip(steps.par_chunks_exact_mut(STRIP));
        targets.zip(&mut conditions[..strips]).enumerate().for_each(
            |(strip, ((words, steps), condition))| {
                let factor = part
                    .up
                    .filter(|_| strip >= per_factor)
                    .unwrap_or(part.factor);
                let start = columns.start + strip % per_factor * STRIP;
                let rows = start..columns.end.min(start + STRIP);
                *condition = pack_strip(factor.weights, rows, width, arithmetic, words, steps);
                math::scale(steps, factor.scale);
            },
        );
        factors
            .iter()
            .flatten()
            .for_each(|factor| factor.weights.finished(columns.clone()));

        let mut outliers = [false; PANEL_STRIPS];
        for (strip, condition) in conditions.into_iter().enumerate() {
            match condition {
                Condition::Usable => {}
                Condition::Outliers => outliers[strip % per_factor] = true,
                Condition::NotFinite => {
                    return Err(NotFinite {
                        in_up: strip >= per_factor,
                    });
                }
            }
        }
        Ok(Self {
            words,
            steps,
            strips,
            columns,
            arithmetic,
            outliers,
        })
    }

    pub fn has_outliers(&self) -> bool {
        self.outliers.contains(&true)
    }

    /// Divides the columns into runs, each with the arithmetic that its weights need. The choice is made for each
    /// strip, so that it does not depend on the size of the panel, which changes with the number of threads.
    pub fn runs_by_arithmetic(&self) -> Vec<(Range<usize>, Arithmetic)> {
        let mut runs = vec![];
        let mut start = self.columns.start;
        for run in self.outliers[..self.columns.len().div_ceil(STRIP)].chunk_by(|a, b| a == b) {
            let end = self.columns.end.min(start + run.len() * STRIP);
            runs.push((
                start..end,
                if run[0] {
                    Arithmetic::F32
                } else {
                    Arithmetic::I16
                },
            ));
            start = end;
        }
        runs
    }

    /// Turns one row's sums from `first` on into values. `step` is that row's.
    #[inline(always)]
    pub fn restore(&self, factor: &Factor, first: usize, sums: &[u32], step: f32, out: &mut [f32]) {
        let terms = out.iter_mut().zip(&sums[first..]).zip(&self.steps[first..]);
        if self.arithmetic == Arithmetic::I16 {
            for ((out, &sum), weight_step) in terms {
                *out = sum as i32 as f32 * weight_step * step;
            }
        } else {
            for ((out, &sum), scale) in terms {
                *out = f32::from_bits(sum) * scale;
            }
        }
        if let Some(bias) = factor.bias {
            math::add_scaled(out, &bias[self.columns.clone()], 1.0);
        }
    }
}
