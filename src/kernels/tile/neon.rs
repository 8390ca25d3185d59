//! NEON, which every 64-bit Arm CPU has, and its dot products of bytes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::plain;
use super::sweep::{Lanes, sweep};
use super::{ByteProduct, Kernel, Tile};
use crate::kernels::simd::InstructionSet;

/// Six rows of four sums each leave 8 of the 32 registers for the operands.
const ROWS: usize = 6;
const STRIP: usize = 16;

pub const KERNEL: Kernel = Kernel {
    name: "neon",
    instructions: InstructionSet::BASELINE,
    tile_rows: ROWS,
    strip_width: STRIP,
    gains_from_strassen: true,
    bytes: ByteProduct::Widened,
    multiply_i8: sweep::<NeonBytes<false>, ROWS, STRIP, 2>,
    multiply_i16: sweep::<NeonIntegers, ROWS, STRIP, 2>,
    multiply_f32: sweep::<NeonFloats, ROWS, STRIP, 4>,
    interleave: plain::interleave::<STRIP>,
};

pub fn dotprod() -> Option<Kernel> {
    is_aarch64_feature_detected!("dotprod").then_some(Kernel {
        name: "dotprod",
        bytes: ByteProduct::Signed,
        multiply_i8: multiply_with_sdot,
        ..KERNEL
    })
}

#[target_feature(enable = "neon,dotprod")]
unsafe fn multiply_with_sdot(tile: &mut Tile) {
    // SAFETY: a `TileRoutine` has the same requirements.
    unsafe { sweep::<NeonBytes<true>, ROWS, STRIP, 4>(tile) }
}

/// In assembly, because the instruction has no stable intrinsic.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction is among the function's features, and touches only registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sum,
            in(vreg) a,
            in(vreg) b,
            options(nostack, preserves_flags),
        );
    }
    sum
}

struct NeonBytes<const HAS_SDOT: bool>;

// SAFETY: vectors and sums are plain numbers, with zero as all zeros.
unsafe impl<const HAS_SDOT: bool> Lanes for NeonBytes<HAS_SDOT> {
    type Vector = int8x16_t;
    type Sum = int32x4_t;

    #[inline(always)]
    unsafe fn splat(word: u32) -> int8x16_t {
        // SAFETY: NEON is present.
        unsafe { vreinterpretq_s8_u32(vdupq_n_u32(word)) }
    }

    #[inline(always)]
    unsafe fn multiply_add(sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
        // SAFETY: the trait requires the instructions.
        unsafe {
            if HAS_SDOT {
                return sdot(sum, a, b);
            }
            // Two products of values within ±127 fit in 16 bits together.
            let low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
            vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(a, b)))
        }
    }
}

/// NEON has no multiply-add of pairs, so each half of a pair gets a sum of its own until the store.
struct NeonIntegers;

// SAFETY: vectors and sums are plain numbers, with zero as all zeros.
unsafe impl Lanes for NeonIntegers {
    /// Whole words, so that one load broadcasts a pair of values.
    type Vector = uint32x4_t;
    type Sum = [int32x4_t; 2];

    #[inline(always)]
    unsafe fn splat(word: u32) -> uint32x4_t {
        // SAFETY: NEON is present.
        unsafe { vdupq_n_u32(word) }
    }

    #[inline(always)]
    unsafe fn load_sum(words: *const u32) -> Self::Sum {
        // SAFETY: the trait requires a valid pointer.
        unsafe {
            let sums = vld1q_s32(words.cast());
            let zero = vdupq_n_s32(0);
            [vzip1q_s32(sums, zero), vzip2q_s32(sums, zero)]
        }
    }

    /// In assembly, because with intrinsics the compiler builds `a` value by value and spills the sums.
    #[inline(always)]
    unsafe fn multiply_add(sum: Self::Sum, a: uint32x4_t, b: uint32x4_t) -> Self::Sum {
        let [mut low, mut high] = sum;
        // SAFETY: NEON is present, and the instructions touch only registers.
        unsafe {
            asm!(
                "smlal {low:v}.4s, {a:v}.4h, {b:v}.4h",
                "smlal2 {high:v}.4s, {a:v}.8h, {b:v}.8h",
                low = inout(vreg) low,
                high = inout(vreg) high,
                a = in(vreg) a,
                b = in(vreg) b,
                // With `pure` and `nomem`, the compiler would hoist the loads and run out of registers.
                options(nostack, preserves_flags),
            );
        }
        [low, high]
    }

    #[inline(always)]
    unsafe fn store(words: *mut u32, [low, high]: Self::Sum) {
        // SAFETY: the trait requires a valid pointer.
        unsafe { vst1q_s32(words.cast(), vpaddq_s32(low, high)) }
    }
}

pub(super) struct NeonFloats;

// SAFETY: vectors and sums are plain numbers, with zero as all zeros.
unsafe impl Lanes for NeonFloats {
    type Vector = float32x4_t;
    type Sum = float32x4_t;

    #[inline(always)]
    unsafe fn splat(word: u32) -> float32x4_t {
        // SAFETY: NEON is present.
        unsafe { vdupq_n_f32(f32::from_bits(word)) }
    }

    #[inline(always)]
    unsafe fn multiply_add(sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        // SAFETY: NEON is present.
        unsafe { vfmaq_f32(sum, a, b) }
    }
}
