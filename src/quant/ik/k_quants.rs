//! ik_llama.cpp's K-quants: 256 values in groups, each with an integer scale and a bit that shifts
//! its levels.
//!
//! A value is `unit × scale × level`. The `_K` types have groups of 16 and a unit in each block. The
//! `_KS` types and their kin have groups of 32 and one unit for the whole row.

use std::array;

use crate::quant::bits::{f16_at, field, fill, flag, groups, join, plane, plane_field, u16_at};
use crate::quant::i_quants::IQ4_LEVELS;
use crate::quant::k_quants::two_bit_codes;

/// The uneven levels that codes stand for, and what a group's shift bit adds to each.
pub struct ShiftableLevels<const N: usize> {
    levels: [f32; N],
    shift: f32,
}

impl<const N: usize> ShiftableLevels<N> {
    #[inline(always)]
    pub fn look_up(&self, codes: &[u8], is_shifted: bool, scale: f32, out: &mut [f32]) {
        let shift = f32::from(is_shifted) * self.shift;
        for (out, &code) in out.iter_mut().zip(codes) {
            *out = scale * (self.levels[usize::from(code) % N] + shift);
        }
    }
}

pub static IQ2: ShiftableLevels<4> = ShiftableLevels {
    levels: [-31., -13., 1., 17.],
    shift: 5.,
};

pub static IQ3: ShiftableLevels<8> = ShiftableLevels {
    levels: [-63., -40., -23., -10., 1., 13., 28., 47.],
    shift: 4.,
};

pub static IQ4: ShiftableLevels<16> = ShiftableLevels {
    levels: IQ4_LEVELS,
    shift: 4.,
};

pub static IQ5: ShiftableLevels<32> = ShiftableLevels {
    levels: [
        -126., -114., -103., -92., -83., -74., -65., -57., -50., -43., -36., -30., -24., -18.,
        -12., -6., -1., 5., 11., 17., 23., 29., 36., 43., 51., 59., 68., 77., 87., 97., 109., 121.,
    ],
    shift: 2.,
};

/// The levels that ik_llama.cpp quantizes and multiplies with. Its own decoder approximates them by
/// a cubic.
static IQ6: ShiftableLevels<64> = ShiftableLevels {
    levels: [
        -127., -121., -115., -109., -104., -98., -93., -88., -84., -79., -74., -70., -66., -62.,
        -58., -54., -51., -47., -44., -40., -37., -34., -31., -28., -25., -22., -19., -16., -13.,
        -11., -8., -5., -2., 0., 3., 6., 9., 12., 14., 17., 20., 23., 27., 30., 33., 36., 40., 44.,
        47., 51., 55., 59., 63., 68., 72., 77., 82., 87., 92., 98., 103., 109., 115., 121.,
    ],
    shift: 1.,
};

/// A code of IQ2_KL stands for two neighbouring values. These are 32 of the 64 pairs of the 3-bit
/// levels.
#[rustfmt::skip]
static IQ2_PAIRS: [[f32; 2]; 32] = [
    [-63., -23.], [-63., 13.],
    [-40., -63.], [-40., -10.], [-40., 13.], [-40., 47.],
    [-23., -40.], [-23., -23.], [-23., 1.], [-23., 13.], [-23., 28.],
    [-10., -63.], [-10., 1.], [-10., 13.], [-10., 47.],
    [1., -23.], [1., -10.], [1., 1.], [1., 13.], [1., 28.],
    [13., -40.], [13., -23.], [13., -10.], [13., 1.], [13., 13.],
    [28., -63.], [28., -23.], [28., 1.], [28., 28.], [28., 47.],
    [47., -23.], [47., 13.],
];

/// A block holds the factor, 2 bytes of shifts, 8 of scales, then 64 of codes.
pub fn iq2_k(block: &[u8; 76], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<16>(out) {
        let scale = unit * (f32::from(field::<4>(&block[4..], group)) - 8.);
        let codes = two_bit_codes(block, 12, group);
        IQ2.look_up(&codes, flag(&block[2..], group), scale, out);
    }
}

/// A block holds the factor, 2 bytes of shifts, 2 of the scales' signs, 8 of their sizes, 64 of low
/// bits, then 32 of third bits.
pub fn iq3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<16>(out) {
        let scale = unit * odd_scale(field::<4>(&block[6..], group), flag(&block[4..], group));
        let low = two_bit_codes(block, 14, group);
        let high = plane::<1, 16>(block, 78 + group % 2 * 16, group / 2);
        IQ3.look_up(&join(low, high, 2), flag(&block[2..], group), scale, out);
    }
}

/// A block holds the factor, 2 bytes of shifts, 12 of scales, then 128 of codes.
pub fn iq4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<16>(out) {
        let scale = unit * six_bit_scale(block, group);
        let codes = plane::<4, 16>(block, 16 + group / 2 * 16, group % 2);
        IQ4.look_up(&codes, flag(&block[2..], group), scale, out);
    }
}

/// A block holds the factor, 2 bytes of shifts, 12 of scales, 128 of nibbles, then 32 of fifth bits.
pub fn iq5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<16>(out) {
        let scale = unit * six_bit_scale(block, group);
        let low = nibbles(block, 16, group);
        let high = plane::<1, 16>(block, 144 + group % 2 * 16, group / 2);
        IQ5.look_up(&join(low, high, 4), flag(&block[2..], group), scale, out);
    }
}

