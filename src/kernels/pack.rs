//! Decodes weights into the strips that a tile reads.

use std::ops::Range;

use super::round::{has_outlier_weights, round_row};
use super::tile::STRIP;
use super::{Arithmetic, Matrix, Scratch, math, vectorized};

/// A weight matrix in any storage. Row `r` gives column `r` of a product's result.
pub trait RowSource: Sync {
    fn rows(&self) -> usize;

    /// Writes `rows` to `out`, `width` values each and `stride` apart.
    fn decode(&self, rows: Range<usize>, out: &mut [f32], stride: usize);

    /// Tells the source that it has just decoded `rows`, so that it can let go of their pages.
    fn finished(&self, _rows: Range<usize>) {}
}

/// The words from the start of one strip to the next, for rows of `depth` words.
pub fn strip_len(depth: usize) -> usize {
    // The odd line keeps neighbouring strips out of each other's cache sets.
    (depth.next_multiple_of(8) + 1) * STRIP
}

/// What packing found in some weights, from the best case to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Usable,
    /// A few huge weights leave too few of the 16 bits for the others.
    Outliers,
    NotFinite,
}

/// Packs up to [`STRIP`] rows of `width` values and writes each row's step.
pub fn pack_strip(
    source: &dyn RowSource,
    rows: Range<usize>,
    width: usize,
    arithmetic: Arithmetic,
    strip: &mut [u32],
    steps: &mut [f32],
) -> Condition {
    let depth = arithmetic.words(width);
    let stride = Matrix::stride_for(depth);
    let mut words = Scratch::new(STRIP * stride);
    words[rows.len() * stride..].fill(0.0);
    steps.fill(1.0);
    let mut worst = Condition::Usable;
    if arithmetic == Arithmetic::F32 {
        source.decode(rows.clone(), &mut words, stride);
        for row in words.chunks_exact(stride).take(rows.len()) {
            let energy = vectorized(
                #[inline(always)]
                || math::sum_of_squares(&row[..width]),
            );
            if !energy.is_finite() {
                worst = Condition::NotFinite;
            }
        }
    } else {
        let mut values = Scratch::new(width);
        for ((row, words), step) in rows.zip(words.chunks_exact_mut(stride)).zip(steps) {
            source.decode(row..row + 1, &mut values, width);
            let condition = vectorized(
                #[inline(always)]
                || round_weights(&values, bytemuck::cast_slice_mut(&mut words[..depth]), step),
            );
            worst = worst.max(condition);
        }
    }
    interleave(bytemuck::cast_slice(&words), stride, depth, strip);
    worst
}

#[inline(always)]
fn round_weights(values: &[f32], rounded: &mut [i16], step: &mut f32) -> Condition {
    let Some(found) = round_row(values, rounded) else {
        return Condition::NotFinite;
    };
    *step = found;
    if has_outlier_weights(values, rounded, found) {
        Condition::Outliers
    } else {
        Condition::Usable
    }
}

/// Transposes [`STRIP`] rows that lie `stride` apart. Both sides must be padded to a multiple of 8 in depth.
pub fn interleave(rows: &[u32], stride: usize, depth: usize, strip: &mut [u32]) {
    let depth = depth.next_multiple_of(8);
    let (rows, strip) = (
        &rows[..(STRIP - 1) * stride + depth],
        &mut strip[..depth * STRIP],
    );
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2.
        return unsafe { super::tile::x86::interleave(rows, stride, strip) };
    }
    for (index, line) in strip.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
        *line = std::array::from_fn(|row| rows[row * stride + index]);
    }
}
