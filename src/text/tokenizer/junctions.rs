//! Where a text can be cut without changing its tokens, for vocabularies that do not split it into
//! words.
//!
//! No token spans two characters that are neighbours in none. Cutting there keeps the merge queue
//! short, and lets the start of a text be tokenized without the rest.

use super::spelling::characters;

const HASH_BITS: u32 = 22;

/// A hashed set of character pairs. A collision only loses a cut.
pub struct Junctions(Vec<u64>);

impl Junctions {
    pub fn new() -> Self {
        Self(vec![0; (1 << HASH_BITS) / 64])
    }

    pub fn insert(&mut self, left: &[u8], right: &[u8]) {
        let (word, bit) = Self::locate(left, right);
        self.0[word] |= bit;
    }

    pub fn split<'t>(&self, text: &'t [u8], on_piece: &mut dyn FnMut(&'t [u8])) {
        let mut start = 0;
        let mut end = 0;
        let mut previous = None;
        for character in characters(text) {
            if let Some(previous) = previous.replace(character) {
                let (word, bit) = Self::locate(previous, character);
                if self.0[word] & bit == 0 {
                    on_piece(&text[start..end]);
                    start = end;
                }
            }
            end += character.len();
        }
        if start < end {
            on_piece(&text[start..]);
        }
    }

    /// Returns the index of a pair's word in the set, and a mask for its bit.
    fn locate(left: &[u8], right: &[u8]) -> (usize, u64) {
        let pair = left
            .iter()
            .chain(right)
            .fold(0, |pair, &byte| pair << 8 | u64::from(byte));
        let hash = pair.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - HASH_BITS);
        (hash as usize / 64, 1 << (hash % 64))
    }
}
