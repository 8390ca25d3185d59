//! A list of strings with a reverse index, in three allocations: vocabularies have up to half a
//! million.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::gguf::{Array, Metadata};

/// Positions take the low bits of a slot. The rest holds hash bits, which spare most string
/// comparisons.
const POSITION_BITS: u32 = 24;
const POSITION_MASK: u32 = (1 << POSITION_BITS) - 1;
const VACANT: u32 = u32::MAX;

#[derive(Default)]
pub struct StringTable {
    bytes: Vec<u8>,
    ends: Vec<u32>,
    /// The index uses open addressing with linear probing. Its length is a power of two, and it is
    /// never full.
    slots: Vec<u32>,
    /// The seed is random, so that no file can be made to collide.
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
        for string in strings()? {
            table.push(string);
        }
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

    /// Returns the first position that holds `string`.
    pub fn find(&self, string: &[u8]) -> Option<u32> {
        if self.slots.is_empty() {
            return None;
        }
        let (index, _) = self.probe(string);
        match self.slots[index] {
            VACANT => None,
            slot => Some(slot & POSITION_MASK),
        }
    }

    fn push(&mut self, string: &[u8]) {
        let (index, tag) = self.probe(string);
        if self.slots[index] == VACANT {
            self.slots[index] = tag | self.len() as u32;
        }
        self.bytes.extend(string);
        self.ends.push(self.bytes.len() as u32);
    }

    /// Returns the index of the slot where `string` is or would go, and its hash bits.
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

/// Looks up an optional array that must have a value for each token.
pub fn per_token<'a>(
    metadata: &'a Metadata,
    key: &str,
    tokens: &StringTable,
) -> Result<Option<&'a Array>> {
    let array = metadata.array(key)?;
    let len = array.map_or(tokens.len(), Array::len);
    ensure!(
        len >= tokens.len(),
        "key {key} has {len} values for {} tokens",
        tokens.len()
    );
    Ok(array)
}
