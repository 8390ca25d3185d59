//! AVX2, AVX-VNNI and AVX-512.

use std::arch::x86_64::*;

use super::sweep::{Lanes, sweep};
use super::{Kernel, STRIP, Tile};

pub fn available() -> impl Iterator<Item = Kernel> {
    let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    let avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
    let (vnni, wide_vnni) = (
        is_x86_feature_detected!("avxvnni"),
        is_x86_feature_detected!("avx512vnni"),
    );
    [
        (
            avx512 && wide_vnni,
            Kernel {
                name: "avx512-vnni",
                i16: avx512_vnni::run,
                f32: avx512_f32::run,
            },
        ),
        (
            avx512,
            Kernel {
                name: "avx512",
                i16: avx512_i16::run,
                f32: avx512_f32::run,
            },
        ),
        (
            avx2 && vnni,
            Kernel {
                name: "avx-vnni",
                i16: avx_vnni::run,
                f32: avx2_f32::run,
            },
        ),
        (
            avx2,
            Kernel {
                name: "avx2",
                i16: avx2_i16::run,
                f32: avx2_f32::run,
            },
        ),
    ]
    .into_iter()
    .filter_map(|(supported, kernel)| supported.then_some(kernel))
}

/// Declares a module whose `run` sweeps a tile `$across` vectors at a time.
macro_rules! routine {
    ($name:ident, $features:literal, $across:literal x $vector:ty, |$sum:ident, $a:ident, $b:ident| $step:expr) => {
        mod $name {
            use super::*;

            const WIDTH: usize = size_of::<$vector>() / size_of::<u32>();

            struct Vectors;

            impl Lanes for Vectors {
                const WIDTH: usize = WIDTH;
                type Vector = $vector;
                type Sum = $vector;

                #[inline(always)]
                unsafe fn load(words: *const u32) -> $vector {
                    // SAFETY: the trait requires a valid pointer.
                    unsafe { words.cast::<$vector>().read_unaligned() }
                }

                #[inline(always)]
                unsafe fn splat(word: u32) -> $vector {
                    // SAFETY: any bits are a valid vector.
                    unsafe { std::mem::transmute::<[u32; WIDTH], $vector>([word; WIDTH]) }
                }

                #[inline(always)]
                unsafe fn zero() -> $vector {
                    // SAFETY: the trait requires the instructions.
                    unsafe { Self::splat(0) }
                }

                #[inline(always)]
                unsafe fn load_sum(words: *const u32) -> $vector {
                    // SAFETY: the trait requires a valid pointer.
                    unsafe { Self::load(words) }
                }

                #[inline(always)]
                unsafe fn multiply_add($sum: $vector, $a: $vector, $b: $vector) -> $vector {
                    // SAFETY: the trait requires the instructions.
                    unsafe { $step }
                }

                #[inline(always)]
                unsafe fn store(words: *mut u32, sum: $vector) {
                    // SAFETY: the trait requires a valid pointer.
                    unsafe { words.cast::<$vector>().write_unaligned(sum) }
                }
            }

            #[target_feature(enable = $features)]
            pub(super) unsafe fn run(tile: &mut Tile) {
                // SAFETY: a `Routine` has the same requirements.
                unsafe { sweep::<Vectors, $across>(tile) }
            }
        }
    };
}

routine!(avx2_i16, "avx2", 2 x __m256i, |sum, a, b| _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)));
routine!(avx_vnni, "avx2,avxvnni", 2 x __m256i, |sum, a, b| _mm256_dpwssd_avx_epi32(sum, a, b));
routine!(avx2_f32, "avx2,fma", 2 x __m256, |sum, a, b| _mm256_fmadd_ps(a, b, sum));
routine!(avx512_i16, "avx512f,avx512bw", 4 x __m512i, |sum, a, b| _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)));
routine!(avx512_vnni, "avx512f,avx512vnni", 4 x __m512i, |sum, a, b| _mm512_dpwssd_epi32(sum, a, b));
routine!(avx512_f32, "avx512f", 4 x __m512, |sum, a, b| _mm512_fmadd_ps(a, b, sum));

/// Transposes [`STRIP`] rows into `strip`, eight words of eight rows at a time.
#[target_feature(enable = "avx2")]
pub fn interleave(rows: &[u32], stride: usize, strip: &mut [u32]) {
    for (group, lines) in strip
        .as_chunks_mut::<{ 8 * STRIP }>()
        .0
        .iter_mut()
        .enumerate()
    {
        for first_row in [0, 8] {
            let block = &rows[first_row * stride + group * 8..][..7 * stride + 8];
            for half in [0, 4] {
                // Loading by halves does the step that crosses the vector's middle.
                let mut v = [_mm256_setzero_si256(); 4];
                for (row, vector) in v.iter_mut().enumerate() {
                    // SAFETY: both loads end within `block`, at word 7 * stride + 8 at most.
                    *vector = unsafe {
                        let low = block.as_ptr().add(row * stride + half);
                        _mm256_loadu2_m128i(low.add(4 * stride).cast(), low.cast())
                    };
                }
                let (a, b) = (
                    _mm256_unpacklo_epi32(v[0], v[1]),
                    _mm256_unpacklo_epi32(v[2], v[3]),
                );
                let (c, d) = (
                    _mm256_unpackhi_epi32(v[0], v[1]),
                    _mm256_unpackhi_epi32(v[2], v[3]),
                );
                let columns = [
                    _mm256_unpacklo_epi64(a, b),
                    _mm256_unpackhi_epi64(a, b),
                    _mm256_unpacklo_epi64(c, d),
                    _mm256_unpackhi_epi64(c, d),
                ];
                for (index, column) in columns.into_iter().enumerate() {
                    let words: [u32; 8] = bytemuck::cast(column);
                    lines[(half + index) * STRIP + first_row..][..8].copy_from_slice(&words);
                }
            }
        }
    }
}
