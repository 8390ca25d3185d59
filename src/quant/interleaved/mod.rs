//! ik_llama.cpp's `_R4`, `_R8` and `_R16` types, which store that many rows as a group.
//!
//! A block holds the same columns of all rows of the group, with the rows taking turns in each of its
//! fields. The values follow the formulas of the type without the suffix. Each decoder picks out the
//! fields of one `row` of the group and leaves the others alone, so rows can be read in any order and
//! none is decoded twice.
//!
//! In the codes, the rows take turns with words of four bytes. A word holds a run of four neighbouring codes in the
//! lowest bits of its bytes, another run in the next bits, and so on. So 32 codes of a row lie in
//! eight such slots, which are numbered through its words.

pub mod i_quants;
pub mod ik_quants;
pub mod k_quants;
pub mod simple;

use crate::quant::bits::{plane_field, u32_at};

/// The slot of each run of four codes. Each type has the order that suits ik_llama.cpp's products.
type SlotOrder = [usize; 8];

const IN_ORDER: SlotOrder = [0, 1, 2, 3, 4, 5, 6, 7];
const HALVES_ZIPPED: SlotOrder = [0, 4, 1, 5, 2, 6, 3, 7];
const QUARTERS_ZIPPED: SlotOrder = [0, 2, 1, 3, 4, 6, 5, 7];
const EVEN_FIRST: SlotOrder = [0, 2, 4, 6, 1, 3, 5, 7];

/// Reads `BITS` bits for each of the 32 values from `32 × part` on, in one of `ROWS` rows. The codes
/// of all parts start at `at`.
#[inline(always)]
fn codes<const BITS: usize, const ROWS: usize>(
    block: &[u8],
    at: usize,
    part: usize,
    row: usize,
    order: SlotOrder,
) -> [u8; 32] {
    let part_bytes = 4 * BITS * ROWS;
    let words = &block[at + part * part_bytes..][..part_bytes];
    let mask = ((1 << BITS) - 1) * 0x0101_0101;
    let mut runs = [[0; 4]; 8];
    for (run, slot) in runs.iter_mut().zip(order) {
        let word = u32_at(words, 4 * (slot * BITS / 8 * ROWS + row % ROWS));
        *run = ((word >> (slot * BITS % 8)) & mask).to_le_bytes();
    }
    bytemuck::cast(runs)
}

/// Reads one of 64 signed scales from 16 bytes of high bits and 32 of nibbles.
#[inline(always)]
fn six_bit_scale(block: &[u8], at: usize, index: usize) -> f32 {
    let high = plane_field::<2, 16>(block, at, index);
    let low = plane_field::<4, 32>(block, at + 16, index);
    f32::from(low | (high << 4)) - 32.
}
