//! llama.cpp's i-quants in groups of four or eight rows.

use super::{HALVES_ZIPPED, IN_ORDER, codes, six_bit_scale};
use crate::quant::bits::{bytes_at, f16_at, field, fill, groups, plane_field, u16_at};
use crate::quant::grids;
use crate::quant::i_quants::{IQ4_LEVELS, iq2_scale, shifted_point, signed_point};

/// A block has only 32 columns. It holds 16 low bytes of indices, then for each row: high index bits,
/// a scale and the shift's sign.
pub fn iq1_s_r4(block: &[u8; 24], row: usize, unit: f32, out: &mut [f32; 32]) {
    let shared = u16_at(block, 16 + 2 * row);
    let scale = unit * f32::from(2 * ((shared >> 12) & 7) + 1);
    for (run, out) in groups::<8>(out) {
        let high = usize::from((shared >> (3 * run)) & 7);
        let index = usize::from(block[4 * run + row]) | (high << 8);
        shifted_point(index, scale, shared >> 15 == 1, out);
    }
}

/// A block has only 32 columns. It holds 16 low bytes of indices, a nibble per run, then two scales
/// for each row.
pub fn iq1_m_r4(block: &[u8; 28], row: usize, unit: f32, out: &mut [f32; 32]) {
    for (run, out) in groups::<8>(out) {
        let scale = unit * f32::from(field::<4>(&block[24 + row..], run / 2));
        let nibble = field::<4>(&block[16 + run / 2 * 4 + row..], run % 2);
        let index = usize::from(block[4 * run + row]) | (usize::from(nibble & 7) << 8);
        shifted_point(index, scale, nibble >= 8, out);
    }
}

/// A block holds four factors, 128 bytes of signs and scales, then the indices.
pub fn iq2_xxs_r4(block: &[u8; 264], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let first = first_run(part, row);
        let (scale, signs) = scale_and_signs(bytes_at(block, 8 + first));
        for (run, out) in groups::<8>(out) {
            let point = grids::IQ2_XXS[usize::from(block[136 + first + run])];
            signed_point(point, iq2_scale(unit, scale), signs[run], out);
        }
    }
}

/// A block holds four factors, 9 bits of index and 7 of signs per run, then the scales.
pub fn iq2_xs_r4(block: &[u8; 296], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        for (run, out) in groups::<8>(out) {
            let code = u16_at(block, 8 + 2 * (first_run(part, row) + run));
            let scale = iq2_scale(unit, field::<4>(&block[264 + 4 * part + row..], run / 2));
            let point = grids::IQ2_XS[usize::from(code & 511)];
            signed_point(point, scale, gray_signs((code >> 8) as u8), out);
        }
    }
}

/// A block holds four factors, 128 low bytes of indices, 32 of high index bits, 128 of signs, then
/// the scales.
pub fn iq2_s_r4(block: &[u8; 328], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let first = first_run(part, row);
        for (run, out) in groups::<8>(out) {
            let high = field::<2>(&block[136..], first + run);
            let index = usize::from(block[8 + first + run]) | (usize::from(high) << 8);
            let scale = iq2_scale(unit, field::<4>(&block[296..], (first + run) / 2));
            signed_point(grids::IQ2_S[index], scale, block[168 + first + run], out);
        }
    }
}

/// A block holds four factors, 128 bytes of signs and scales, then two indices per run.
pub fn iq3_xxs_r4(block: &[u8; 392], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let first = first_run(part, row);
        let (scale, signs) = scale_and_signs(bytes_at(block, 8 + first));
        let scale = unit * (0.5 + f32::from(scale)) * 0.5;
        for (run, out) in groups::<8>(out) {
            let indices = bytes_at::<2>(block, 136 + 2 * (first + run));
            let points = indices.map(|index| grids::IQ3_XXS[usize::from(index)]);
            signed_point(bytemuck::cast(points), scale, signs[run], out);
        }
    }
}

/// A block holds four factors, 256 low bytes of indices, 32 of ninth bits, 128 of signs, then the
/// scales. A point has four values.
pub fn iq3_s_r4(block: &[u8; 440], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let scale = unit * f32::from(2 * plane_field::<4, 16>(block, 424, 4 * part + row) + 1);
        let negative = codes::<1, 4>(block, 296, part, row, IN_ORDER);
        for (n, out) in groups::<4>(out) {
            let low = block[8 + 32 * part + n % 4 * 8 + n / 4 * 4 + row];
            let ninth = field::<1>(&block[264 + 4 * part + row..], n);
            let point = grids::IQ3_S[usize::from(low) | (usize::from(ninth) << 8)];
            fill(out, |i| {
                let sign = u32::from(negative[4 * n + i]) << 31;
                f32::from_bits((scale * f32::from(point[i])).to_bits() ^ sign)
            });
        }
    }
}

/// A block holds four scales, then the codes.
pub fn iq4_nl_r4(block: &[u8; 72], row: usize, out: &mut [f32; 32]) {
    let scale = f16_at(block, 2 * row);
    let codes = codes::<4, 4>(block, 8, 0, row, HALVES_ZIPPED);
    fill(out, |i| scale * IQ4_LEVELS[usize::from(codes[i] & 15)]);
}

/// A block holds eight factors, 48 bytes of scales, then the codes.
pub fn iq4_xs_r8(block: &[u8; 1088], row: usize, out: &mut [f32; 256]) {
    let unit = f16_at(block, 2 * row);
    for (part, out) in groups::<32>(out) {
        let scale = unit * six_bit_scale(block, 16, 8 * part + row);
        let codes = codes::<4, 8>(block, 64, part, row, IN_ORDER);
        fill(out, |i| scale * IQ4_LEVELS[usize::from(codes[i] & 15)]);
    }
}

/// The rows take turns with the four runs of 8 that make up a part of 32 values.
#[inline(always)]
fn first_run(part: usize, row: usize) -> usize {
    4 * (4 * part + row)
}

/// Splits the bytes of four runs. Their lowest bits form the scale.
#[inline(always)]
fn scale_and_signs(bytes: [u8; 4]) -> (u8, [u8; 4]) {
    let scale = (0..4).fold(0, |scale, run| scale | ((bytes[run] & 1) << run));
    (scale, bytes.map(gray_signs))
}

/// The Gray code of the byte's top seven bits gives eight signs, with an even number of minuses.
#[inline(always)]
fn gray_signs(byte: u8) -> u8 {
    (byte & !1) ^ (byte >> 1)
}
