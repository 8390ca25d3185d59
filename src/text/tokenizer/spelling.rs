//! How vocabularies spell characters, spaces and raw bytes.

use super::table::StringTable;

/// Cuts bytes into characters by their first byte alone, as llama.cpp does, so any bytes will do.
pub fn characters(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = match text.first()? {
            ..0xC0 => 1,
            0xC0..0xE0 => 2,
            0xE0..0xF0 => 3,
            0xF0.. => 4,
        };
        let (character, rest) = text.split_at(text.len().min(len));
        text = rest;
        Some(character)
    })
}

/// Appends a text with its spaces spelled as SentencePiece spells them.
pub fn mark_spaces(text: &[u8], out: &mut Vec<u8>) {
    for &byte in text {
        match byte {
            b' ' => out.extend("\u{2581}".as_bytes()),
            _ => out.push(byte),
        }
    }
}

/// Finds the token `<0xXX>` that stands for a raw byte.
pub fn byte_token(tokens: &StringTable, byte: u8) -> Option<u32> {
    tokens.find(format!("<0x{byte:02X}>").as_bytes())
}
