//! A block of weight rows, decoded and laid out for the tiles.

use std::ops::Range;

use super::pack::{Packing, RowCondition, StripSlot};
use super::part::Part;
use crate::kernels::math;
use crate::kernels::parallel;
use crate::kernels::tile::kernel::{Arithmetic, MAX_STRIP_WIDTH, strip_lines};

/// A panel has up to this many columns, those of `up` included. Each panel reads all of the
/// operand, so wide ones move fewer bytes.
pub const PANEL_COLUMNS: usize = 256;
/// One weight row with outliers sends this many to `f32`. The number decides the bits of the
/// result, so it does not depend on the kernel.
const OUTLIER_GROUP: usize = 16;

// Each of two factors must fill its half of a panel with whole strips and whole groups.
const _: () = assert!((PANEL_COLUMNS / 2).is_multiple_of(MAX_STRIP_WIDTH));
const _: () = assert!((PANEL_COLUMNS / 2).is_multiple_of(OUTLIER_GROUP));

/// The words that hold `columns` packed rows of `depth` words, for any kernel.
pub fn panel_len(columns: usize, depth: usize) -> usize {
    columns * strip_lines(depth)
}

/// Packed weights: the factor's strips, and then those of `up`.
pub struct Panel<'a> {
    pub packing: Packing,
    pub words: &'a [u32], // (strips, depth, strip_width)
    pub strips: usize,
    /// The panel gives these columns of its part.
    pub columns: Range<usize>,
    /// The columns of `up` start here among a row's sums.
    pub up_offset: usize,
    /// Each column has its rounding step times its factor's scale here.
    steps: [f32; PANEL_COLUMNS],
    /// A group of columns is marked if the weights of either factor have outliers.
    outliers: [bool; PANEL_COLUMNS / OUTLIER_GROUP],
}

/// A weight is NaN or infinite.
pub struct NonFiniteWeight {
    pub in_up: bool,
}

impl<'a> Panel<'a> {
    /// Packs the weights that give the part's `columns` into `words`.
    pub fn pack(
        packing: Packing,
        part: &Part,
        columns: Range<usize>,
        words: &'a mut [u32],
    ) -> Result<Self, NonFiniteWeight> {
        let strip_width = packing.kernel.strip_width();
        let strips_per_factor = columns.len().div_ceil(strip_width);
        let strips = strips_per_factor * part.factor_count();
        let up_offset = strips_per_factor * strip_width;
        let mut steps = [0.0; PANEL_COLUMNS];
        let mut conditions = [RowCondition::Usable; PANEL_COLUMNS];

        let slots = words[..strips * packing.strip_len()]
            .chunks_exact_mut(packing.strip_len())
            .zip(steps.chunks_exact_mut(strip_width))
            .zip(conditions.chunks_exact_mut(strip_width))
            .map(|((words, steps), conditions)| StripSlot {
                words,
                steps,
                conditions,
            });
        parallel::for_each(slots.enumerate(), |(strip, mut slot)| {
            let factor = match part.up {
                Some(up) if strip >= strips_per_factor => up,
                _ => part.factor,
            };
            let start = columns.start + strip % strips_per_factor * strip_width;
            let rows = start..columns.end.min(start + strip_width);
            packing.pack_strip(factor.weights, rows.clone(), &mut slot);
            factor.weights.finished(rows);
            math::scale(slot.steps, factor.scale);
        });

        let mut outliers = [false; PANEL_COLUMNS / OUTLIER_GROUP];
        for (index, condition) in conditions.into_iter().enumerate() {
            match condition {
                RowCondition::Usable => {}
                RowCondition::Outliers => outliers[index % up_offset / OUTLIER_GROUP] = true,
                RowCondition::NotFinite => {
                    return Err(NonFiniteWeight {
                        in_up: index >= up_offset,
                    });
                }
            }
        }
        Ok(Self {
            packing,
            words,
            strips,
            columns,
            up_offset,
            steps,
            outliers,
        })
    }

    /// The sums that a tile writes for each row, with the padding of each factor's last strip.
    pub fn padded_columns(&self) -> usize {
        self.strips * self.packing.kernel.strip_width()
    }

    pub fn has_outliers(&self) -> bool {
        self.outliers.contains(&true)
    }

    /// Divides the columns into runs, each with the arithmetic that its weights need.
    pub fn runs_by_arithmetic(&self) -> Vec<(Range<usize>, Arithmetic)> {
        let groups = &self.outliers[..self.columns.len().div_ceil(OUTLIER_GROUP)];
        let mut runs = vec![];
        let mut start = self.columns.start;
        for run in groups.chunk_by(|a, b| a == b) {
            let end = self.columns.end.min(start + run.len() * OUTLIER_GROUP);
            let arithmetic = if run[0] {
                Arithmetic::F32
            } else {
                Arithmetic::I16
            };
            runs.push((start..end, arithmetic));
            start = end;
        }
        runs
    }

    /// Turns one row's sums from `offset` on into values: out = sum * weight_step * row_step.
    #[inline(always)]
    pub fn restore(&self, sums: &[u32], offset: usize, row_step: f32, out: &mut [f32]) {
        let terms = out
            .iter_mut()
            .zip(&sums[offset..])
            .zip(&self.steps[offset..]);
        match self.packing.arithmetic {
            Arithmetic::I16 => {
                for ((out, &sum), weight_step) in terms {
                    *out = sum as i32 as f32 * weight_step * row_step;
                }
            }
            Arithmetic::F32 => {
                for ((out, &sum), scale) in terms {
                    *out = f32::from_bits(sum) * scale;
                }
            }
        }
    }
}
