//! ik_llama.cpp's own types whose rows are stored one after the other. This file has those with
//! evenly spaced levels and one level of scales.
//!
//! A decoder that takes a `unit` belongs to a type that stores this factor once, before each row.

pub mod k_quants;
pub mod trellis;

use crate::quant::bits::{f16_at, fill, groups, join, plane};

/// A block holds the scale, 8 bytes of high bits, then 16 of nibbles.
pub fn q6_0(block: &[u8; 26], out: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    let low = bytemuck::cast([0, 1].map(|index| plane::<4, 16>(block, 10, index)));
    let high = bytemuck::cast([0, 2, 1, 3].map(|index| plane::<2, 8>(block, 2, index)));
    let codes: [u8; 32] = join(low, high, 4);
    fill(out, |i| scale * (f32::from(codes[i]) - 32.));
}

pub fn q8_kv(block: &[u8; 32], unit: f32, out: &mut [f32; 32]) {
    fill(out, |i| unit * f32::from(block[i] as i8));
}

/// Of each 16 ternary codes, three bytes hold five each, and the block's last byte holds the
/// sixteenth.
pub fn iq1_bn(block: &[u8; 13], unit: f32, out: &mut [f32; 64]) {
    for (group, out) in groups::<16>(out) {
        fill(out, |i| match i {
            0..15 => unit * ternary(block[3 * group + i / 5], i % 5),
            _ => unit * ternary(block[12], group),
        });
    }
}

pub fn iq2_bn(block: &[u8; 16], unit: f32, out: &mut [f32; 64]) {
    for (group, out) in groups::<16>(out) {
        let codes = plane::<2, 16>(block, 0, group);
        fill(out, |i| unit * (f32::from(codes[i]) - 1.));
    }
}

/// The byte is a fraction of 256 with five digits in base three. `place` counts from the last.
#[inline(always)]
fn ternary(byte: u8, place: usize) -> f32 {
    let fraction = byte.wrapping_mul([81, 27, 9, 3, 1][place]);
    f32::from((u16::from(fraction) * 3) >> 8) - 1.
}
