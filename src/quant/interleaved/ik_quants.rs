//! ik_llama.cpp's K-quants in groups of four rows, or with `_R16` of sixteen.
//!
//! In a group of four, the scale and the shift of a row's `n`th 16 or 32 values have the index `4 × n + row`.

use super::{EVEN_FIRST, HALVES_ZIPPED, IN_ORDER, codes, six_bit_scale};
use crate::quant::bits::{f16_at, flag, groups, join, plane_field};
use crate::quant::ik::k_quants::{IQ2, IQ3, IQ4, IQ5, ShiftableLevels, odd_scale, scale_and_shift};

/// A block holds four factors, 8 bytes of shifts, 32 of scales, then the codes.
pub fn iq2_k_r4(block: &[u8; 304], row: usize, out: &mut [f32; 256]) {
    let scale = |index| f32::from(plane_field::<4, 32>(block, 16, index)) - 8.;
    let codes = |part| codes::<2, 4>(block, 48, part, row, IN_ORDER);
    look_up_sixteens(block, row, &IQ2, scale, codes, out);
}

/// A block holds four factors, 8 bytes of shifts, 8 of the scales' signs, 32 of their sizes, 256 of
/// low bits, then the third bits.
pub fn iq3_k_r4(block: &[u8; 440], row: usize, out: &mut [f32; 256]) {
    let scale = |index| {
        let is_negative = plane_field::<1, 8>(block, 16, index) == 1;
        odd_scale(plane_field::<4, 32>(block, 24, index), is_negative)
    };
    let codes = |part| {
        let low = codes::<2, 4>(block, 56, part, row, IN_ORDER);
        let high = codes::<1, 4>(block, 312, part, row, IN_ORDER);
        join(low, high, 2)
    };
    look_up_sixteens(block, row, &IQ3, scale, codes, out);
}

/// A block holds four factors, 8 bytes of shifts, 48 of scales, then the codes.
pub fn iq4_k_r4(block: &[u8; 576], row: usize, out: &mut [f32; 256]) {
    let scale = |index| six_bit_scale(block, 16, index);
    let codes = |part| codes::<4, 4>(block, 64, part, row, HALVES_ZIPPED);
    look_up_sixteens(block, row, &IQ4, scale, codes, out);
}

/// A block is that of IQ4_K_R4, and then the fifth bits.
pub fn iq5_k_r4(block: &[u8; 704], row: usize, out: &mut [f32; 256]) {
    let scale = |index| six_bit_scale(block, 16, index);
    let codes = |part| five_bit_codes(block, 64, part, row);
    look_up_sixteens(block, row, &IQ5, scale, codes, out);
}

/// A block holds 32 bytes of scales and shifts, then the codes.
pub fn iq4_ks_r4(block: &[u8; 544], row: usize, unit: f32, out: &mut [f32; 256]) {
    for (part, out) in groups::<32>(out) {
        let (scale, is_shifted) = scale_and_shift(block[4 * part + row]);
        let codes = codes::<4, 4>(block, 32, part, row, HALVES_ZIPPED);
        IQ4.look_up(&codes, is_shifted, unit * scale, out);
    }
}

/// A block is that of IQ4_KS_R4, and then the fifth bits.
pub fn iq5_ks_r4(block: &[u8; 672], row: usize, unit: f32, out: &mut [f32; 256]) {
    for (part, out) in groups::<32>(out) {
        let (scale, is_shifted) = scale_and_shift(block[4 * part + row]);
        let codes = five_bit_codes(block, 32, part, row);
        IQ5.look_up(&codes, is_shifted, unit * scale, out);
    }
}

/// A block holds 2 bytes of the scales' fifth bits, 2 of shifts, 8 of the scales' nibbles, 128 of low bits, then the
/// third bits.
pub fn iq3_ks_r16(block: &[u8; 204], row: usize, unit: f32, out: &mut [f32; 32]) {
    let scale = plane_field::<4, 8>(block, 4, row) | (u8::from(flag(block, row)) << 4);
    let low = codes::<2, 16>(block, 12, 0, row, IN_ORDER);
    let high = codes::<1, 16>(block, 140, 0, row, IN_ORDER);
    let scale = unit * (f32::from(scale) - 16.);
    IQ3.look_up(&join(low, high, 2), flag(block, 16 + row), scale, out);
}

/// A block holds 16 bytes of scales and shifts, then the codes.
pub fn iq4_ks_r16(block: &[u8; 272], row: usize, unit: f32, out: &mut [f32; 32]) {
    let (scale, is_shifted) = scale_and_shift(block[row]);
    let codes = codes::<4, 16>(block, 16, 0, row, EVEN_FIRST);
    IQ4.look_up(&codes, is_shifted, unit * scale, out);
}

/// A block is that of IQ4_KS_R16, and then the fifth bits.
pub fn iq5_ks_r16(block: &[u8; 336], row: usize, unit: f32, out: &mut [f32; 32]) {
    let (scale, is_shifted) = scale_and_shift(block[row]);
    let low = codes::<4, 16>(block, 16, 0, row, EVEN_FIRST);
    let high = codes::<1, 16>(block, 272, 0, row, IN_ORDER);
    IQ5.look_up(&join(low, high, 4), is_shifted, unit * scale, out);
}

/// Decodes a row of a block that starts with four factors and 8 bytes of shifts.
#[inline(always)]
fn look_up_sixteens<const N: usize>(
    block: &[u8],
    row: usize,
    levels: &ShiftableLevels<N>,
    scale_at: impl Fn(usize) -> f32,
    codes_of_part: impl Fn(usize) -> [u8; 32],
    out: &mut [f32; 256],
) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let codes = codes_of_part(part);
        for (half, out) in groups::<16>(out) {
            let index = 4 * (2 * part + half) + row;
            let is_shifted = plane_field::<1, 8>(block, 8, index) == 1;
            levels.look_up(&codes[16 * half..], is_shifted, unit * scale_at(index), out);
        }
    }
}

/// Reads from 512 bytes of nibbles and 128 of fifth bits.
#[inline(always)]
fn five_bit_codes(block: &[u8], at: usize, part: usize, row: usize) -> [u8; 32] {
    let low = codes::<4, 4>(block, at, part, row, HALVES_ZIPPED);
    let high = codes::<1, 4>(block, at + 512, part, row, HALVES_ZIPPED);
    join(low, high, 4)
}
