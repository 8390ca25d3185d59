//! K-quants: 256 values in groups of 16 or 32, each group with a small integer scale.
//!
//! A value is `unit × scale × code`, less `min_unit × min` in the types that have minimums. The
//! units are `f16` factors that the whole block shares.

use super::bits::{f16_at, fill, groups, plane};

/// A block holds 16 bytes of scales and minimums, 64 of codes, then the two factors.
pub fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let scale_unit = f16_at(block, 80);
    let min_unit = f16_at(block, 82);
    for (group, out) in groups::<16>(out) {
        let scale = scale_unit * f32::from(block[group] & 15);
        let min = min_unit * f32::from(block[group] >> 4);
        let codes = two_bit_codes(block, 16, group);
        fill(out, |i| scale * f32::from(codes[i]) - min);
    }
}

/// A block holds 32 bytes of third bits, 64 of low bits, 12 of scales, then the factor.
pub fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let unit = f16_at(block, 108);
    for (group, out) in groups::<16>(out) {
        let scale_low = (block[96 + group % 8] >> (group / 8 * 4)) & 15;
        let scale_high = (block[104 + group % 4] >> (group / 4 * 2)) & 3;
        let scale = unit * (f32::from(scale_low | (scale_high << 4)) - 32.);
        let low = two_bit_codes(block, 32, group);
        let high = plane::<1, 16>(block, group % 2 * 16, group / 2);
        fill(out, |i| scale * (f32::from(low[i] | (high[i] << 2)) - 4.));
    }
}

/// A block holds the two factors, 12 bytes of scales and minimums, then 128 of codes.
pub fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    let scale_unit = f16_at(block, 0);
    let min_unit = f16_at(block, 2);
    for (group, out) in groups::<32>(out) {
        let (scale, min) = scale_and_min(block, scale_unit, min_unit, group);
        let codes = plane::<4, 32>(block, 16 + group / 2 * 32, group % 2);
        fill(out, |i| scale * f32::from(codes[i]) - min);
    }
}

/// A block is that of Q4_K, with 32 bytes of fifth bits before the nibbles.
pub fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    let scale_unit = f16_at(block, 0);
    let min_unit = f16_at(block, 2);
    for (group, out) in groups::<32>(out) {
        let (scale, min) = scale_and_min(block, scale_unit, min_unit, group);
        let low = plane::<4, 32>(block, 48 + group / 2 * 32, group % 2);
        let high = plane::<1, 32>(block, 16, group);
        fill(out, |i| scale * f32::from(low[i] | (high[i] << 4)) - min);
    }
}

/// A block holds 128 bytes of nibbles, 64 of high bits, 16 of scales, then the factor.
pub fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let unit = f16_at(block, 208);
    for (group, out) in groups::<16>(out) {
        let scale = unit * f32::from(block[192 + group] as i8);
        let low = plane::<4, 16>(block, group / 8 * 64 + group % 4 * 16, group / 4 % 2);
        let high = two_bit_codes(block, 128, group);
        fill(out, |i| scale * (f32::from(low[i] | (high[i] << 4)) - 32.));
    }
}

/// Reads a group's share of 64 bytes, in which each half holds four planes of 32 values.
#[inline(always)]
pub fn two_bit_codes(block: &[u8], at: usize, group: usize) -> [u8; 16] {
    plane::<2, 16>(block, at + group / 8 * 32 + group % 2 * 16, group / 2 % 4)
}

/// A scale and a minimum have six bits each. The last four groups keep their top two in the spare
/// bits of the first four.
#[inline(always)]
fn scale_and_min(block: &[u8], scale_unit: f32, min_unit: f32, group: usize) -> (f32, f32) {
    let scale = block[4 + group % 4];
    let min = block[8 + group % 4];
    let shared = block[12 + group % 4];
    let (scale, min) = match group {
        0..4 => (scale & 63, min & 63),
        _ => (
            (shared & 15) | (scale >> 6 << 4),
            (shared >> 4) | (min >> 6 << 4),
        ),
    };
    (scale_unit * f32::from(scale), min_unit * f32::from(min))
}
