//! Byte-pair encoding (BPE), which merges adjacent symbols in the order of a list of merges.

use std::borrow::Cow;

use anyhow::{Result, bail};

use super::Extent;
use super::merge::{Bigrams, Merger};
use super::rules::PreTokenizer;
use super::splitter::Splitter;
use super::vocab::{StringTable, byte_token, characters, mark_spaces};
use crate::gguf::Metadata;

/// The printable character that stands for each byte in a byte-level vocabulary.
const BYTE_CHARACTERS: [char; 256] = {
    let mut table = ['\0'; 256];
    let mut byte = 0;
    let mut spare = 0x100;
    while byte < 256 {
        table[byte] = byte as u8 as char;
        if !matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) {
            table[byte] = char::from_u32(spare).unwrap();
            spare += 1;
        }
        byte += 1;
    }
    table
};

pub struct Bpe {
    /// The merges by rank, each as `left right`. No symbol holds a space, so that is a unique key.
    merges: StringTable,
    splitter: Splitter,
    ignore_merges: bool,
    /// The bigrams of the merges, unless the vocabulary is byte-level. They split what the patterns leave as whole
    /// lines.
    bigrams: Option<Bigrams>,
}

impl Bpe {
    pub fn new(metadata: &Metadata, pre: &PreTokenizer) -> Result<Self> {
        let merges = match StringTable::from_key(metadata, "tokenizer.ggml.merges")? {
            Some(merges) => merges,
            None if pre.merges_optional => StringTable::default(),
            None => bail!("the BPE vocabulary has no merges (key tokenizer.ggml.merges)"),
        };
        let bigrams = (!pre.is_byte_level).then(|| bigrams_of(&merges));
        Ok(Self {
            merges,
            splitter: Splitter::new(pre.patterns, pre.grouping)?,
            ignore_merges: pre.ignore_merges,
            bigrams,
        })
    }

    /// Makes the text valid UTF-8, with U+FFFD for each byte that was not.
    pub fn normalize<'t>(&self, text: &'t [u8]) -> Cow<'t, [u8]> {
        if self.bigrams.is_none() && str::from_utf8(text).is_ok() {
            return text.into();
        }
        let mut valid = Vec::with_capacity(text.len());
        for run in text.utf8_chunks() {
            match self.bigrams {
                Some(_) => mark_spaces(run.valid().as_bytes(), &mut valid),
                None => valid.extend(run.valid().as_bytes()),
            }
            for _ in run.invalid() {
                valid.extend("\u{FFFD}".as_bytes());
            }
        }
        valid.into()
    }

    pub fn split<'t>(&self, text: &'t [u8], extent: Extent, on_piece: &mut dyn FnMut(&'t [u8])) {
        let text = match extent {
            Extent::Whole => text,
            Extent::Start => self.splitter.settled(text),
        };
        self.splitter.split(text, &mut |piece| match &self.bigrams {
            Some(bigrams) if !piece.starts_with(b"\n") => bigrams.split(piece, on_piece),
            _ => on_piece(piece),
        });
    }

    /// Appends the ids of one piece. `scratch` only saves an allocation.
    pub fn encode(
        &self,
        tokens: &StringTable,
        piece: &[u8],
        scratch: &mut Vec<u8>,
        merger: &mut Merger,
        ids: &mut Vec<u32>,
    ) {
        let byte_level = self.bigrams.is_none();
        let (spelling, try_whole) = if byte_level {
            scratch.clear();
            for &byte in piece {
                let character = BYTE_CHARACTERS[usize::from(byte)];
                scratch.extend(character.encode_utf8(&mut [0; 2]).as_bytes());
            }
            (scratch.as_slice(), self.ignore_merges)
        } else {
            (piece, self.ignore_merges && piece.starts_with(b"\n"))
        };
        if try_whole && let Some(id) = tokens.find(spelling) {
            ids.push(id);
            return;
        }
        let mut key = Vec::with_capacity(64);
        let rank = |pair: &[u8], left_len: usize| {
            key.clear();
            key.extend(&pair[..left_len]);
            key.push(b' ');
            key.extend(&pair[left_len..]);
            self.merges.find(&key)
        };
        merger.run(spelling, rank, |symbol| match tokens.find(symbol) {
            Some(id) => ids.push(id),
            None if byte_level => {
                ids.extend(symbol.iter().filter_map(|&byte| tokens.find(&[byte])))
            }
            None => ids.extend(symbol.iter().filter_map(|&byte| byte_token(tokens, byte))),
        });
    }
}

/// Collects the two characters that meet in each merge.
fn bigrams_of(merges: &StringTable) -> Bigrams {
    let mut bigrams = Bigrams::new();
    for merge in merges.iter() {
        if let Some(seam) = merge.iter().position(|&byte| byte == b' ')
            && let Some(left) = characters(&merge[..seam]).last()
            && let Some(right) = characters(&merge[seam + 1..]).next()
        {
            bigrams.insert(left, right);
        }
    }
    bigrams
}
