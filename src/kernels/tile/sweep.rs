//! The inner loop, written once for any kind of vector and any shape of tile.
//!
//! A *step* keeps `ROWS` x `ACROSS` vectors of sums in registers while it runs down the depth.

use super::{MAX_STRIP_WIDTH, MAX_TILE_ROWS, Tile, Upcoming};
use crate::kernels::simd::{CACHE_LINE, prefetch_line};

/// Lines per turn of the loop. With more, the compiler spills the sums.
const UNROLL: usize = if cfg!(target_arch = "aarch64") { 1 } else { 2 };
const CACHE_LINE_WORDS: usize = CACHE_LINE / size_of::<u32>();

/// One instruction set's multiply-add on vectors of words.
///
/// # Safety
/// Any bits must be a valid `Vector` and a valid `Sum`, and zeros must be the sum 0. Every method
/// requires the instruction set, and a pointer that is valid for [`Self::WIDTH`] words.
pub unsafe trait Lanes {
    type Vector: Copy;
    /// The sums in registers. If it is not one word per lane, override `load_sum` and `store`.
    type Sum: Copy;
    const WIDTH: usize = size_of::<Self::Vector>() / size_of::<u32>();

    unsafe fn splat(word: u32) -> Self::Vector;
    unsafe fn multiply_add(sum: Self::Sum, a: Self::Vector, b: Self::Vector) -> Self::Sum;

    #[inline(always)]
    unsafe fn load_sum(words: *const u32) -> Self::Sum {
        const { assert!(size_of::<Self::Sum>() == size_of::<Self::Vector>()) };
        // SAFETY: the pointer is valid for this many bytes, and any bits are a sum.
        unsafe { words.cast::<Self::Sum>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(words: *mut u32, sum: Self::Sum) {
        const { assert!(size_of::<Self::Sum>() == size_of::<Self::Vector>()) };
        // SAFETY: the pointer is valid for this many bytes.
        unsafe { words.cast::<Self::Sum>().write_unaligned(sum) }
    }
}

/// Covers the tile in steps of `ACROSS` vectors, and what is left in narrower ones.
///
/// # Safety
/// The CPU must have the instructions of `L`, and the tile's sizes must have been checked for
/// `ROWS` rows and strips of `STRIP` columns.
#[inline(always)]
pub unsafe fn sweep<L: Lanes, const ROWS: usize, const STRIP: usize, const ACROSS: usize>(
    tile: &mut Tile,
) {
    // `step` finds its vectors by their offsets from the first, which holds only if no vector spans
    // two strips, and if a step either stays within one strip or starts where a strip starts.
    const {
        assert!(ROWS > 0 && ROWS <= MAX_TILE_ROWS && MAX_STRIP_WIDTH.is_multiple_of(STRIP));
        let step_width = ACROSS * L::WIDTH;
        assert!(step_width > 0 && STRIP.is_multiple_of(L::WIDTH));
        assert!(STRIP.is_multiple_of(step_width) || step_width.is_multiple_of(STRIP));
    }
    let columns = tile.strips * STRIP;
    let mut column = 0;
    // A burst of prefetches would stall, so each step takes a share and spreads it over its depth.
    let steps = columns.div_ceil(ACROSS * L::WIDTH);
    let mut shares = tile
        .upcoming
        .chunks(tile.upcoming.len().div_ceil(steps).max(1));
    let mut share = || shares.next().unwrap_or_default();
    // SAFETY: each step stays below `columns`, and the caller promises the rest.
    unsafe {
        while column + ACROSS * L::WIDTH <= columns {
            step::<L, ROWS, STRIP, ACROSS>(tile, column, share());
            column += ACROSS * L::WIDTH;
        }
        if ACROSS > 2 && column + 2 * L::WIDTH <= columns {
            step::<L, ROWS, STRIP, 2>(tile, column, share());
            column += 2 * L::WIDTH;
        }
        while ACROSS * L::WIDTH > STRIP && column < columns {
            step::<L, ROWS, STRIP, 1>(tile, column, share());
            column += L::WIDTH;
        }
    }
}

/// # Safety
/// As for [`sweep`], with `ACROSS` vectors from `column` lying inside the tile.
#[inline(always)]
#[expect(
    clippy::needless_range_loop,
    reason = "constant indices keep the sums in registers"
)]
unsafe fn step<L: Lanes, const ROWS: usize, const STRIP: usize, const ACROSS: usize>(
    tile: &mut Tile,
    column: usize,
    upcoming: &[Upcoming],
) {
    // SAFETY: `Kernel::multiply` checked that the rows, strips and sums hold every word touched
    // here, and `Lanes` promises that zeros are a sum.
    unsafe {
        let rows: [_; ROWS] = std::array::from_fn(|row| tile.rows.get_unchecked(row).as_ptr());
        let strip = tile
            .panel
            .as_ptr()
            .add(column / STRIP * tile.strip_len + column % STRIP);
        let mut weights = [strip; ACROSS];
        for vector in 0..ACROSS {
            let offset = vector * L::WIDTH;
            weights[vector] = strip.add(offset / STRIP * tile.strip_len + offset % STRIP);
        }
        let out = tile.sums.as_mut_ptr().add(column);

        let mut sums = [[std::mem::zeroed::<L::Sum>(); ACROSS]; ROWS];
        if tile.resume {
            for row in 0..ROWS {
                for vector in 0..ACROSS {
                    sums[row][vector] =
                        L::load_sum(out.add(row * tile.sums_stride + vector * L::WIDTH));
                }
            }
        }
        for row in 0..ROWS {
            // The next step will need these sums.
            prefetch_line(out.wrapping_add(row * tile.sums_stride + STRIP.max(ACROSS * L::WIDTH)));
        }
        let depth = tile.rows.get_unchecked(0).len();
        let unrolled_depth = depth - depth % UNROLL;
        let mut index = 0;
        while index < unrolled_depth {
            for run in upcoming {
                prefetch_line(run.start.wrapping_add(index.min(run.words)));
            }
            let end = unrolled_depth.min(index + CACHE_LINE_WORDS);
            while index < end {
                for offset in 0..UNROLL {
                    add_line::<L, ROWS, STRIP, ACROSS>(&mut sums, rows, weights, index + offset);
                }
                index += UNROLL;
            }
        }
        for index in index..depth {
            add_line::<L, ROWS, STRIP, ACROSS>(&mut sums, rows, weights, index);
        }
        for row in 0..ROWS {
            for vector in 0..ACROSS {
                L::store(
                    out.add(row * tile.sums_stride + vector * L::WIDTH),
                    sums[row][vector],
                );
            }
        }
    }
}

/// # Safety
/// As for [`sweep`], with word `index` of each row and line `index` of each strip valid.
#[inline(always)]
unsafe fn add_line<L: Lanes, const ROWS: usize, const STRIP: usize, const ACROSS: usize>(
    sums: &mut [[L::Sum; ACROSS]; ROWS],
    rows: [*const u32; ROWS],
    weights: [*const u32; ACROSS],
    index: usize,
) {
    // SAFETY: the caller promises the instructions and that every word read here is valid, and
    // `Lanes` that any bits are a vector.
    unsafe {
        let mut line = [L::splat(0); ACROSS];
        for vector in 0..ACROSS {
            let words = weights[vector].add(index * STRIP);
            line[vector] = words.cast::<L::Vector>().read_unaligned();
        }
        for row in 0..ROWS {
            let value = L::splat(*rows[row].add(index));
            for vector in 0..ACROSS {
                sums[row][vector] = L::multiply_add(sums[row][vector], value, line[vector]);
            }
        }
    }
}
