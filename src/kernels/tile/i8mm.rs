//! Arm's 8-bit matrix instructions, which multiply 2 x 8 bytes by 8 x 2.
//!
//! A 16-bit value is 256 times a signed high byte, plus an unsigned low byte. So, modulo 2^32,
//!
//! ```text
//! a . b = 65536 (a_high . b_high) + 256 (a_low . b_high + b_low . a_high) + a_low . b_low
//! ```
//!
//! Four instructions then do 32 multiply-adds, for which NEON needs eight, and give the same bits.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::neon::NeonFloats;
use super::plain;
use super::sweep::sweep;
use super::{ByteProduct, Kernel, Tile};
use crate::kernels::scratch::Scratch;
use crate::kernels::simd::InstructionSet;

/// Tall, because the weights are split into bytes anew for each tile.
const ROWS: usize = 12;
const STRIP: usize = 16;
/// A block of 3 x 2 pairs has four sums for each, which leaves 8 of the 32 registers for operands.
const ROW_PAIRS: usize = 3;
const COLUMN_PAIRS: usize = 2;
/// Words of each row that one instruction takes: eight values.
const GROUP_WORDS: usize = 4;
/// Groups that are split at once, so that a tile's bytes stay in the L1 cache.
const GROUPS: usize = 128;

/// One group of two rows or columns: their low bytes, and then their high bytes.
type SplitPair = [uint8x16_t; 2];
/// Four lines of four columns, or one group of four rows.
type Words = [[u32; GROUP_WORDS]; 4];

pub fn available() -> Option<Kernel> {
    is_aarch64_feature_detected!("i8mm").then_some(Kernel {
        name: "i8mm",
        instructions: InstructionSet::BASELINE,
        tile_rows: ROWS,
        strip_width: STRIP,
        gains_from_strassen: true,
        bytes: ByteProduct::Signed,
        multiply_i8: multiply_bytes,
        multiply_i16: multiply,
        multiply_f32: sweep::<NeonFloats, ROWS, STRIP, 2>,
        interleave: plain::interleave::<STRIP>,
    })
}

#[target_feature(enable = "neon,i8mm")]
fn multiply(tile: &mut Tile) {
    const BLOCKS: usize = ROWS / (2 * ROW_PAIRS);
    let depth = tile.rows[0].len();
    let columns = tile.strips * STRIP;
    if !tile.resume {
        for row in 0..ROWS {
            tile.sums[row * tile.sums_stride..][..columns].fill(0);
        }
    }
    let mut rows = Scratch::<[SplitPair; ROW_PAIRS]>::with_len(BLOCKS * GROUPS); // (blocks, groups)
    let mut weights = Scratch::<[SplitPair; COLUMN_PAIRS]>::with_len(GROUPS);
    for start in (0..depth).step_by(GROUPS * GROUP_WORDS) {
        let end = depth.min(start + GROUPS * GROUP_WORDS);
        let weights = &mut weights[..(end - start).div_ceil(GROUP_WORDS)];
        for (pair, own) in tile.rows.chunks_exact(2).enumerate() {
            let split = rows[pair / ROW_PAIRS * GROUPS..].iter_mut();
            let groups = groups_of(&own[0][start..end]).zip(groups_of(&own[1][start..end]));
            for (split, (first, second)) in split.zip(groups) {
                split[pair % ROW_PAIRS] = split_rows(first, second);
            }
        }
        for column in (0..columns).step_by(2 * COLUMN_PAIRS) {
            let strip = &tile.panel[column / STRIP * tile.strip_len..];
            let (lines, _) = strip[start * STRIP..end * STRIP].as_chunks::<STRIP>();
            split_columns(lines, column % STRIP, weights);
            for (block, rows) in rows.chunks_exact(GROUPS).enumerate() {
                let first_sum = block * 2 * ROW_PAIRS * tile.sums_stride + column;
                add_block(rows, weights, &mut tile.sums[first_sum..], tile.sums_stride);
            }
        }
    }
}

