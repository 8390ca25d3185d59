//! Parallel writes to scattered parts of one matrix.

use std::marker::PhantomData;
use std::ops::Range;

use super::matrix::Matrix;
use super::simd::{CACHE_LINE, prefetch_line};
use super::tile::Upcoming;

/// A matrix that tasks write at once. The rule: no two tasks running together touch the same value.
pub struct SharedRows<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut Matrix>,
}

// SAFETY: the only access is `part`, whose callers keep the rule above.
unsafe impl Sync for SharedRows<'_> {}

impl<'a> SharedRows<'a> {
    pub fn new(matrix: &'a mut Matrix) -> Self {
        let (rows, columns) = (matrix.rows(), matrix.columns());
        let (values, stride) = matrix.padded_mut();
        Self {
            start: values.as_mut_ptr(),
            rows,
            columns,
            stride,
            borrow: PhantomData,
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, row: usize, columns: Range<usize>) {
        for column in columns.step_by(CACHE_LINE / size_of::<f32>()) {
            prefetch_line(self.start.wrapping_add(row * self.stride + column));
        }
    }

    /// The address of a part, for a tile to prefetch.
    #[inline(always)]
    pub fn upcoming(&self, row: usize, columns: &Range<usize>) -> Upcoming {
        let start = self.start.wrapping_add(row * self.stride + columns.start);
        Upcoming {
            start: start.cast_const().cast(),
            words: columns.len(),
        }
    }

    /// # Safety
    /// No other slice over any of these values may be alive while the result is.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive use")]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(row < self.rows && columns.start <= columns.end && columns.end <= self.columns);
        // SAFETY: the range is inside the borrowed matrix, and the caller promises that it is not
        // aliased.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.start.add(row * self.stride + columns.start),
                columns.len(),
            )
        }
    }
}

/// Whether the ranges are in ascending order and do not overlap.
pub fn ascending(ranges: &[Range<usize>]) -> bool {
    ranges.iter().all(|range| range.start <= range.end)
        && ranges.windows(2).all(|pair| pair[0].end <= pair[1].start)
}
