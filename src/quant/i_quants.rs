//! i-quants: runs of 8 or 4 values are points of a grid, and the 4-bit types have uneven levels.

use super::bits::{bytes_at, f16_at, field, fill, groups, look_up_nibbles, spread, u16_at, u32_at};
use super::grids;

pub const IQ4_LEVELS: [f32; 16] = [
    -127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.,
];

/// A block holds the factor, 32 low bytes of indices, then per 32 values: high index bits, a scale
/// and the shift's sign.
pub fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (run, out) in groups::<8>(out) {
        let shared = u16_at(block, 34 + run / 4 * 2);
        let index = usize::from(block[2 + run]) | (usize::from((shared >> (run % 4 * 3)) & 7) << 8);
        let scale = unit * f32::from(2 * ((shared >> 12) & 7) + 1);
        shifted_point(index, scale, shared >> 15 == 1, out);
    }
}

/// A block holds 32 low bytes of indices, a nibble per run, then four words of scales whose top
/// nibbles form the factor.
pub fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    let unit = (0..4).fold(0u16, |bits, word| {
        bits | (u16_at(block, 48 + 2 * word) >> 12 << (4 * word))
    });
    let unit = f16_at(&unit.to_le_bytes(), 0);
    for (run, out) in groups::<8>(out) {
        let scale = (u16_at(block, 48 + run / 8 * 2) >> (run / 2 % 4 * 3)) & 7;
        let nibble = field::<4>(&block[32..], run);
        let index = usize::from(block[run]) | (usize::from(nibble & 7) << 8);
        shifted_point(index, unit * f32::from(2 * scale + 1), nibble >= 8, out);
    }
}

/// A block holds the factor, then per 32 values: four indices and a word of signs and scale.
pub fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (run, out) in groups::<8>(out) {
        let at = 2 + run / 4 * 8;
        let (scale, signs) = scale_and_signs(u32_at(block, at + 4), run);
        let point = grids::IQ2_XXS[usize::from(block[at + run % 4])];
        signed_point(point, iq2_scale(unit, scale), signs, out);
    }
}

/// A block holds the factor, 9 bits of index and 7 of signs per run, then the scales.
pub fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (run, out) in groups::<8>(out) {
        let code = u16_at(block, 2 + 2 * run);
        let scale = iq2_scale(unit, field::<4>(&block[66..], run / 2));
        let point = grids::IQ2_XS[usize::from(code & 511)];
        signed_point(point, scale, with_parity((code >> 9) as u8), out);
    }
}

/// A block holds the factor, 32 low bytes of indices, 32 of signs, 8 of high index bits, then the
/// scales.
pub fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (run, out) in groups::<8>(out) {
        let index = usize::from(block[2 + run]) | (usize::from(field::<2>(&block[66..], run)) << 8);
        let scale = iq2_scale(unit, field::<4>(&block[74..], run / 2));
        signed_point(grids::IQ2_S[index], scale, block[34 + run], out);
    }
}

/// A block holds the factor, 64 indices, then a word of signs and scale per 32 values.
pub fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (run, out) in groups::<8>(out) {
        let (scale, signs) = scale_and_signs(u32_at(block, 66 + run / 4 * 4), run);
        let points =
            bytes_at::<2>(block, 2 + 2 * run).map(|index| grids::IQ3_XXS[usize::from(index)]);
        let scale = unit * (0.5 + f32::from(scale)) * 0.5;
        signed_point(bytemuck::cast(points), scale, signs, out);
    }
}

/// A block holds the factor, 64 low bytes of indices, 8 of ninth bits, 32 of signs, then the
/// scales.
pub fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    let point = |n: usize| {
        grids::IQ3_S[usize::from(block[2 + n]) | (usize::from(field::<1>(&block[66..], n)) << 8)]
    };
    for (run, out) in groups::<8>(out) {
        let scale = unit * f32::from(2 * field::<4>(&block[106..], run / 4) + 1);
        let points = [point(2 * run), point(2 * run + 1)];
        signed_point(bytemuck::cast(points), scale, block[74 + run], out);
    }
}

pub fn iq4_nl(block: &[u8; 18], out: &mut [f32; 32]) {
    look_up_nibbles(&block[2..], &IQ4_LEVELS, f16_at(block, 0), out);
}

/// A block holds the factor, 2 bytes of high scale bits, 4 of low ones, then the codes.
pub fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<32>(out) {
        let scale = field::<4>(&block[4..], group) | (field::<2>(&block[2..], group) << 4);
        let codes = bytes_at::<16>(block, 8 + 16 * group);
        look_up_nibbles(&codes, &IQ4_LEVELS, unit * (f32::from(scale) - 32.), out);
    }
}

#[inline(always)]
pub fn iq2_scale(unit: f32, scale: u8) -> f32 {
    unit * (0.5 + f32::from(scale)) * 0.25
}

/// Splits a word that holds seven signs for each of four runs, and their scale on top.
#[inline(always)]
fn scale_and_signs(word: u32, run: usize) -> (u8, u8) {
    let scale = (word >> 28) as u8;
    let signs = (word >> (run % 4 * 7)) as u8 & 127;
    (scale, with_parity(signs))
}

/// The eighth sign makes the number of negative values even.
#[inline(always)]
fn with_parity(signs: u8) -> u8 {
    signs | ((signs.count_ones() as u8 & 1) << 7)
}

/// Sets `out[i] = ±scale × point[i]`, with a minus where bit `i` of `signs` is set.
#[inline(always)]
pub fn signed_point(point: [i8; 8], scale: f32, signs: u8, out: &mut [f32; 8]) {
    let negative = spread(signs);
    fill(out, |i| {
        f32::from_bits((scale * f32::from(point[i])).to_bits() ^ (u32::from(negative[i]) << 31))
    });
}

/// Sets `out[i] = scale × (point[i] ± 1/8)`, for the point at `index` of the 1-bit grid.
#[inline(always)]
pub fn shifted_point(index: usize, scale: f32, downwards: bool, out: &mut [f32; 8]) {
    let point = grids::IQ1[index];
    let shift = if downwards { -0.125 } else { 0.125 };
    fill(out, |i| scale * (f32::from(point[i]) + shift));
}