/// Keeps 12 rows by 8 columns of sums in registers. One instruction takes two words of two rows and two columns.
#[target_feature(enable = "neon,i8mm")]
fn multiply_bytes(tile: &mut Tile) {
    const COLUMNS: usize = 8;
    let depth = tile.rows[0].len();
    let steps = depth.div_ceil(2);
    let mut rows = Scratch::<[[u32; 4]; ROWS / 2]>::with_len(steps); // (steps, pairs of rows)
    for (pair, own) in tile.rows.chunks_exact(2).enumerate() {
        for (step, pairs) in rows.iter_mut().enumerate() {
            let word = |row: usize, at: usize| own[row].get(2 * step + at).copied().unwrap_or(0);
            pairs[pair] = [word(0, 0), word(0, 1), word(1, 0), word(1, 1)];
        }
    }
    for column in (0..tile.strips * STRIP).step_by(COLUMNS) {
        let strip = &tile.panel[column / STRIP * tile.strip_len..][..depth * STRIP];
        let (lines, _) = strip.as_chunks::<STRIP>();
        let words_of = |line: &[u32; STRIP]| -> [uint32x4_t; 2] {
            cast(line.as_chunks::<COLUMNS>().0[column % STRIP / COLUMNS])
        };
        let mut sums = [[vdupq_n_u32(0); COLUMNS / 2]; ROWS / 2];
        // An odd last line stands in for the missing one too, where the rows have zeros.
        for (lines, rows) in lines.chunks(2).zip(rows.iter()) {
            let [a, b] = words_of(&lines[0]);
            let [c, d] = words_of(&lines[lines.len() - 1]);
            let columns = [
                vzip1q_u32(a, c),
                vzip2q_u32(a, c),
                vzip1q_u32(b, d),
                vzip2q_u32(b, d),
            ];
            for (sums, &rows) in sums.iter_mut().zip(rows) {
                for (sum, columns) in sums.iter_mut().zip(columns) {
                    *sum = smmla(*sum, cast(rows), columns);
                }
            }
        }
        let sums: [[[[u32; 2]; 2]; COLUMNS / 2]; ROWS / 2] = cast(sums);
        for row in 0..ROWS {
            let out = &mut tile.sums[row * tile.sums_stride + column..][..COLUMNS];
            for (at, out) in out.iter_mut().enumerate() {
                let earlier = if tile.resume { *out } else { 0 };
                *out = earlier.wrapping_add(sums[row / 2][at / 2][row % 2][at % 2]);
            }
        }
    }
}

#[inline]
#[target_feature(enable = "neon,i8mm")]
fn smmla(mut sum: uint32x4_t, rows: uint32x4_t, columns: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction is among the function's features, and touches only registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sum,
            in(vreg) rows,
            in(vreg) columns,
            options(nostack, preserves_flags),
        );
    }
    sum
}

/// The last group is filled up with zeros.
#[inline]
fn groups_of(words: &[u32]) -> impl Iterator<Item = [u32; GROUP_WORDS]> {
    let (whole, rest) = words.as_chunks();
    let last = std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0));
    let last = (!rest.is_empty()).then_some(last);
    whole.iter().copied().chain(last)
}

#[inline]
#[target_feature(enable = "neon")]
fn split_rows(first: [u32; GROUP_WORDS], second: [u32; GROUP_WORDS]) -> SplitPair {
    // The values get the order that `split_group` gives those of the weights.
    let front = cast([first[0], first[1], second[0], second[1]]);
    let back = cast([first[2], first[3], second[2], second[3]]);
    [vtrn1q_u8(front, back), vtrn2q_u8(front, back)]
}

