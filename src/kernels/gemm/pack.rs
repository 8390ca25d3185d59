//! Decodes weights into the strips that a tile reads.
//!
//! ```text
//! strip[k, row] = word k of round(weights[row] / step[row])    in 16-bit arithmetic
//! strip[k, row] = weights[row, k], with step[row] = 1          in f32
//! ```

use std::ops::Range;

use super::part::RowSource;
use super::round::{has_outlier_weights, round_row};
use crate::kernels::math;
use crate::kernels::matrix::stride_for;
use crate::kernels::scratch::Scratch;
use crate::kernels::simd::vectorized;
use crate::kernels::tile::kernel::{Arithmetic, Kernel, MAX_STRIP_WIDTH};

/// What packing found in a row of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowCondition {
    Usable,
    /// A few huge weights leave too few of the 16 bits for the others.
    Outliers,
    NotFinite,
}

/// Where one strip and the findings about its rows go.
pub struct StripSlot<'a> {
    pub words: &'a mut [u32],               // (depth, strip_width)
    pub steps: &'a mut [f32],               // (strip_width)
    pub conditions: &'a mut [RowCondition], // (strip_width)
}

/// Packs weight rows of `width` values for one kernel and arithmetic.
#[derive(Clone, Copy)]
pub struct Packing {
    pub kernel: Kernel,
    pub arithmetic: Arithmetic,
    pub width: usize,
}

impl Packing {
    /// The most scratch memory that [`Self::pack_strip`] takes.
    pub fn scratch_bytes(width: usize) -> usize {
        let row = stride_for::<f32>(width) * size_of::<f32>();
        let staged_strip = MAX_STRIP_WIDTH * row;
        staged_strip + row
    }

    /// The words in one row.
    pub fn depth(&self) -> usize {
        self.arithmetic.words(self.width)
    }

    pub fn strip_len(&self) -> usize {
        self.kernel.strip_len(self.depth())
    }

    /// Packs up to a strip's width of `rows`, and fills the rest of the strip with zeros.
    pub fn pack_strip(&self, source: &dyn RowSource, rows: Range<usize>, slot: &mut StripSlot) {
        let stride = stride_for::<u32>(self.depth());
        // (strip_width, stride)
        let mut staged = Scratch::<u32>::with_len(self.kernel.strip_width() * stride);
        staged[rows.len() * stride..].fill(0);
        slot.steps.fill(1.0);
        match self.arithmetic {
            Arithmetic::I16 => self.stage_rounded(source, rows, &mut staged, stride, slot),
            Arithmetic::F32 => self.stage_exact(source, rows, &mut staged, stride, slot),
        }
        self.kernel.pack(&staged, stride, self.depth(), slot.words);
    }

    fn stage_rounded(
        &self,
        source: &dyn RowSource,
        rows: Range<usize>,
        staged: &mut [u32],
        stride: usize,
        slot: &mut StripSlot,
    ) {
        let mut values = Scratch::new(self.width);
        for (index, row) in rows.enumerate() {
            source.decode(row..row + 1, &mut values, self.width);
            let rounded = bytemuck::cast_slice_mut(&mut staged[index * stride..][..self.depth()]);
            slot.conditions[index] = vectorized(
                #[inline(always)]
                || round_weights(&values, rounded, &mut slot.steps[index]),
            );
        }
    }

    fn stage_exact(
        &self,
        source: &dyn RowSource,
        rows: Range<usize>,
        staged: &mut [u32],
        stride: usize,
        slot: &mut StripSlot,
    ) {
        let staged: &mut [f32] = bytemuck::cast_slice_mut(staged);
        source.decode(rows.clone(), staged, stride);
        for (index, values) in staged.chunks_exact(stride).take(rows.len()).enumerate() {
            let energy = vectorized(
                #[inline(always)]
                || math::sum_of_squares(&values[..self.width]),
            );
            if !energy.is_finite() {
                slot.conditions[index] = RowCondition::NotFinite;
            }
        }
    }
}

#[inline(always)]
fn round_weights(values: &[f32], rounded: &mut [i16], step: &mut f32) -> RowCondition {
    let Some(found) = round_row(values, rounded) else {
        return RowCondition::NotFinite;
    };
    *step = found;
    if has_outlier_weights(values, rounded, found) {
        RowCondition::Outliers
    } else {
        RowCondition::Usable
    }
}
