//! Field access shared by the decoders. All is inlined, so that constant sizes remove the bounds
//! checks.

use std::array;

#[inline(always)]
pub fn bytes_at<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&block[at..at + N]);
    bytes
}

#[inline(always)]
pub fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(bytes_at(block, at))
}

#[inline(always)]
pub fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes_at(block, at))
}

/// Converts in software, because for one value the hardware path costs a feature test and a call.
#[inline(always)]
pub fn f16_at(block: &[u8], at: usize) -> f32 {
    half::f16::from_bits(u16_at(block, at)).to_f32_const()
}

/// Reads field `index` of a run of `BITS`-bit fields that starts in the low bits of the first byte.
#[inline(always)]
pub fn field<const BITS: usize>(bytes: &[u8], index: usize) -> u8 {
    (bytes[index * BITS / 8] >> (index * BITS % 8)) & ((1 << BITS) - 1)
}

/// Whether bit `index` is set, counting as [`field`] does.
#[inline(always)]
pub fn flag(bytes: &[u8], index: usize) -> bool {
    field::<1>(bytes, index) == 1
}

/// Reads the `BITS`-bit field `index` of each of the `N` bytes at `at`.
#[inline(always)]
pub fn plane<const BITS: usize, const N: usize>(block: &[u8], at: usize, index: usize) -> [u8; N] {
    let mut fields = bytes_at::<N>(block, at);
    for byte in &mut fields {
        *byte = (*byte >> (index * BITS)) & ((1 << BITS) - 1);
    }
    fields
}

/// Reads field `index` of the `N` bytes at `at`, counting through their lowest [`plane`] first.
#[inline(always)]
pub fn plane_field<const BITS: usize, const N: usize>(block: &[u8], at: usize, index: usize) -> u8 {
    (block[at + index % N] >> (index / N * BITS)) & ((1 << BITS) - 1)
}

/// Puts each code's `high` bits above its `low_bits` low ones.
#[inline(always)]
pub fn join<const N: usize>(mut low: [u8; N], high: [u8; N], low_bits: u32) -> [u8; N] {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << low_bits;
    }
    low
}

/// Returns the bits of a byte, lowest first. It uses a table, because SSE2 cannot shift each lane
/// by its own amount.
#[inline(always)]
pub fn spread(byte: u8) -> [u8; 8] {
    static BITS: [u64; 256] = {
        let mut table = [0; 256];
        let mut byte = 1;
        while byte < 256 {
            table[byte] = (table[byte / 2] << 8) | (byte as u64 & 1);
            byte += 1;
        }
        table
    };
    BITS[usize::from(byte)].to_le_bytes()
}

/// Sets `out[i]` to `value(i)`.
#[inline(always)]
pub fn fill<const N: usize>(out: &mut [f32; N], value: impl Fn(usize) -> f32) {
    for (index, out) in out.iter_mut().enumerate() {
        *out = value(index);
    }
}

/// Cuts `out` into runs of `N` values, and numbers them.
#[inline(always)]
pub fn groups<const N: usize>(out: &mut [f32]) -> impl Iterator<Item = (usize, &mut [f32; N])> {
    out.as_chunks_mut().0.iter_mut().enumerate()
}

/// Looks up the low nibbles of `codes`, then the high ones.
#[inline(always)]
pub fn look_up_nibbles(codes: &[u8], levels: &[f32; 16], scale: f32, out: &mut [f32]) {
    let scaled: [f32; 16] = array::from_fn(|level| scale * levels[level]);
    let (low, high) = out.split_at_mut(codes.len());
    for ((code, low), high) in codes.iter().zip(low).zip(high) {
        *low = scaled[usize::from(code & 15)];
        *high = scaled[usize::from(code >> 4)];
    }
}
