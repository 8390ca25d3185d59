//! Floats, and blocks with one level of scales, in groups of rows.
//!
//! A block holds a scale for each row, unless the row has a `unit`, then any high bits, then the low
//! ones.

use super::{EVEN_FIRST, HALVES_ZIPPED, IN_ORDER, codes};
use crate::quant::bits::{f16_at, fill, groups, join};
use crate::quant::simple::{FP4_DOUBLED, bf16, halved_power_of_two};

pub fn bf16_r16(block: &[u8; 64], row: usize, out: &mut [f32; 2]) {
    bf16(&block[4 * row..][..4], out);
}

pub fn q4_0_r8(block: &[u8; 144], row: usize, out: &mut [f32; 32]) {
    let scale = f16_at(block, 2 * row);
    let codes = codes::<4, 8>(block, 16, 0, row, EVEN_FIRST);
    fill(out, |i| scale * (f32::from(codes[i]) - 8.));
}

pub fn q5_0_r4(block: &[u8; 88], row: usize, out: &mut [f32; 32]) {
    let scale = f16_at(block, 2 * row);
    let high = codes::<1, 4>(block, 8, 0, row, EVEN_FIRST);
    let low = codes::<4, 4>(block, 24, 0, row, HALVES_ZIPPED);
    let codes = join(low, high, 4);
    fill(out, |i| scale * (f32::from(codes[i]) - 16.));
}

pub fn q6_0_r4(block: &[u8; 104], row: usize, out: &mut [f32; 32]) {
    let scale = f16_at(block, 2 * row);
    let high = codes::<2, 4>(block, 8, 0, row, IN_ORDER);
    let low = codes::<4, 4>(block, 40, 0, row, HALVES_ZIPPED);
    let codes = join(low, high, 4);
    fill(out, |i| scale * (f32::from(codes[i]) - 32.));
}

pub fn q8_0_r8(block: &[u8; 272], row: usize, out: &mut [f32; 32]) {
    let scale = f16_at(block, 2 * row);
    let codes = codes::<8, 8>(block, 16, 0, row, IN_ORDER);
    fill(out, |i| scale * f32::from(codes[i] as i8));
}

pub fn q8_kv_r8(block: &[u8; 256], row: usize, unit: f32, out: &mut [f32; 32]) {
    let codes = codes::<8, 8>(block, 0, 0, row, IN_ORDER);
    fill(out, |i| unit * f32::from(codes[i] as i8));
}

pub fn mxfp4_r8(block: &[u8; 136], row: usize, out: &mut [f32; 32]) {
    let scale = halved_power_of_two(block[row]);
    let codes = codes::<4, 8>(block, 8, 0, row, EVEN_FIRST);
    fill(out, |i| scale * FP4_DOUBLED[usize::from(codes[i] & 15)]);
}

pub fn iq2_bn_r4(block: &[u8; 64], row: usize, unit: f32, out: &mut [f32; 64]) {
    for (part, out) in groups::<32>(out) {
        let codes = codes::<2, 4>(block, 0, part, row, IN_ORDER);
        fill(out, |i| unit * (f32::from(codes[i]) - 1.));
    }
}
