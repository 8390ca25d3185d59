//! AVX2, AVX-VNNI and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::sweep::{Lanes, sweep};
use super::{ByteProduct, Kernel, Tile, TileRoutine};
use crate::kernels::simd::InstructionSet;

/// Six rows of two sums each leave 4 of AVX2's 16 registers for the operands.
const ROWS: usize = 6;
/// A line of a strip is one cache line.
const STRIP: usize = 16;

/// The kernels that this CPU can run, the fastest first.
pub fn available() -> Vec<Kernel> {
    let mut kernels = vec![];
    if let Some(avx512) = InstructionSet::avx512() {
        if is_x86_feature_detected!("avx512vnni") {
            kernels.push(Kernel {
                // It multiplies so fast that Strassen's scheme was measured to slow it down.
                gains_from_strassen: false,
                bytes: ByteProduct::UnsignedWeights,
                ..kernel(
                    "avx512-vnni",
                    avx512,
                    [avx512_vnni_i8::run, avx512_vnni::run, avx512_f32::run],
                )
            });
        }
        kernels.push(kernel(
            "avx512",
            avx512,
            [avx512_i8::run, avx512_i16::run, avx512_f32::run],
        ));
    }
    if let Some(avx2) = InstructionSet::avx2()
        && is_x86_feature_detected!("fma")
    {
        if is_x86_feature_detected!("avxvnni") {
            kernels.push(Kernel {
                bytes: ByteProduct::UnsignedWeights,
                ..kernel(
                    "avx-vnni",
                    avx2,
                    [avx_vnni_i8::run, avx_vnni::run, avx2_f32::run],
                )
            });
        }
        kernels.push(kernel(
            "avx2",
            avx2,
            [avx2_i8::run, avx2_i16::run, avx2_f32::run],
        ));
    }
    kernels
}

/// The CPU must have the routines' instructions, and AVX2 for the packing that all of them share.
fn kernel(
    name: &'static str,
    instructions: InstructionSet,
    [multiply_i8, multiply_i16, multiply_f32]: [TileRoutine; 3],
) -> Kernel {
    Kernel {
        name,
        instructions,
        tile_rows: ROWS,
        strip_width: STRIP,
        gains_from_strassen: true,
        bytes: ByteProduct::Widened,
        multiply_i8,
        multiply_i16,
        multiply_f32,
        interleave,
    }
}

/// Declares a module whose `run` sweeps a tile `$across` vectors at a time.
macro_rules! routine {
    ($name:ident, $features:literal, $across:literal x $vector:ty, |$sum:ident, $a:ident, $b:ident| $step:expr) => {
        mod $name {
            use super::*;

            const WIDTH: usize = size_of::<$vector>() / size_of::<u32>();

            struct Vectors;

            // SAFETY: vectors and sums are plain numbers, with zero as all zeros.
            unsafe impl Lanes for Vectors {
                type Vector = $vector;
                type Sum = $vector;

                #[inline(always)]
                unsafe fn splat(word: u32) -> $vector {
                    // SAFETY: any bits are a valid vector.
                    unsafe { std::mem::transmute::<[u32; WIDTH], $vector>([word; WIDTH]) }
                }

                #[inline(always)]
                unsafe fn multiply_add($sum: $vector, $a: $vector, $b: $vector) -> $vector {
                    // SAFETY: the trait requires the instructions.
                    unsafe { $step }
                }
            }

            #[target_feature(enable = $features)]
            pub(super) unsafe fn run(tile: &mut Tile) {
                // SAFETY: a `TileRoutine` has the same requirements.
                unsafe { sweep::<Vectors, ROWS, STRIP, $across>(tile) }
            }
        }
    };
}

