//! The Hadamard transform of a row, in blocks of 256 or of the largest power of two that divides its length.
//!
//! Stage after stage, each two values that lie 1, 2, 4, ... apart are replaced by their sum and their difference.
//! Every instruction set takes the stages in that order, and so gives the same bits. The vectors are written out,
//! because the compiler turns plain loops over lanes into gathers.

use super::simd::InstructionSet;

pub const LEAST_BLOCK: usize = 32;
const MOST_BLOCK: usize = 256;

/// The values that are transformed together, by which a product of two transformed rows is too large.
pub fn block_len(width: usize) -> usize {
    MOST_BLOCK.min(1 << width.trailing_zeros())
}

/// Transforms a row of whole blocks, and returns its largest magnitude.
pub fn transform(instructions: InstructionSet, values: &mut [f32]) -> f32 {
    assert!(values.len().is_multiple_of(LEAST_BLOCK));
    #[cfg(target_arch = "x86_64")]
    if instructions != InstructionSet::BASELINE {
        // SAFETY: a wide set has AVX-512, and any but the baseline has AVX2.
        return unsafe {
            match instructions.is_wide() {
                true => x86::with_avx512(values),
                false => x86::with_avx2(values),
            }
        };
    }
    #[cfg(target_arch = "aarch64")]
    type Baseline = std::arch::aarch64::float32x4_t;
    #[cfg(not(target_arch = "aarch64"))]
    type Baseline = f32;
    let _ = instructions;
    // SAFETY: every CPU of the target has these instructions.
    unsafe { transform_in::<Baseline>(values) }
}

/// Some `f32` lanes and nothing else. Every method requires the vector's instruction set.
trait Vector: Copy {
    /// The stages whose pairs lie within one vector.
    unsafe fn mix_lanes(self) -> Self;
    unsafe fn sum_and_difference(self, other: Self) -> [Self; 2];
    /// The larger of `self` and the magnitude of `other`, lane by lane.
    unsafe fn peak(self, other: Self) -> Self;
}

/// Each pass takes two stages, so that four vectors stay in registers.
///
/// # Safety
/// The CPU must have the instructions of `V`.
#[inline(always)]
unsafe fn transform_in<V: Vector>(values: &mut [f32]) -> f32 {
    let lanes = size_of::<V>() / size_of::<f32>();
    let (count, block) = (values.len() / lanes, block_len(values.len()) / lanes);
    let vectors = values.as_mut_ptr().cast::<V>();
    // SAFETY: the caller promises the instructions. The row is whole blocks of two vectors or more, and each
    // index stays within a block, since `apart` times the group's size divides the block's length.
    unsafe {
        let load = |index: usize| vectors.add(index).read_unaligned();
        let store = |index: usize, vector: V| vectors.add(index).write_unaligned(vector);
        let mut apart = 1;
        if block.ilog2() % 2 == 1 {
            for at in (0..count).step_by(2) {
                let [a, b] = load(at)
                    .mix_lanes()
                    .sum_and_difference(load(at + 1).mix_lanes());
                store(at, a);
                store(at + 1, b);
            }
            apart = 2;
        }
        while apart < block {
            for group in 0..count / 4 {
                let at = (group & !(apart - 1)) * 4 + (group & (apart - 1));
                let mut four = [
                    load(at),
                    load(at + apart),
                    load(at + 2 * apart),
                    load(at + 3 * apart),
                ];
                if apart == 1 {
                    four = [
                        four[0].mix_lanes(),
                        four[1].mix_lanes(),
                        four[2].mix_lanes(),
                        four[3].mix_lanes(),
                    ];
                }
                let [a, b] = four[0].sum_and_difference(four[1]);
                let [c, d] = four[2].sum_and_difference(four[3]);
                let [a, c] = a.sum_and_difference(c);
                let [b, d] = b.sum_and_difference(d);
                for (place, vector) in [a, b, c, d].into_iter().enumerate() {
                    store(at + place * apart, vector);
                }
            }
            apart *= 4;
        }
        let mut peaks = [std::mem::zeroed::<V>(); 2];
        for at in (0..count).step_by(2) {
            peaks = [peaks[0].peak(load(at)), peaks[1].peak(load(at + 1))];
        }
        // The bits of magnitudes have their order, and whole numbers reduce in parallel.
        let peak = peaks[0].peak(peaks[1]);
        let bits = std::slice::from_raw_parts((&raw const peak).cast::<u32>(), lanes);
        f32::from_bits(bits.iter().copied().fold(0, u32::max))
    }
}

impl Vector for f32 {
    unsafe fn mix_lanes(self) -> Self {
        self
    }

