//! How each type stores its scales. The decoders describe the layouts.
//!
//! ```text
//! a group's step   = unit · factor · (multiple + offset)
//! a group's origin = −min_unit · min,  or  −step · the level of zero
//! ```
//!
//! The units are `f16` values that a whole block shares.

use half::f16;

use super::encoders::write_planes;
use super::types::GgmlType::{self, *};

/// The most groups in a block.
pub const MOST_GROUPS: usize = 16;

#[derive(Clone, Copy)]
pub struct Scaling {
    /// Neighbouring values that share a step.
    pub group_len: usize,
    /// The level that stands for zero, or `None` in a type with minimums.
    pub zero_level: Option<f32>,
    /// The least and the greatest multiple. Minimums have the same range.
    pub multiples: [f32; 2],
    pub offset: f32,
    pub factor: f32,
    /// Writes the scales into a block of zeros.
    pub write: fn(&BlockScales, &mut [u8]),
}

#[derive(Clone, Copy, Default)]
pub struct BlockScales {
    pub unit: f16,
    pub min_unit: f16,
    /// Each group's multiple, counted from the least.
    pub multiples: [u16; MOST_GROUPS],
    pub mins: [u16; MOST_GROUPS],
}

impl Scaling {
    pub(super) fn of(ty: GgmlType) -> Option<Self> {
        const ONE: [f32; 2] = [1.0, 1.0];
        let plain = |group_len, zero_level, multiples, write| Self {
            group_len,
            zero_level,
            multiples,
            offset: 0.0,
            factor: 1.0,
            write,
        };
        let grid = |group_len, factor, write| Self {
            offset: 0.5,
            factor,
            ..plain(group_len, Some(0.0), [0.0, 15.0], write)
        };
        Some(match ty {
            Q4_0 => plain(32, Some(8.0), ONE, unit_first),
            Q5_0 => plain(32, Some(16.0), ONE, unit_first),
            Q8_0 => plain(32, Some(127.0), ONE, unit_first),
            IQ4_NL => plain(32, Some(0.0), ONE, unit_first),
            Q4_1 | Q5_1 => plain(32, None, ONE, q4_1),
            Q2_K => plain(16, None, [0.0, 15.0], q2_k),
            Q3_K => plain(16, Some(4.0), [-32.0, 31.0], q3_k),
            Q4_K | Q5_K => plain(32, None, [0.0, 63.0], q4_k),
            Q6_K => plain(16, Some(32.0), [-128.0, 127.0], q6_k),
            IQ4_XS => plain(32, Some(0.0), [-32.0, 31.0], iq4_xs),
            IQ2_XXS => grid(32, 0.25, in_top_nibbles::<9, 8>),
            IQ2_XS => grid(16, 0.25, in_nibbles::<66>),
            IQ2_S => grid(16, 0.25, in_nibbles::<74>),
            IQ3_XXS => grid(32, 0.5, in_top_nibbles::<69, 4>),
            IQ3_S => grid(32, 2.0, in_nibbles::<106>),
            _ => return None,
        })
    }
}

fn put(block: &mut [u8], at: usize, value: f16) {
    block[at..at + 2].copy_from_slice(&value.to_le_bytes());
}

fn unit_first(scales: &BlockScales, block: &mut [u8]) {
    put(block, 0, scales.unit);
}

fn q4_1(scales: &BlockScales, block: &mut [u8]) {
    unit_first(scales, block);
    put(block, 2, -scales.min_unit);
}

fn q2_k(scales: &BlockScales, block: &mut [u8]) {
    write_planes::<4, 16>(&[scales.multiples, scales.mins].concat(), 0, block);
    put(block, 80, scales.unit);
    put(block, 82, scales.min_unit);
}

fn q3_k(scales: &BlockScales, block: &mut [u8]) {
    write_planes::<4, 8>(&scales.multiples, 0, &mut block[96..]);
    write_planes::<2, 4>(&scales.multiples, 4, &mut block[104..]);
    put(block, 108, scales.unit);
}

fn q4_k(scales: &BlockScales, block: &mut [u8]) {
    unit_first(scales, block);
    put(block, 2, scales.min_unit);
    for (half, values) in [scales.multiples, scales.mins].into_iter().enumerate() {
        for group in 0..4 {
            let (early, late) = (values[group] as u8, values[4 + group] as u8);
            block[4 + 4 * half + group] = early | (late >> 4 << 6);
            block[12 + group] |= (late & 15) << (4 * half);
        }
    }
}

fn q6_k(scales: &BlockScales, block: &mut [u8]) {
    block[192..208].copy_from_slice(&scales.multiples.map(|multiple| multiple as u8 ^ 0x80));
    put(block, 208, scales.unit);
}

fn iq4_xs(scales: &BlockScales, block: &mut [u8]) {
    unit_first(scales, block);
    write_planes::<2, 1>(&scales.multiples[..8], 4, &mut block[2..]);
    write_planes::<4, 1>(&scales.multiples[..8], 0, &mut block[4..]);
}

/// The multiples fill the block from byte `AT` to its end.
fn in_nibbles<const AT: usize>(scales: &BlockScales, block: &mut [u8]) {
    unit_first(scales, block);
    write_planes::<4, 1>(&scales.multiples, 0, &mut block[AT..]);
}

/// Each of eight multiples is the top half of a byte.
fn in_top_nibbles<const AT: usize, const APART: usize>(scales: &BlockScales, block: &mut [u8]) {
    unit_first(scales, block);
    for (group, multiple) in scales.multiples[..8].iter().enumerate() {
        block[AT + group * APART] = (multiple << 4) as u8;
    }
}
