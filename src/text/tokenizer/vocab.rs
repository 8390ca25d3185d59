//! A vocabulary's tokens: their table, their spellings and their types.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::gguf::{Array, Metadata};

/// Low bits of a slot that hold a position. The others hold hash bits, which spare most string comparisons.
const POSITION_BITS: u32 = 24;
const POSITION_MASK: u32 = (1 << POSITION_BITS) - 1;
const VACANT: u32 = u32::MAX;

/// A list of strings with a reverse index. It makes only three allocations, as it may hold half a million tokens.
#[derive(Default)]
pub struct StringTable {
    bytes: Vec<u8>,
    ends: Vec<u32>,
    /// A hash table with linear probing. Its length is a power of two, and it is never full.
    slots: Vec<u32>,
    /// A random seed, so that no file can be crafted to collide.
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

#[derive(Clone, Copy, PartialEq)]
pub enum TokenKind {
    Ordinary,
    /// A token that is recognised in a text only with `parse_special`.
    Control,
    /// A token that is always recognised.
    UserDefined,
}

const END_MARKERS: &str = "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> \
    <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> <|tool_response> \
    <EOT> _<EOT> [EOT] [EOS] <|eot|> <|ifm|im_end|> [e~[ <｜end▁of▁sentence｜>";

const CHANNEL_MARKERS: &str = "<|channel|> <|message|> <|start|> <|constrain|>";

/// Fill-in-the-middle tokens: the roles under which keys can name one, and the spellings to try if none does.
const INFILL_MARKERS: [(&str, &str); 6] = [
    (
        "fim_pre prefix",
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    ),
    (
        "fim_suf suffix",
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    ),
    (
        "fim_mid middle",
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    ),
    ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    (
        "fim_rep",
        "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ),
    ("fim_sep", "<|file_sep|>"),
];

/// Reads the token types, and corrects them by spelling as llama.cpp does when it loads a vocabulary.
pub fn token_kinds(metadata: &Metadata, tokens: &StringTable) -> Result<Vec<TokenKind>> {
    let mut kinds = declared_kinds(metadata, tokens)?;
    let has = |spelling: &str| tokens.find(spelling.as_bytes()).is_some();
    let mut set = |spelling: &str, kind| {
        if let Some(id) = tokens.find(spelling.as_bytes()) {
            kinds[id as usize] = kind;
        }
    };
    let is_named = |role| {
        let id = metadata.usize(&format!("tokenizer.ggml.{role}_token_id"));
        id.is_ok_and(|id| id.is_some_and(|id| id < tokens.len()))
    };
    for (roles, spellings) in INFILL_MARKERS {
        if !roles.split(' ').any(is_named)
            && let Some(spelling) = spellings.split(' ').find(|spelling| has(spelling))
        {
            set(spelling, TokenKind::Control);
        }
    }
    for spelling in END_MARKERS.split(' ') {
        set(spelling, TokenKind::Control);
    }
    for spelling in CHANNEL_MARKERS.split(' ') {
        set(spelling, TokenKind::UserDefined);
    }
    if (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>")) {
        set("<|end|>", TokenKind::UserDefined);
    }
    if has("<|tool_response>") {
        set("</s>", TokenKind::Ordinary);
    }
    Ok(kinds)
}

fn declared_kinds(metadata: &Metadata, tokens: &StringTable) -> Result<Vec<TokenKind>> {
    const KEY: &str = "tokenizer.ggml.token_type";
    let Some(types) = per_token(metadata, KEY, tokens)? else {
        return Ok(vec![TokenKind::Ordinary; tokens.len()]);
    };
    // In llama.cpp's numbering, 2 is the unknown token, 3 a control token and 4 a user-defined one.
    let kind = |number| match number {
        2 | 3 => TokenKind::Control,
        4 => TokenKind::UserDefined,
        _ => TokenKind::Ordinary,
    };
    let kinds: Option<_> = types
        .values()
        .map(|value| value.as_integer().map(kind))
        .collect();
    kinds.with_context(|| format!("key {KEY} is not an array of integers"))
}
