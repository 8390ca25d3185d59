//! NEON, which every 64-bit Arm CPU has.

use std::arch::aarch64::*;
use std::arch::asm;

use super::kernel::{Kernel, TileShape};
use super::plain;
use super::sweep::{Lanes, sweep};
use crate::kernels::simd::InstructionSet;

/// Six rows of four sums each leave 8 of the 32 registers for the operands.
const ROWS: usize = 6;
const STRIP: usize = 16;

pub const KERNEL: Kernel = Kernel {
    name: "neon",
    instructions: InstructionSet::BASELINE,
    shape: TileShape::new(ROWS, STRIP),
    gains_from_strassen: true,
    multiply_i16: sweep::<NeonIntegers, ROWS, STRIP, 2>,
    multiply_f32: sweep::<NeonFloats, ROWS, STRIP, 4>,
    interleave: plain::interleave::<STRIP>,
};

/// NEON has no multiply-add of pairs, so each half of a pair gets a sum of its own until the store.
struct NeonIntegers;

impl Lanes for NeonIntegers {
    const WIDTH: usize = 4;
    /// As whole words, a pair of values takes one load to broadcast.
    type Vector = uint32x4_t;
    type Sum = [int32x4_t; 2];

    #[inline(always)]
    unsafe fn load(words: *const u32) -> uint32x4_t {
        // SAFETY: the trait requires a valid pointer.
        unsafe { vld1q_u32(words) }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> uint32x4_t {
        // SAFETY: NEON is present.
        unsafe { vdupq_n_u32(word) }
    }

    #[inline(always)]
    unsafe fn zero() -> Self::Sum {
        // SAFETY: NEON is present.
        unsafe { [vdupq_n_s32(0); 2] }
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

    /// From the intrinsics, the compiler makes a loop that builds `a` value by value and spills the sums.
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
                // Without `pure` and `nomem`, the compiler cannot gather the loads and so run out of registers.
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

impl Lanes for NeonFloats {
    const WIDTH: usize = 4;
    type Vector = float32x4_t;
    type Sum = float32x4_t;

    #[inline(always)]
    unsafe fn load(words: *const u32) -> float32x4_t {
        // SAFETY: the trait requires a valid pointer.
        unsafe { vld1q_f32(words.cast()) }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> float32x4_t {
        // SAFETY: NEON is present.
        unsafe { vdupq_n_f32(f32::from_bits(word)) }
    }

    #[inline(always)]
    unsafe fn zero() -> float32x4_t {
        // SAFETY: NEON is present.
        unsafe { vdupq_n_f32(0.0) }
    }

    #[inline(always)]
    unsafe fn load_sum(words: *const u32) -> float32x4_t {
        // SAFETY: the trait requires a valid pointer.
        unsafe { Self::load(words) }
    }

    #[inline(always)]
    unsafe fn multiply_add(sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        // SAFETY: NEON is present.
        unsafe { vfmaq_f32(sum, a, b) }
    }

    #[inline(always)]
    unsafe fn store(words: *mut u32, sum: float32x4_t) {
        // SAFETY: the trait requires a valid pointer.
        unsafe { vst1q_f32(words.cast(), sum) }
    }
}