/// A block holds the factor, 2 bytes of shifts, 16 of scales, 128 of nibbles, then 64 of high bits.
pub fn iq6_k(block: &[u8; 212], out: &mut [f32; 256]) {
    let unit = f16_at(block, 0);
    for (group, out) in groups::<16>(out) {
        let scale = unit * f32::from(block[4 + group] as i8);
        let low = nibbles(block, 20, group);
        let high = two_bit_codes(block, 148, group);
        IQ6.look_up(&join(low, high, 4), flag(&block[2..], group), scale, out);
    }
}

/// A block holds a byte of shifts, one of the scales' fifth bits, 4 of their nibbles, then 64 of
/// codes.
pub fn iq2_ks(block: &[u8; 70], unit: f32, out: &mut [f32; 256]) {
    for (group, out) in groups::<32>(out) {
        let scale = field::<4>(&block[2..], group) | (field::<1>(&block[1..], group) << 4);
        let scale = unit * (f32::from(scale) - 16.);
        let codes = plane::<2, 32>(block, 6 + group / 4 * 32, group % 4);
        IQ2.look_up(&codes, flag(block, group), scale, out);
    }
}

/// A block holds 2 bytes of high scale bits, 4 of low ones, 64 of nibbles, then 16 of fifth bits. Each
/// code gives two values, and nothing is shifted.
pub fn iq2_kl(block: &[u8; 86], unit: f32, out: &mut [f32; 256]) {
    for (group, out) in groups::<32>(out) {
        let scale = plane_field::<4, 4>(block, 2, group) | (field::<2>(block, group) << 4);
        let scale = unit * (f32::from(scale) - 32.);
        let low = plane::<4, 16>(block, 6 + group / 2 * 16, group % 2);
        let codes = join(low, plane::<1, 16>(block, 70, group), 4);
        for (pair, out) in groups::<2>(out) {
            fill(out, |i| scale * IQ2_PAIRS[usize::from(codes[pair] & 31)][i]);
        }
    }
}

/// A block holds a byte of the scales' fifth bits, one of shifts, 4 of the scales' nibbles, 64 of low
/// bits, then 32 of third bits.
pub fn iq3_ks(block: &[u8; 102], unit: f32, out: &mut [f32; 256]) {
    for (group, out) in groups::<32>(out) {
        let scale = plane_field::<4, 4>(block, 2, group) | (field::<1>(block, group) << 4);
        let scale = unit * (f32::from(scale) - 16.);
        let low = plane::<2, 32>(block, 6 + group / 4 * 32, group % 4);
        let high = plane::<1, 32>(block, 70, group);
        IQ3.look_up(&join(low, high, 2), flag(&block[1..], group), scale, out);
    }
}

/// A group is eight 16-bit words. Their lowest bits form its byte of scale and shift, and the Gray
/// code of the rest of each word gives four nibbles.
pub fn iq4_kss(block: &[u8; 128], unit: f32, out: &mut [f32; 256]) {
    for (group, out) in groups::<32>(out) {
        let words: [u16; 8] = array::from_fn(|word| u16_at(block, 16 * group + 2 * word));
        let byte = (0..8).fold(0, |byte, word| byte | ((words[word] as u8 & 1) << word));
        let (scale, is_shifted) = scale_and_shift(byte);
        let packed = words.map(|word| ((word & !1) ^ (word >> 1)).to_le_bytes());
        for (half, out) in groups::<16>(out) {
            let codes = plane::<4, 16>(packed.as_flattened(), 0, half);
            IQ4.look_up(&codes, is_shifted, unit * scale, out);
        }
    }
}

/// A block holds 8 bytes of scales and shifts, then 128 of codes.
pub fn iq4_ks(block: &[u8; 136], unit: f32, out: &mut [f32; 256]) {
    for (group, out) in groups::<32>(out) {
        let (scale, is_shifted) = scale_and_shift(block[group]);
        for (half, out) in groups::<16>(out) {
            let codes = plane::<4, 16>(block, 8 + 16 * group, half);
            IQ4.look_up(&codes, is_shifted, unit * scale, out);
        }
    }
}

/// A block holds 8 bytes of scales and shifts, 128 of nibbles, then 32 of fifth bits.
pub fn iq5_ks(block: &[u8; 168], unit: f32, out: &mut [f32; 256]) {
    for (group, out) in groups::<32>(out) {
        let (scale, is_shifted) = scale_and_shift(block[group]);
        let low = plane::<4, 32>(block, 8 + group / 2 * 32, group % 2);
        let high = plane::<1, 32>(block, 136, group);
        IQ5.look_up(&join(low, high, 4), is_shifted, unit * scale, out);
    }
}

/// The scales of IQ3_K are the odd numbers from -31 to 31.
#[inline(always)]
pub fn odd_scale(size: u8, is_negative: bool) -> f32 {
    let odd = 2 * size as i8 + 1;
    f32::from(if is_negative { -odd } else { odd })
}

/// Splits a byte whose lowest bit is the shift, and whose other bits give an odd scale.
#[inline(always)]
pub fn scale_and_shift(byte: u8) -> (f32, bool) {
    (f32::from(byte & !1) - 127., byte & 1 == 1)
}

/// Reads 4 bytes of high bits and 8 of nibbles, which follow the factor and the shifts.
#[inline(always)]
fn six_bit_scale(block: &[u8], group: usize) -> f32 {
    f32::from(field::<4>(&block[8..], group) | (field::<2>(&block[4..], group) << 4)) - 32.
}

/// Reads a group's share of 128 bytes, in which each quarter holds two planes of 32 values.
#[inline(always)]
fn nibbles(block: &[u8], at: usize, group: usize) -> [u8; 16] {
    plane::<4, 16>(block, at + group / 4 * 32 + group % 2 * 16, group / 2 % 2)
}