    unsafe fn sum_and_difference(self, other: Self) -> [Self; 2] {
        [self + other, self - other]
    }

    unsafe fn peak(self, other: Self) -> Self {
        self.max(other.abs())
    }
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    impl super::Vector for float32x4_t {
        #[inline(always)]
        unsafe fn mix_lanes(self) -> Self {
            let [odd, high] = bytemuck::cast([[1.0_f32, -1.0, 1.0, -1.0], [1.0, 1.0, -1.0, -1.0]]);
            // SAFETY: NEON is present.
            unsafe {
                let x = vfmaq_f32(vrev64q_f32(self), self, odd);
                vfmaq_f32(vextq_f32::<2>(x, x), x, high)
            }
        }

        #[inline(always)]
        unsafe fn sum_and_difference(self, other: Self) -> [Self; 2] {
            // SAFETY: NEON is present.
            unsafe { [vaddq_f32(self, other), vsubq_f32(self, other)] }
        }

        #[inline(always)]
        unsafe fn peak(self, other: Self) -> Self {
            // SAFETY: NEON is present.
            unsafe { vmaxq_f32(self, vabsq_f32(other)) }
        }
    }
}

/// In a stage within a vector, each lane adds its partner to itself, or subtracts itself from its partner.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Vector, transform_in};

    #[target_feature(enable = "avx2")]
    pub fn with_avx2(values: &mut [f32]) -> f32 {
        // SAFETY: this function has the instructions.
        unsafe { transform_in::<__m256>(values) }
    }

    #[target_feature(enable = "avx512f")]
    pub fn with_avx512(values: &mut [f32]) -> f32 {
        // SAFETY: this function has the instructions.
        unsafe { transform_in::<__m512>(values) }
    }

    /// 1 for the first lane of each pair, and -1 for the second.
    #[inline(always)]
    fn signs<V: Vector, const LANES: usize>(apart: usize) -> V {
        const { assert!(size_of::<V>() == LANES * size_of::<f32>()) };
        let signs: [f32; LANES] =
            std::array::from_fn(|lane| if lane & apart == 0 { 1.0 } else { -1.0 });
        // SAFETY: the vector is this many `f32` lanes.
        unsafe { std::mem::transmute_copy(&signs) }
    }

    impl Vector for __m256 {
        #[inline(always)]
        unsafe fn mix_lanes(self) -> Self {
            // SAFETY: the trait requires the instructions.
            unsafe {
                let x = _mm256_add_ps(
                    _mm256_permute_ps::<0xB1>(self),
                    _mm256_mul_ps(self, signs::<_, 8>(1)),
                );
                let x = _mm256_add_ps(
                    _mm256_permute_ps::<0x4E>(x),
                    _mm256_mul_ps(x, signs::<_, 8>(2)),
                );
                _mm256_add_ps(
                    _mm256_permute2f128_ps::<1>(x, x),
                    _mm256_mul_ps(x, signs::<_, 8>(4)),
                )
            }
        }

        #[inline(always)]
        unsafe fn sum_and_difference(self, other: Self) -> [Self; 2] {
            // SAFETY: the trait requires the instructions.
            unsafe { [_mm256_add_ps(self, other), _mm256_sub_ps(self, other)] }
        }

        #[inline(always)]
        unsafe fn peak(self, other: Self) -> Self {
            // SAFETY: the trait requires the instructions.
            unsafe { _mm256_max_ps(self, _mm256_andnot_ps(_mm256_set1_ps(-0.0), other)) }
        }
    }

    impl Vector for __m512 {
        #[inline(always)]
        unsafe fn mix_lanes(self) -> Self {
            // SAFETY: the trait requires the instructions.
            unsafe {
                let x = _mm512_fmadd_ps(self, signs::<_, 16>(1), _mm512_permute_ps::<0xB1>(self));
                let x = _mm512_fmadd_ps(x, signs::<_, 16>(2), _mm512_permute_ps::<0x4E>(x));
                let x = _mm512_fmadd_ps(x, signs::<_, 16>(4), _mm512_shuffle_f32x4::<0xB1>(x, x));
                _mm512_fmadd_ps(x, signs::<_, 16>(8), _mm512_shuffle_f32x4::<0x4E>(x, x))
            }
        }

        #[inline(always)]
        unsafe fn sum_and_difference(self, other: Self) -> [Self; 2] {
            // SAFETY: the trait requires the instructions.
            unsafe { [_mm512_add_ps(self, other), _mm512_sub_ps(self, other)] }
        }

        #[inline(always)]
        unsafe fn peak(self, other: Self) -> Self {
            // SAFETY: the trait requires the instructions.
            unsafe { _mm512_max_ps(self, _mm512_abs_ps(other)) }
        }
    }
}
