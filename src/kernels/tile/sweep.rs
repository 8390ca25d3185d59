//! The inner loop, written once for any kind of vector.

use super::{STRIP, TILE_ROWS, Tile};
use crate::kernels::simd::prefetch_line;

/// With more, the compiler spills the sums.
const UNROLL: usize = 2;

/// One instruction set's operations on [`Self::WIDTH`] words.
///
/// # Safety
/// Every method requires that instruction set, and that its pointer be valid for the words it moves.
pub trait Lanes {
    /// Divides [`STRIP`].
    const WIDTH: usize;
    type Vector: Copy;
    type Sum: Copy;

    unsafe fn load(words: *const u32) -> Self::Vector;
    unsafe fn splat(word: u32) -> Self::Vector;
    unsafe fn zero() -> Self::Sum;
    unsafe fn load_sum(words: *const u32) -> Self::Sum;
    unsafe fn multiply_add(sum: Self::Sum, a: Self::Vector, b: Self::Vector) -> Self::Sum;
    unsafe fn store(words: *mut u32, sum: Self::Sum);
}

/// Covers the tile in steps of `ACROSS` vectors, and what is left in narrower ones.
///
/// # Safety
/// The CPU must have the instructions of `L`, and the tile's sizes must have been checked.
#[inline(always)]
pub unsafe fn sweep<L: Lanes, const ACROSS: usize>(tile: &mut Tile) {
    let (mut column, columns) = (0, tile.strips * STRIP);
    // SAFETY: each step stays below `columns`; the rest is the caller's promise.
    unsafe {
        while column + ACROSS * L::WIDTH <= columns {
            step::<L, ACROSS>(tile, column);
            column += ACROSS * L::WIDTH;
        }
        if ACROSS > 2 && column + 2 * L::WIDTH <= columns {
            step::<L, 2>(tile, column);
            column += 2 * L::WIDTH;
        }
        while ACROSS * L::WIDTH > STRIP && column < columns {
            step::<L, 1>(tile, column);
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
unsafe fn step<L: Lanes, const ACROSS: usize>(tile: &mut Tile, column: usize) {
    // SAFETY: `Kernel::multiply` checked that the rows, strips and sums hold every word touched here.
    unsafe {
        let rows = tile.rows.map(<[u32]>::as_ptr);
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

        let mut sums = [[L::zero(); ACROSS]; TILE_ROWS];
        if tile.resume {
            for row in 0..TILE_ROWS {
                for vector in 0..ACROSS {
                    sums[row][vector] =
                        L::load_sum(out.add(row * tile.sums_stride + vector * L::WIDTH));
                }
            }
        }
        for row in 0..TILE_ROWS {
            // The next step's sums.
            prefetch_line(out.wrapping_add(row * tile.sums_stride + STRIP.max(ACROSS * L::WIDTH)));
        }
        // Each step fetches its share of the upcoming rows, a few words at a time.
        let share = const { (ACROSS * L::WIDTH).div_ceil(STRIP) };
        let upcoming: [_; ACROSS] = std::array::from_fn(|row| {
            tile.upcoming[(column / STRIP + row).min(TILE_ROWS - 1)].as_ptr()
        });
        let (depth, mut index) = (tile.rows[0].len(), 0);
        while index + UNROLL <= depth {
            upcoming[..share]
                .iter()
                .for_each(|row| prefetch_line(row.wrapping_add(index)));
            for offset in 0..UNROLL {
                add_line::<L, ACROSS>(&mut sums, rows, weights, index + offset);
            }
            index += UNROLL;
        }
        for index in index..depth {
            add_line::<L, ACROSS>(&mut sums, rows, weights, index);
        }
        for row in 0..TILE_ROWS {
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
unsafe fn add_line<L: Lanes, const ACROSS: usize>(
    sums: &mut [[L::Sum; ACROSS]; TILE_ROWS],
    rows: [*const u32; TILE_ROWS],
    weights: [*const u32; ACROSS],
    index: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut line = [L::splat(0); ACROSS];
        for vector in 0..ACROSS {
            line[vector] = L::load(weights[vector].add(index * STRIP));
        }
        for row in 0..TILE_ROWS {
            let value = L::splat(*rows[row].add(index));
            for vector in 0..ACROSS {
                sums[row][vector] = L::multiply_add(sums[row][vector], value, line[vector]);
            }
        }
    }
}