routine!(avx_vnni_i8, "avx2,avxvnni", 2 x __m256i, |sum, a, b| add_quads_256(sum, b, a));
routine!(avx512_vnni_i8, "avx512f,avx512vnni", 4 x __m512i, |sum, a, b| add_quads_512(sum, b, a));
// These widen the even and the odd bytes to 16 bits.
routine!(avx2_i8, "avx2", 1 x __m256i, |sum, a, b| {
    let odd = _mm256_madd_epi16(_mm256_srai_epi16::<8>(a), _mm256_srai_epi16::<8>(b));
    let (a, b) = (_mm256_slli_epi16::<8>(a), _mm256_slli_epi16::<8>(b));
    let even = _mm256_madd_epi16(_mm256_srai_epi16::<8>(a), _mm256_srai_epi16::<8>(b));
    _mm256_add_epi32(sum, _mm256_add_epi32(even, odd))
});
routine!(avx512_i8, "avx512f,avx512bw", 2 x __m512i, |sum, a, b| {
    let odd = _mm512_madd_epi16(_mm512_srai_epi16::<8>(a), _mm512_srai_epi16::<8>(b));
    let (a, b) = (_mm512_slli_epi16::<8>(a), _mm512_slli_epi16::<8>(b));
    let even = _mm512_madd_epi16(_mm512_srai_epi16::<8>(a), _mm512_srai_epi16::<8>(b));
    _mm512_add_epi32(sum, _mm512_add_epi32(even, odd))
});
routine!(avx2_i16, "avx2", 2 x __m256i, |sum, a, b| _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)));
routine!(avx_vnni, "avx2,avxvnni", 2 x __m256i, |sum, a, b| add_pairs_256(sum, a, b));
routine!(avx2_f32, "avx2,fma", 2 x __m256, |sum, a, b| _mm256_fmadd_ps(a, b, sum));
routine!(avx512_i16, "avx512f,avx512bw", 4 x __m512i, |sum, a, b| _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)));
routine!(avx512_vnni, "avx512f,avx512vnni", 4 x __m512i, |sum, a, b| add_pairs_512(sum, a, b));
routine!(avx512_f32, "avx512f", 4 x __m512, |sum, a, b| _mm512_fmadd_ps(a, b, sum));

/// Wraps a dot product in assembly, because the compiler may split its intrinsic into two instructions.
macro_rules! dot_product {
    ($name:ident, $features:literal, $vector:ty, $class:ident, $instruction:literal) => {
        #[inline]
        #[target_feature(enable = $features)]
        fn $name(mut sum: $vector, a: $vector, b: $vector) -> $vector {
            // SAFETY: the instruction is among the function's features, and touches only registers.
            unsafe {
                asm!(
                    $instruction,
                    inout($class) sum,
                    in($class) a,
                    in($class) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sum
        }
    };
}

dot_product!(
    add_pairs_256,
    "avx2,avxvnni",
    __m256i,
    ymm_reg,
    "{{vex}} vpdpwssd {}, {}, {}"
);
dot_product!(
    add_pairs_512,
    "avx512f,avx512vnni",
    __m512i,
    zmm_reg,
    "vpdpwssd {}, {}, {}"
);

dot_product!(
    add_quads_256,
    "avx2,avxvnni",
    __m256i,
    ymm_reg,
    "{{vex}} vpdpbusd {}, {}, {}"
);
dot_product!(
    add_quads_512,
    "avx512f,avx512vnni",
    __m512i,
    zmm_reg,
    "vpdpbusd {}, {}, {}"
);

/// Transposes [`STRIP`] rows into `strip`, eight words of eight rows at a time.
#[target_feature(enable = "avx2")]
fn interleave(rows: &[u32], stride: usize, strip: &mut [u32]) {
    let (groups, _) = strip.as_chunks_mut::<{ 8 * STRIP }>();
    for (group, lines) in groups.iter_mut().enumerate() {
        for first_row in [0, 8] {
            let block = &rows[first_row * stride + group * 8..][..7 * stride + 8];
            for half in [0, 4] {
                // Loading two 128-bit halves saves the shuffles across the vector's middle.
                let mut vectors = [_mm256_setzero_si256(); 4];
                for (row, vector) in vectors.iter_mut().enumerate() {
                    // SAFETY: both loads end within `block`, at word 7 * stride + 8 at most.
                    *vector = unsafe {
                        let low = block.as_ptr().add(row * stride + half);
                        _mm256_loadu2_m128i(low.add(4 * stride).cast(), low.cast())
                    };
                }
                for (index, column) in transpose_halves(vectors).into_iter().enumerate() {
                    let words: [u32; 8] = bytemuck::cast(column);
                    lines[(half + index) * STRIP + first_row..][..8].copy_from_slice(&words);
                }
            }
        }
    }
}

/// Transposes the 4 x 4 words in the vectors' low halves, and likewise those in the high halves.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_halves([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let front_ab = _mm256_unpacklo_epi32(a, b);
    let front_cd = _mm256_unpacklo_epi32(c, d);
    let back_ab = _mm256_unpackhi_epi32(a, b);
    let back_cd = _mm256_unpackhi_epi32(c, d);
    [
        _mm256_unpacklo_epi64(front_ab, front_cd),
        _mm256_unpackhi_epi64(front_ab, front_cd),
        _mm256_unpacklo_epi64(back_ab, back_cd),
        _mm256_unpackhi_epi64(back_ab, back_cd),
    ]
}
