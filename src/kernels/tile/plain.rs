//! Tiles in plain Rust: the portable kernel, and twins of the others.

use super::Kernel;
use super::sweep::{Lanes, sweep};

pub const PORTABLE: Kernel = shaped::<8, 1>("portable");

#[cfg(test)]
pub const TWINS: [Kernel; 3] = [
    shaped::<16, 4>("avx512 twin"),
    shaped::<8, 2>("avx2 and avx-vnni twin"),
    shaped::<4, 2>("neon twin"),
];

const fn shaped<const WIDTH: usize, const ACROSS: usize>(name: &'static str) -> Kernel {
    Kernel {
        name,
        i16: sweep::<Plain<WIDTH, true>, ACROSS>,
        f32: sweep::<Plain<WIDTH, false>, ACROSS>,
    }
}

struct Plain<const WIDTH: usize, const INTEGER: bool>;

impl<const WIDTH: usize, const INTEGER: bool> Lanes for Plain<WIDTH, INTEGER> {
    const WIDTH: usize = WIDTH;
    type Vector = [u32; WIDTH];
    type Sum = [u32; WIDTH];

    #[inline(always)]
    unsafe fn load(words: *const u32) -> Self::Vector {
        // SAFETY: the trait requires a valid pointer.
        unsafe { words.cast::<Self::Vector>().read() }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self::Vector {
        [word; WIDTH]
    }

    #[inline(always)]
    unsafe fn zero() -> Self::Sum {
        [0; WIDTH]
    }

    #[inline(always)]
    unsafe fn load_sum(words: *const u32) -> Self::Sum {
        // SAFETY: the trait requires a valid pointer.
        unsafe { Self::load(words) }
    }

    #[inline(always)]
    unsafe fn multiply_add(mut sum: Self::Sum, a: Self::Vector, b: Self::Vector) -> Self::Sum {
        for ((sum, a), b) in sum.iter_mut().zip(a).zip(b) {
            *sum = if INTEGER {
                let product =
                    |shift: u32| i32::from((a >> shift) as i16) * i32::from((b >> shift) as i16);
                sum.wrapping_add_signed(product(0).wrapping_add(product(16)))
            } else {
                (f32::from_bits(*sum) + f32::from_bits(a) * f32::from_bits(b)).to_bits()
            };
        }
        sum
    }

    #[inline(always)]
    unsafe fn store(words: *mut u32, sum: Self::Sum) {
        // SAFETY: the trait requires a valid pointer.
        unsafe { words.cast::<Self::Sum>().write(sum) }
    }
}