/// Splits four columns of a strip. The last group may get any values where the rows have zeros.
#[inline]
#[target_feature(enable = "neon")]
fn split_columns(lines: &[[u32; STRIP]], column: usize, out: &mut [[SplitPair; COLUMN_PAIRS]]) {
    let words_of = |line: &[u32; STRIP]| line.as_chunks().0[column / 4];
    let (whole, rest) = lines.as_chunks::<GROUP_WORDS>();
    for (out, lines) in out.iter_mut().zip(whole) {
        *out = split_group(lines.each_ref().map(words_of));
    }
    if let Some(last) = rest.last() {
        let line = |index: usize| words_of(rest.get(index).unwrap_or(last));
        out[whole.len()] = split_group(std::array::from_fn(line));
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn split_group(lines: Words) -> [SplitPair; COLUMN_PAIRS] {
    let [a, b, c, d]: [uint32x4_t; 4] = cast(lines);
    let split = |front: uint32x4_t, back: uint32x4_t| {
        [
            vtrn1q_u8(cast(front), cast(back)),
            vtrn2q_u8(cast(front), cast(back)),
        ]
    };
    [
        split(vzip1q_u32(a, b), vzip1q_u32(c, d)),
        split(vzip2q_u32(a, b), vzip2q_u32(c, d)),
    ]
}

/// Adds the products of six rows and four columns to `out`.
#[target_feature(enable = "neon,i8mm")]
fn add_block(
    rows: &[[SplitPair; ROW_PAIRS]],
    weights: &[[SplitPair; COLUMN_PAIRS]],
    out: &mut [u32],
    stride: usize,
) {
    let mut sums = [[[vdupq_n_u32(0); 4]; COLUMN_PAIRS]; ROW_PAIRS];
    for (rows, &weights) in rows.iter().zip(weights) {
        for (sums, &rows) in sums.iter_mut().zip(rows) {
            for (sums, columns) in sums.iter_mut().zip(weights) {
                *sums = add_byte_products(*sums, rows, columns);
            }
        }
    }
    for (pair, [left, right]) in sums.into_iter().enumerate() {
        let [left, right]: [[u32; 4]; 2] = cast([join(left), join(right)]);
        for row in 0..2 {
            let own = 2 * row;
            let products = [left[own], left[own + 1], right[own], right[own + 1]];
            let out = &mut out[(2 * pair + row) * stride..][..products.len()];
            for (out, product) in out.iter_mut().zip(products) {
                *out = out.wrapping_add(product);
            }
        }
    }
}

/// In assembly, because these instructions have no stable intrinsics.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn add_byte_products(sums: [uint32x4_t; 4], a: SplitPair, b: SplitPair) -> [uint32x4_t; 4] {
    let [mut high, mut mixed, mut transposed, mut low] = sums;
    // SAFETY: the instructions are among the function's features, and touch only registers.
    unsafe {
        asm!(
            "smmla {high:v}.4s, {a_high:v}.16b, {b_high:v}.16b",
            "usmmla {mixed:v}.4s, {a_low:v}.16b, {b_high:v}.16b",
            "usmmla {transposed:v}.4s, {b_low:v}.16b, {a_high:v}.16b",
            "ummla {low:v}.4s, {a_low:v}.16b, {b_low:v}.16b",
            high = inout(vreg) high,
            mixed = inout(vreg) mixed,
            transposed = inout(vreg) transposed,
            low = inout(vreg) low,
            a_low = in(vreg) a[0],
            a_high = in(vreg) a[1],
            b_low = in(vreg) b[0],
            b_high = in(vreg) b[1],
            // With `pure` and `nomem`, the compiler would hoist the loads and run out of registers.
            options(nostack, preserves_flags),
        );
    }
    [high, mixed, transposed, low]
}

/// Adds up the four byte products into the 2 x 2 sums, row by row.
#[inline]
#[target_feature(enable = "neon")]
fn join([high, mixed, transposed, low]: [uint32x4_t; 4]) -> uint32x4_t {
    let [a, b, c, d]: [u32; 4] = cast(transposed);
    let middle = vaddq_u32(mixed, cast([a, c, b, d]));
    let upper = vaddq_u32(vshlq_n_u32::<8>(high), middle);
    vaddq_u32(vshlq_n_u32::<8>(upper), low)
}
