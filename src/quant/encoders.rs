//! Writes the codes of one block, and no other bit of it. The decoders describe each layout.

use super::bits::u32_at;

/// The sign bit of a code in a grid type.
pub const MINUS: u16 = 1 << 15;

/// Takes one code for each value of the block.
pub type Encoder = fn(codes: &[u16], block: &mut [u8]);

pub fn q4_0(codes: &[u16], block: &mut [u8]) {
    write_planes::<4, 16>(codes, 0, &mut block[2..]);
}

pub fn q4_1(codes: &[u16], block: &mut [u8]) {
    write_planes::<4, 16>(codes, 0, &mut block[4..]);
}

pub fn q5_0(codes: &[u16], block: &mut [u8]) {
    write_planes::<1, 1>(codes, 4, &mut block[2..]);
    write_planes::<4, 16>(codes, 0, &mut block[6..]);
}

pub fn q5_1(codes: &[u16], block: &mut [u8]) {
    q5_0(codes, &mut block[2..]);
}

/// The level −128 is left out, as llama.cpp leaves it out.
pub fn q8_0(codes: &[u16], block: &mut [u8]) {
    for (byte, &code) in block[2..].iter_mut().zip(codes) {
        *byte = (code as u8).wrapping_sub(127);
    }
}

pub fn q2_k(codes: &[u16], block: &mut [u8]) {
    write_planes::<2, 32>(codes, 0, &mut block[16..]);
}

pub fn q3_k(codes: &[u16], block: &mut [u8]) {
    write_planes::<1, 32>(codes, 2, block);
    write_planes::<2, 32>(codes, 0, &mut block[32..]);
}

pub fn q4_k(codes: &[u16], block: &mut [u8]) {
    write_planes::<4, 32>(codes, 0, &mut block[16..]);
}

pub fn q5_k(codes: &[u16], block: &mut [u8]) {
    write_planes::<1, 32>(codes, 4, &mut block[16..]);
    write_planes::<4, 32>(codes, 0, &mut block[48..]);
}

pub fn q6_k(codes: &[u16], block: &mut [u8]) {
    write_planes::<4, 64>(codes, 0, block);
    write_planes::<2, 32>(codes, 4, &mut block[128..]);
}

pub fn iq4_xs(codes: &[u16], block: &mut [u8]) {
    write_planes::<4, 16>(codes, 0, &mut block[8..]);
}

pub fn iq2_xxs(codes: &[u16], block: &mut [u8]) {
    for (codes, bytes) in codes.chunks(32).zip(block[2..].chunks_mut(8)) {
        write_planes::<8, 1>(&points::<4>(codes), 0, bytes);
        write_signs_below_scale(codes, &mut bytes[4..]);
    }
}

pub fn iq2_xs(codes: &[u16], block: &mut [u8]) {
    for (run, bytes) in codes.chunks(8).zip(block[2..].chunks_mut(2)) {
        let word = (run[0] & !MINUS) | (u16::from(seven_signs(run)) << 9);
        bytes.copy_from_slice(&word.to_le_bytes());
    }
}

pub fn iq2_s(codes: &[u16], block: &mut [u8]) {
    let points = points::<32>(codes);
    write_planes::<8, 1>(&points, 0, &mut block[2..]);
    write_planes::<1, 1>(codes, MINUS.ilog2(), &mut block[34..]);
    write_planes::<2, 1>(&points, 8, &mut block[66..]);
}

pub fn iq3_xxs(codes: &[u16], block: &mut [u8]) {
    write_planes::<8, 1>(&points::<64>(codes), 0, &mut block[2..]);
    for (codes, word) in codes.chunks(32).zip(block[66..].chunks_mut(4)) {
        write_signs_below_scale(codes, word);
    }
}

pub fn iq3_s(codes: &[u16], block: &mut [u8]) {
    let points = points::<64>(codes);
    write_planes::<8, 1>(&points, 0, &mut block[2..]);
    write_planes::<1, 1>(&points, 8, &mut block[66..]);
    write_planes::<1, 1>(codes, MINUS.ilog2(), &mut block[74..]);
}

/// Writes `BITS` bits of each code, from `first_bit` up. `N` codes fill the lowest plane of `N` bytes, the
/// next `N` the plane above it, and so on until those bytes are full.
#[inline(always)]
pub(super) fn write_planes<const BITS: usize, const N: usize>(
    codes: &[u16],
    first_bit: u32,
    out: &mut [u8],
) {
    let mask = (1 << BITS) - 1;
    let (outs, _) = out.as_chunks_mut::<N>();
    for (codes, out) in codes.chunks_exact(N * 8 / BITS).zip(outs) {
        *out = [0; N];
        for (plane, codes) in codes.chunks_exact(N).enumerate() {
            for (byte, code) in out.iter_mut().zip(codes) {
                *byte |= (((code >> first_bit) & mask) << (plane * BITS)) as u8;
            }
        }
    }
}

/// The indices of the block's `N` points. Each is repeated in the codes of all its values.
fn points<const N: usize>(codes: &[u16]) -> [u16; N] {
    std::array::from_fn(|point| codes[point * codes.len() / N] & !MINUS)
}

/// The first seven signs of a run. The eighth is their parity, and is not stored.
fn seven_signs(run: &[u16]) -> u8 {
    let mut signs = [0];
    write_planes::<1, 1>(run, MINUS.ilog2(), &mut signs);
    signs[0] & 127
}

/// A word holds the signs of four runs, and their scale in its top four bits.
fn write_signs_below_scale(codes: &[u16], bytes: &mut [u8]) {
    let mut word = u32_at(bytes, 0) >> 28 << 28;
    for (index, run) in codes.chunks(8).enumerate() {
        word |= u32::from(seven_signs(run)) << (7 * index);
    }
    bytes.copy_from_slice(&word.to_le_bytes());
}
