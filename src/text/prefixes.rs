//! Reads as little of a text as the chunks need, within a bound on memory.

use anyhow::{Result, anyhow};

use super::joined::{Prefix, Text};
use super::tokenizer::NoRoom;

/// Prose has about four bytes per token, so the first read is usually enough.
const BYTES_PER_TOKEN: usize = 5;
/// While a text is decoded or normalized, it takes up to this many times its size.
const COPIES_OF_TEXT: usize = 3;

/// Reads ever longer prefixes until `cut` makes `enough` items of one, or the text ends. `cut` gets
/// the memory that the prefix leaves.
pub fn read_enough<T>(
    text: &Text,
    memory: usize,
    expected_tokens: usize,
    enough: usize,
    cut: impl Fn(&Prefix, usize) -> Result<Vec<T>, NoRoom>,
) -> Result<(Vec<T>, Prefix)> {
    let longest = memory / COPIES_OF_TEXT;
    let mut len = expected_tokens.saturating_mul(BYTES_PER_TOKEN);
    loop {
        let prefix = text.prefix(len.min(longest))?;
        let room = memory.saturating_sub(COPIES_OF_TEXT * prefix.bytes.len());
        match cut(&prefix, room) {
            Ok(items) if prefix.is_whole || items.len() >= enough => return Ok((items, prefix)),
            Ok(_) if len < longest => len = len.saturating_mul(2),
            _ => return Err(too_long(memory)),
        }
    }
}

pub fn too_long(memory: usize) -> anyhow::Error {
    anyhow!(
        "the text is too long to tokenize in the {} MiB of memory that are left; \
         take fewer chunks of it with --chunks, or raise --memory-limit",
        memory >> 20
    )
}
