//! A list of strings with a reverse index, in three allocations: vocabularies have up to half a million.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::gguf::Metadata;

/// Positions take the low bits of a slot. The rest holds hash bits, which spare most string comparisons.
const POSITION_BITS: u32 = 24;
const POSITION_MASK: u32 = (1 << POSITION_BITS) - 1;
const VACANT: u32 = u32::MAX;

#[derive(Default)]
pub struct StringTable {
    bytes: Vec<u8>,
    ends: Vec<u32>,
    /// Open addressing with linear probing; a power of two in length and never full.
    slots: Vec<u32>,
    /// Random, so that no file can be made to collide.
    seed: u64,
}

impl StringTable {
    pub fn from_key(metadata: &Metadata, key: &str) -> Result<Option<Self>> {
        let Some(array) = metadata.array(key)? else {
            return Ok(None);
        };
        let strings = || {
            array
                .strings()
                .with_context(|| format!("key {key} is not an array of strings"))
        };
        let total: usize = strings()?.map(<[u8]>::len).sum();
        ensure!(
            array.len() < POSITION_MASK as usize && u32::try_from(total).is_ok(),
            "key {key} is too large: it has {} strings of {total} bytes in all",
            array.len()
        );
        let mut table = Self {
            bytes: Vec::with_capacity(total),
            ends: Vec::with_capacity(array.len()),
            slots: vec![VACANT; (array.len() * 3 / 2 + 1).next_power_of_two()],
            seed: RandomState::new().hash_one(0),
        };
        strings()?.for_each(|string| table.push(string));
        Ok(Some(table))
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, position: u32) -> &[u8] {
        let start = position
            .checked_sub(1)
            .map_or(0, |previous| self.ends[previous as usize]);
        &self.bytes[start as usize..self.ends[position as usize] as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len() as u32).map(|position| self.get(position))
    }

    /// The first position that holds `string`.
    pub fn find(&self, string: &[u8]) -> Option<u32> {
        if self.slots.is_empty() {
            return None;
        }
        let slot = self.slots[self.probe(string).0];
        (slot != VACANT).then_some(slot & POSITION_MASK)
    }

    fn push(&mut self, string: &[u8]) {
        let (index, tag) = self.probe(string);
        if self.slots[index] == VACANT {
            self.slots[index] = tag | self.len() as u32;
        }
        self.bytes.extend(string);
        self.ends.push(self.bytes.len() as u32);
    }

    /// The slot where `string` is or would go, and its hash bits.
    fn probe(&self, string: &[u8]) -> (usize, u32) {
        let hash = xxh3_64_with_seed(string, self.seed);
        let tag = (hash >> 32) as u32 & !POSITION_MASK;
        let mask = self.slots.len() - 1;
        let mut index = hash as usize & mask;
        loop {
            let slot = self.slots[index];
            if slot == VACANT
                || (slot & !POSITION_MASK == tag && self.get(slot & POSITION_MASK) == string)
            {
                return (index, tag);
            }
            index = (index + 1) & mask;
        }
    }
}
