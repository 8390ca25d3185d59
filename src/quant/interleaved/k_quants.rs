//! llama.cpp's K-quants in groups of four or eight rows.
//!
//! The scale of a row's `n`th 16 or 32 values has the index `4 × n + row`. Where there are minimums, the
//! four factors of the scales come before those of the minimums.

use super::{HALVES_ZIPPED, IN_ORDER, QUARTERS_ZIPPED, codes, six_bit_scale};
use crate::quant::bits::{f16_at, fill, groups, join, plane_field};

/// A block holds eight factors, 64 bytes of scales and minimums, then the codes.
pub fn q2_k_r4(block: &[u8; 336], row: usize, out: &mut [f32; 256]) {
    let scale_unit = f16_at(block, 2 * row);
    let min_unit = f16_at(block, 8 + 2 * row);
    for (part, out) in groups::<32>(out) {
        let codes = codes::<2, 4>(block, 80, part, row, IN_ORDER);
        for (half, out) in groups::<16>(out) {
            let both = block[16 + 4 * (2 * part + half) + row];
            let scale = scale_unit * f32::from(both & 15);
            let min = min_unit * f32::from(both >> 4);
            fill(out, |i| scale * f32::from(codes[16 * half + i]) - min);
        }
    }
}

/// A block holds four factors, 48 bytes of scales, 128 of third bits, then the low bits.
pub fn q3_k_r4(block: &[u8; 440], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let high = codes::<1, 4>(block, 56, part, row, IN_ORDER);
        let low = codes::<2, 4>(block, 184, part, row, IN_ORDER);
        let codes = join(low, high, 2);
        for (half, out) in groups::<16>(out) {
            let scale = unit * six_bit_scale(block, 8, 4 * (2 * part + half) + row);
            fill(out, |i| scale * (f32::from(codes[16 * half + i]) - 4.));
        }
    }
}

/// A block holds eight factors, 48 bytes of scales and minimums, then the codes.
pub fn q4_k_r4(block: &[u8; 576], row: usize, out: &mut [f32; 256]) {
    let scale_unit = f16_at(block, 2 * row);
    let min_unit = f16_at(block, 8 + 2 * row);
    for (part, out) in groups::<32>(out) {
        let (scale, min) = scale_and_min(block, scale_unit, min_unit, 4 * part + row);
        let codes = codes::<4, 4>(block, 64, part, row, HALVES_ZIPPED);
        fill(out, |i| scale * f32::from(codes[i]) - min);
    }
}

/// A block is that of Q4_K_R4, with 128 bytes of fifth bits before the nibbles.
pub fn q5_k_r4(block: &[u8; 704], row: usize, out: &mut [f32; 256]) {
    let scale_unit = f16_at(block, 2 * row);
    let min_unit = f16_at(block, 8 + 2 * row);
    for (part, out) in groups::<32>(out) {
        let (scale, min) = scale_and_min(block, scale_unit, min_unit, 4 * part + row);
        let high = codes::<1, 4>(block, 64, part, row, QUARTERS_ZIPPED);
        let low = codes::<4, 4>(block, 192, part, row, HALVES_ZIPPED);
        let codes = join(low, high, 4);
        fill(out, |i| scale * f32::from(codes[i]) - min);
    }
}

/// A block holds four factors, 64 bytes of scales, 256 of high bits, then the nibbles.
pub fn q6_k_r4(block: &[u8; 840], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let high = codes::<2, 4>(block, 72, part, row, QUARTERS_ZIPPED);
        let low = codes::<4, 4>(block, 328, part, row, HALVES_ZIPPED);
        let codes = join(low, high, 4);
        for (half, out) in groups::<16>(out) {
            let scale = unit * f32::from(block[8 + 4 * (2 * part + half) + row] as i8);
            fill(out, |i| scale * (f32::from(codes[16 * half + i]) - 32.));
        }
    }
}

/// A block holds eight factors, then the codes.
pub fn q8_k_r8(block: &[u8; 2064], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let codes = codes::<8, 8>(block, 16, part, row, IN_ORDER);
        fill(out, |i| unit * f32::from(codes[i] as i8));
    }
}

/// A scale and a minimum share a byte for their nibbles, and a nibble for their top two bits.
#[inline(always)]
fn scale_and_min(block: &[u8], scale_unit: f32, min_unit: f32, index: usize) -> (f32, f32) {
    let high = plane_field::<4, 16>(block, 16, index);
    let low = block[32 + index];
    let scale = (low & 15) | ((high & 3) << 4);
    let min = (low >> 4) | (high >> 2 << 4);
    (scale_unit * f32::from(scale), min_unit * f32::from(min))
}
