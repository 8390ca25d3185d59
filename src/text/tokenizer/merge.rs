//! The loop that BPE and SentencePiece share, which merges the best pair of adjacent symbols until none is left.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::vocab::characters;

const NO_PAIR: u32 = u32::MAX;
/// The length at which a piece is cut, so that offsets fit in 32 bits.
const MAX_PIECE_BYTES: usize = 1 << 31;

/// A run of bytes, stored at the offset of its first byte.
#[derive(Clone, Copy)]
struct Symbol {
    previous: u32,
    end: u32,
    /// The rank of the pair that it forms with the next symbol.
    rank: u32,
}

/// Scratch space, kept from piece to piece.
#[derive(Default)]
pub struct Merger {
    symbols: Vec<Symbol>,
    /// Pairs as `rank << 32 | offset`. An entry is stale once its symbol has another rank.
    queue: BinaryHeap<Reverse<u64>>,
}

impl Merger {
    /// Starts from characters and joins the pair of lowest rank, the leftmost on a tie, until none
    /// has a rank. `rank` gets a pair's bytes and the length of its left half. `emit` gets the
    /// final symbols.
    pub fn run(
        &mut self,
        piece: &[u8],
        mut rank: impl FnMut(&[u8], usize) -> Option<u32>,
        mut emit: impl FnMut(&[u8]),
    ) {
        for piece in piece.chunks(MAX_PIECE_BYTES) {
            self.start(piece);
            let mut start = 0;
            while start < piece.len() {
                self.rank_pair(piece, start, &mut rank);
                start = self.end(start);
            }
            while let Some(Reverse(entry)) = self.queue.pop() {
                let left = entry as u32 as usize;
                if self.symbols[left].rank == (entry >> 32) as u32 {
                    self.join(left);
                    self.rank_pair(piece, left, &mut rank);
                    if left > 0 {
                        self.rank_pair(piece, self.symbols[left].previous as usize, &mut rank);
                    }
                }
            }
            let mut start = 0;
            while start < piece.len() {
                emit(&piece[start..self.end(start)]);
                start = self.end(start);
            }
        }
    }

    fn start(&mut self, piece: &[u8]) {
        self.symbols.clear();
        self.symbols.reserve(piece.len());
        let mut previous = 0;
        for character in characters(piece) {
            let start = self.symbols.len();
            let end = start + character.len();
            let symbol = Symbol {
                previous,
                end: end as u32,
                rank: NO_PAIR,
            };
            self.symbols.resize(end, symbol);
            previous = start as u32;
        }
    }

    fn end(&self, start: usize) -> usize {
        self.symbols[start].end as usize
    }

    fn join(&mut self, left: usize) {
        let right = self.end(left);
        let end = self.end(right);
        self.symbols[right].rank = NO_PAIR;
        self.symbols[left].end = end as u32;
        if let Some(next) = self.symbols.get_mut(end) {
            next.previous = left as u32;
        }
    }

    fn rank_pair(
        &mut self,
        piece: &[u8],
        left: usize,
        rank: &mut impl FnMut(&[u8], usize) -> Option<u32>,
    ) {
        let right = self.end(left);
        let found = self
            .symbols
            .get(right)
            .and_then(|next| rank(&piece[left..next.end as usize], right - left));
        let pair_rank = found.unwrap_or(NO_PAIR);
        self.symbols[left].rank = pair_rank;
        if pair_rank != NO_PAIR {
            self.queue
                .push(Reverse(u64::from(pair_rank) << 32 | left as u64));
        }
    }
}

const HASH_BITS: u32 = 22;

/// The pairs of characters that are adjacent in some token, as a hashed bit set. A collision only loses a cut.
///
/// A vocabulary without a pre-tokenizer can cut a text between any other pair without changing its tokens. That keeps
/// the merge queue short, and lets the start of a text be tokenized without the rest.
pub struct Bigrams(Vec<u64>);

impl Bigrams {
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
