//! Floats, and blocks with one level of scales.

use super::bits::{bytes_at, f16_at, fill, groups, join, look_up_nibbles, plane, spread};

/// The values of a 4-bit float, doubled. The scales that go with them are halved.
pub const FP4_DOUBLED: [f32; 16] = [
    0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.,
];

#[inline(always)]
pub fn f32(bytes: &[u8], out: &mut [f32]) {
    for (out, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = f32::from_le_bytes(*bytes);
    }
}

#[inline(always)]
pub fn bf16(bytes: &[u8], out: &mut [f32]) {
    for (out, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    }
}

/// Selects instead of branching, so that the loop vectorises, and never computes on a subnormal
/// `f32`.
#[inline(always)]
pub fn f16(bytes: &[u8], out: &mut [f32]) {
    const BIAS_DIFFERENCE: i32 = (127 - 15) << 23;
    const SMALLEST: f32 = 1.0 / (1 << 24) as f32;
    for (out, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        let bits = i32::from(i16::from_le_bytes(*bytes));
        let magnitude = bits & 0x7fff;
        // Infinity and NaN need the largest exponent.
        let bias = if magnitude >= 0x7c00 {
            2 * BIAS_DIFFERENCE
        } else {
            BIAS_DIFFERENCE
        };
        let subnormal = (magnitude as f32 * SMALLEST).to_bits() as i32;
        let unsigned = if magnitude < 0x400 {
            subnormal
        } else {
            (magnitude << 13) + bias
        };
        *out = f32::from_bits((unsigned | (bits & i32::MIN)) as u32);
    }
}

/// A sign, four bits of exponent and three of mantissa. The largest magnitude stands for NaN, and there is no infinity.
#[inline(always)]
pub fn f8_e4m3(bytes: &[u8], out: &mut [f32]) {
    const BIAS_DIFFERENCE: u32 = (127 - 7) << 23;
    const SMALLEST: f32 = 1.0 / (1 << 9) as f32;
    for (out, &byte) in out.iter_mut().zip(bytes) {
        let magnitude = u32::from(byte & 0x7f);
        let unsigned = match magnitude {
            ..8 => (magnitude as f32 * SMALLEST).to_bits(),
            0x7f => f32::NAN.to_bits(),
            _ => (magnitude << 20) + BIAS_DIFFERENCE,
        };
        *out = f32::from_bits(unsigned | u32::from(byte & 0x80) << 24);
    }
}

#[inline(always)]
pub fn q8_0(bytes: &[u8], out: &mut [f32]) {
    let (blocks, _) = bytes.as_chunks::<34>();
    let (outs, _) = out.as_chunks_mut::<32>();
    for (block, out) in blocks.iter().zip(outs) {
        let scale = f16_at(block, 0);
        for (out, code) in out.iter_mut().zip(bytes_at::<32>(block, 2)) {
            *out = scale * f32::from(code as i8);
        }
    }
}

pub fn q1_0(block: &[u8; 18], out: &mut [f32; 128]) {
    let scale = f16_at(block, 0);
    for (group, out) in groups::<8>(out) {
        let positive = spread(block[2 + group]);
        fill(out, |i| if positive[i] == 1 { scale } else { -scale });
    }
}

pub fn q2_0(block: &[u8; 18], out: &mut [f32; 64]) {
    let scale = f16_at(block, 0);
    let levels = [-1., 0., 1., 2.].map(|level| level * scale);
    for (group, out) in groups::<4>(out) {
        let codes = usize::from(block[2 + group]);
        fill(out, |i| levels[(codes >> (2 * i)) & 3]);
    }
}

pub fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    let codes = four_bit_codes(block, 2);
    fill(out, |i| scale * (f32::from(codes[i]) - 8.));
}

pub fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    let min = f16_at(block, 2);
    let codes = four_bit_codes(block, 4);
    fill(out, |i| scale * f32::from(codes[i]) + min);
}

pub fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    let codes = five_bit_codes(block, 2);
    fill(out, |i| scale * (f32::from(codes[i]) - 16.));
}

pub fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    let min = f16_at(block, 2);
    let codes = five_bit_codes(block, 4);
    fill(out, |i| scale * f32::from(codes[i]) + min);
}

#[inline(always)]
fn four_bit_codes(block: &[u8], at: usize) -> [u8; 32] {
    bytemuck::cast([plane::<4, 16>(block, at, 0), plane::<4, 16>(block, at, 1)])
}

/// Reads four bytes of fifth bits, then the nibbles.
#[inline(always)]
fn five_bit_codes(block: &[u8], at: usize) -> [u8; 32] {
    let high: [u8; 32] = bytemuck::cast(bytes_at::<4>(block, at).map(spread));
    join(four_bit_codes(block, at + 4), high, 4)
}

/// A block holds 48 bytes of five ternary codes each, 4 bytes of four each, then the scale.
pub fn tq1_0(block: &[u8; 54], out: &mut [f32; 256]) {
    let scale = f16_at(block, 52);
    base_three::<32>(bytes_at(block, 0), scale, &mut out[..160]);
    base_three::<16>(bytes_at(block, 32), scale, &mut out[160..240]);
    base_three::<4>(bytes_at(block, 48), scale, &mut out[240..]);
}

/// Each byte is a fraction of 256, and its digits in base three are the codes.
#[inline(always)]
fn base_three<const N: usize>(mut fractions: [u8; N], scale: f32, out: &mut [f32]) {
    for (_, out) in groups::<N>(out) {
        fill(out, |i| {
            scale * (f32::from((u16::from(fractions[i]) * 3) >> 8) - 1.)
        });
        fractions = fractions.map(|fraction| fraction.wrapping_mul(3));
    }
}

pub fn tq2_0(block: &[u8; 66], out: &mut [f32; 256]) {
    let scale = f16_at(block, 64);
    for (group, out) in groups::<32>(out) {
        let codes = plane::<2, 32>(block, group / 4 * 32, group % 4);
        fill(out, |i| scale * (f32::from(codes[i]) - 1.));
    }
}

pub fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    let scale = halved_power_of_two(block[0]);
    look_up_nibbles(&block[1..], &FP4_DOUBLED, scale, out);
}

/// Returns 2^(exponent - 128), which is subnormal for the two smallest exponents.
#[inline(always)]
pub fn halved_power_of_two(exponent: u8) -> f32 {
    let exponent = u32::from(exponent);
    f32::from_bits(if exponent < 2 {
        1 << (21 + exponent)
    } else {
        (exponent - 1) << 23
    })
}

/// A block holds an 8-bit scale for each of four groups, then their 4-bit floats.
pub fn nvfp4(block: &[u8; 36], out: &mut [f32; 64]) {
    for (group, out) in groups::<16>(out) {
        let codes = bytes_at::<8>(block, 4 + 8 * group);
        look_up_nibbles(&codes, &FP4_DOUBLED, unsigned_e4m3(block[group]) / 2., out);
    }
}

/// Reads an 8-bit float with a bias of 7. ggml reads its NaN as zero.
#[inline(always)]
fn unsigned_e4m3(byte: u8) -> f32 {
    match ((byte >> 3) & 15, byte & 7) {
        _ if byte == 0x7f => 0.,
        (0, mantissa) => f32::from(mantissa) / 512.,
        (exponent, mantissa) => {
            f32::from_bits((u32::from(exponent + 120) << 23) | (u32::from(mantissa) << 20))
        }
    }
}
