//! The limits on one record, which are checked before it is parsed.

use anyhow::{Result, ensure};

/// Some data sets hold all their text in one row, of some dozens of megabytes.
const MOST_BYTES: usize = 256 << 20;
/// Copies of a conversation's text that are held while it is rendered and tokenized.
const MEMORY_PER_BYTE: usize = 12;
/// Bytes that all copies of a parsed object take, and of any other value, besides their text.
const MEMORY_PER_OBJECT: usize = 2048;
const MEMORY_PER_VALUE: usize = 256;

/// What is left for the rest of one record.
#[derive(Clone, Copy)]
pub struct Allowance {
    bytes: usize,
    memory: usize,
}

impl Allowance {
    pub fn new(memory: usize) -> Self {
        Self {
            bytes: MOST_BYTES,
            memory,
        }
    }

    /// A record that is longer than this is refused whatever it holds.
    pub fn longest(self) -> usize {
        self.bytes.min(self.memory / MEMORY_PER_BYTE)
    }

    /// Braces and commas count within strings too, since a string may hold the messages as JSON.
    pub fn spend(&mut self, text: &[u8]) -> Result<()> {
        ensure!(
            text.len() <= self.bytes,
            "the record is longer than the limit of 256 MiB; split it, or give its text to -f"
        );
        let cost = |byte: &u8| match byte {
            b'{' => MEMORY_PER_OBJECT,
            b'[' | b',' => MEMORY_PER_VALUE,
            _ => MEMORY_PER_BYTE,
        };
        let cost: usize = text.iter().map(cost).sum();
        ensure!(
            cost <= self.memory,
            "the record is too long for the memory that is left; raise --memory-limit"
        );
        self.bytes -= text.len();
        self.memory -= cost;
        Ok(())
    }
}
