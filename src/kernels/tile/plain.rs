//! Tiles in plain Rust: the portable kernel, and twins of the others.

use super::sweep::{Lanes, sweep};
use super::{ByteProduct, Kernel};
use crate::kernels::simd::InstructionSet;

pub const PORTABLE: Kernel = shaped::<6, 16, 8, 1>("portable");

/// The shapes of the other kernels, so that any CPU can test the code around them.
#[cfg(test)]
pub const TWINS: [Kernel; 4] = [
    shaped::<6, 16, 16, 4>("avx512 twin"),
    shaped::<6, 16, 8, 2>("avx2 and avx-vnni twin"),
    shaped::<6, 16, 4, 2>("neon twin"),
    shaped::<12, 16, 4, 2>("i8mm twin"),
];

/// Shapes that no real kernel has, to test that nothing outside a kernel assumes one.
#[cfg(test)]
pub const OTHER_SHAPES: [Kernel; 2] = [
    shaped::<5, 8, 4, 4>("5 x 8 twin"),
    shaped::<16, 32, 16, 1>("16 x 32 twin"),
];

/// A kernel with tiles of `ROWS` rows and strips of `STRIP` columns, which it covers in steps of
/// `ACROSS` vectors of `WIDTH` words.
const fn shaped<const ROWS: usize, const STRIP: usize, const WIDTH: usize, const ACROSS: usize>(
    name: &'static str,
) -> Kernel {
    Kernel {
        name,
        instructions: InstructionSet::BASELINE,
        tile_rows: ROWS,
        strip_width: STRIP,
        gains_from_strassen: true,
        bytes: ByteProduct::Widened,
        multiply_i8: sweep::<PlainLanes<WIDTH, 8>, ROWS, STRIP, ACROSS>,
        multiply_i16: sweep::<PlainLanes<WIDTH, 16>, ROWS, STRIP, ACROSS>,
        multiply_f32: sweep::<PlainLanes<WIDTH, 32>, ROWS, STRIP, ACROSS>,
        interleave: interleave::<STRIP>,
    }
}

/// Transposes `STRIP` rows into `strip`, one word at a time.
pub fn interleave<const STRIP: usize>(rows: &[u32], stride: usize, strip: &mut [u32]) {
    let (lines, _) = strip.as_chunks_mut::<STRIP>();
    for (index, line) in lines.iter_mut().enumerate() {
        *line = std::array::from_fn(|row| rows[row * stride + index]);
    }
}

/// Values of 8 or 16 `BITS` are integers, and those of 32 are floats.
struct PlainLanes<const WIDTH: usize, const BITS: u32>;

// SAFETY: vectors and sums are plain numbers, with zero as all zeros.
unsafe impl<const WIDTH: usize, const BITS: u32> Lanes for PlainLanes<WIDTH, BITS> {
    type Vector = [u32; WIDTH];
    type Sum = [u32; WIDTH];

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self::Vector {
        [word; WIDTH]
    }

    #[inline(always)]
    unsafe fn multiply_add(mut sum: Self::Sum, a: Self::Vector, b: Self::Vector) -> Self::Sum {
        for ((sum, a), b) in sum.iter_mut().zip(a).zip(b) {
            *sum = if BITS == 8 {
                let product =
                    |shift: u32| i32::from((a >> shift) as i8) * i32::from((b >> shift) as i8);
                sum.wrapping_add_signed(product(0) + product(8) + product(16) + product(24))
            } else if BITS == 16 {
                let product =
                    |shift: u32| i32::from((a >> shift) as i16) * i32::from((b >> shift) as i16);
                sum.wrapping_add_signed(product(0).wrapping_add(product(16)))
            } else {
                (f32::from_bits(*sum) + f32::from_bits(a) * f32::from_bits(b)).to_bits()
            };
        }
        sum
    }
}
