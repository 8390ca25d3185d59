//! Trellis types: a stored index seeds a random generator, which gives a run of 8 or 4 values.
//!
//! ```text
//! state[i] = (index + 4096) × MULTIPLIER^(i + 1)  mod 2³²
//! level[i] = the sum of the low six bits of each of state[i]'s four bytes − 126
//! value[i] = unit × scale × level[i]
//! ```
//!
//! Each 32 values have a scale. Products also take `GgmlType::product_factor`.

use std::array;

use crate::quant::bits::{fill, groups, plane, plane_field, u16_at, u32_at};
use crate::quant::i_quants::IQ4_LEVELS;

const MULTIPLIER: u32 = 0xCBAC_1FED;

/// With the powers at hand, no value of a run waits for the one before.
const POWERS: [u32; 8] = {
    let mut powers = [MULTIPLIER; 8];
    let mut i = 1;
    while i < 8 {
        powers[i] = powers[i - 1].wrapping_mul(MULTIPLIER);
        i += 1;
    }
    powers
};

/// A block holds 8 bytes, each with a scale and the thirteenth bits of four indices, then 32 low
/// bytes of indices and 16 of their middle nibbles.
pub fn iq1_kt(block: &[u8; 56], unit: f32, out: &mut [f32; 256]) {
    for (run, out) in groups::<8>(out) {
        let shared = block[run / 4];
        let scale = unit * IQ4_LEVELS[usize::from(shared & 15)];
        let middle = plane_field::<4, 16>(block, 40, run);
        let top = (shared >> (4 + run % 4)) & 1;
        let levels = levels::<8>(u16::from_le_bytes([block[8 + run], middle | (top << 4)]));
        fill(out, |i| scale * levels[i]);
    }
}

/// A block holds 4 bytes of scales, then 32 indices of 16 bits.
pub fn iq2_kt(block: &[u8; 68], unit: f32, out: &mut [f32; 256]) {
    for (run, out) in groups::<8>(out) {
        let scale = unit * IQ4_LEVELS[usize::from(plane_field::<4, 4>(block, 0, run / 4))];
        let levels = levels::<8>(u16_at(block, 4 + 2 * run));
        fill(out, |i| scale * levels[i]);
    }
}

/// A block holds 4 bytes of scales, 32 indices of 16 bits, then 32 bytes of signs. The generator gives
/// only magnitudes.
pub fn iq3_kt(block: &[u8; 100], unit: f32, out: &mut [f32; 256]) {
    for (run, out) in groups::<8>(out) {
        let scale = unit * f32::from(plane_field::<4, 4>(block, 0, run / 4));
        let levels = levels::<8>(u16_at(block, 4 + 2 * run));
        let negative = plane::<1, 8>(block, 68 + run % 4 * 8, run / 4);
        fill(out, |i| {
            f32::from_bits((scale * levels[i].abs()).to_bits() ^ (u32::from(negative[i]) << 31))
        });
    }
}

/// A block holds 8 words, then 64 low bytes of indices and 32 of their middle nibbles. A word serves
/// eight runs of 4: it has their common top bit, a scale of 7 bits, and 3 more bits for each index.
pub fn iq4_kt(block: &[u8; 128], unit: f32, out: &mut [f32; 256]) {
    for (group, out) in groups::<32>(out) {
        let shared = u32_at(block, 4 * group);
        let scale = unit * (f32::from(shared as u8 >> 1) - 64.);
        for (place, out) in groups::<4>(out) {
            let run = 8 * group + place;
            let middle = plane_field::<4, 32>(block, 96, run);
            let top = ((shared >> (8 + 3 * place)) & 7) as u8 | ((shared as u8 & 1) << 3);
            let levels = levels::<4>(u16::from_le_bytes([block[32 + run], middle | (top << 4)]));
            fill(out, |i| scale * levels[i]);
        }
    }
}

#[inline(always)]
fn levels<const N: usize>(index: u16) -> [f32; N] {
    let seed = u32::from(index) + 4096;
    array::from_fn(|i| {
        let bytes = seed.wrapping_mul(POWERS[i]) & 0x3f3f_3f3f;
        // The sum is below 256, so no carry crosses a byte.
        let pairs = bytes + (bytes >> 16);
        let sum = (pairs + (pairs >> 8)) & 255;
        (sum as i32 - 126) as f32
    })
}
