//! Text files to token ids, the same ids as llama.cpp gives.

mod bpe;
mod junctions;
mod kinds;
mod matcher;
mod merge;
mod patterns;
mod special;
mod splitter;
mod spm;
mod table;

use std::collections::VecDeque;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use crate::gguf::{Array, Metadata};
use bpe::Bpe;
use merge::Merger;
use special::{Fragment, SpecialTokens};
use spm::Spm;
use table::StringTable;

/// How many pieces before the end of an unfinished text may still change when more text follows. No
/// pattern looks further than three pieces ahead, and a character cut in half adds up to three more.
const UNSETTLED_PIECES: usize = 16;

pub struct Tokenizer {
    tokens: StringTable,
    special: SpecialTokens,
    model: Model,
    bos: Option<u32>,
}

enum Model {
    Bpe(Bpe),
    Spm(Spm),
}

/// Whether some bytes are a whole text, or the start of a longer one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    Whole,
    Start,
}

impl Tokenizer {
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let kind = metadata.str("tokenizer.ggml.model")?.unwrap_or("none");
        match kind {
            "llama" | "gpt2" | "gemma4" => {}
            "none" | "no_vocab" => bail!("the file has no vocabulary, so it cannot tokenize text"),
            _ => bail!(
                "tokenizer {kind:?} is not supported; the supported kinds are gpt2 (byte-level BPE), \
                 llama (SentencePiece) and gemma4"
            ),
        }
        let tokens = StringTable::from_key(metadata, "tokenizer.ggml.tokens")?
            .filter(|tokens| tokens.len() > 0)
            .context("the vocabulary has no tokens (key tokenizer.ggml.tokens)")?;
        let special = SpecialTokens::new(metadata, &tokens)?;
        let (model, bos) = if kind == "llama" {
            (
                Model::Spm(Spm::new(metadata, &tokens)?),
                patterns::Bos::SENTENCEPIECE,
            )
        } else {
            let name = if kind == "gemma4" {
                Some(kind)
            } else {
                metadata.str("tokenizer.ggml.pre")?
            };
            let pre = patterns::lookup(name.unwrap_or_default())?;
            (Model::Bpe(Bpe::new(metadata, &pre)?), pre.bos)
        };
        let bos = added_bos(metadata, bos, tokens.len())?;
        Ok(Self {
            tokens,
            special,
            model,
            bos,
        })
    }

    /// The tokenizer of version 0.1.0, if that cut some texts differently with this vocabulary.
    pub fn former(metadata: &Metadata) -> Result<Option<Self>> {
        let name = metadata.str("tokenizer.ggml.pre")?.unwrap_or_default();
        let is_bpe = metadata.str("tokenizer.ggml.model")? == Some("gpt2");
        let Some(pre) = patterns::lookup_former(name).filter(|_| is_bpe) else {
            return Ok(None);
        };
        Ok(Some(Self {
            model: Model::Bpe(Bpe::new(metadata, &pre)?),
            ..Self::from_metadata(metadata)?
        }))
    }

    pub fn vocab_len(&self) -> usize {
        self.tokens.len()
    }

    /// The token that starts a sequence, if this vocabulary adds one.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The ids of a text, without BOS. With `parse_special`, the spelling of a control token gives that token.
    pub fn encode(&self, text: &[u8], parse_special: bool) -> Vec<u32> {
        let mut ids = vec![];
        self.append(text, Extent::Whole, parse_special, &mut ids);
        ids
    }

    /// Ids that begin the encoding of every text that begins with `start`.
    pub fn encode_start(&self, start: &[u8], parse_special: bool) -> Vec<u32> {
        let mut ids = vec![];
        self.append(start, Extent::Start, parse_special, &mut ids);
        ids
    }

    pub(super) fn append(
        &self,
        text: &[u8],
        extent: Extent,
        parse_special: bool,
        ids: &mut Vec<u32>,
    ) {
        let mut merger = Merger::default();
        for fragment in self
            .special
            .partition(&self.tokens, text, extent, parse_special)
        {
            match fragment {
                Fragment::Token(id) => ids.push(id),
                Fragment::Text(text, extent) => self.append_plain(text, extent, &mut merger, ids),
            }
        }
    }

    fn append_plain(&self, text: &[u8], extent: Extent, merger: &mut Merger, ids: &mut Vec<u32>) {
        let held_back = if extent == Extent::Whole {
            0
        } else {
            UNSETTLED_PIECES
        };
        let text = match &self.model {
            Model::Bpe(bpe) => bpe.normalize(text),
            Model::Spm(spm) => spm.normalize(text).into(),
        };
        let mut waiting = VecDeque::new();
        let mut spelling = vec![];
        let mut on_piece = |piece| {
            waiting.push_back(piece);
            if waiting.len() > held_back
                && let Some(piece) = waiting.pop_front()
            {
                match &self.model {
                    Model::Bpe(bpe) => bpe.encode(&self.tokens, piece, &mut spelling, merger, ids),
                    Model::Spm(spm) => spm.encode(&self.tokens, piece, merger, ids),
                }
            }
        };
        match &self.model {
            Model::Bpe(bpe) => bpe.split(&text, &mut on_piece),
            Model::Spm(spm) => spm.split(&text, &mut on_piece),
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Tokenizer({} tokens)", self.vocab_len())
    }
}

fn added_bos(
    metadata: &Metadata,
    defaults: patterns::Bos,
    vocab_len: usize,
) -> Result<Option<u32>> {
    const KEY: &str = "tokenizer.ggml.bos_token_id";
    if !(defaults.forced
        || metadata
            .bool("tokenizer.ggml.add_bos_token")?
            .unwrap_or(defaults.added))
    {
        return Ok(None);
    }
    let id = metadata.usize(KEY)?.or(defaults.id);
    let id =
        id.with_context(|| format!("the vocabulary adds a BOS token, but key {KEY} is missing"))?;
    ensure!(
        id < vocab_len,
        "the BOS token (key {KEY}) is {id}, but there are only {vocab_len} tokens"
    );
    Ok(Some(id as u32))
}

/// An optional array with a value for each token.
fn per_token<'a>(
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
fn characters(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = match text.first()? {
            ..0xC0 => 1,
            0xC0..0xE0 => 2,
            0xE0..0xF0 => 3,
            0xF0.. => 4,
        };
        let character;
        (character, text) = text.split_at(text.len().min(len));
        Some(character)
    })
}

/// Appends a text with its spaces spelled as SentencePiece spells them.
fn mark_spaces(text: &[u8], out: &mut Vec<u8>) {
    for &byte in text {
        match byte {
            b' ' => out.extend("\u{2581}".as_bytes()),
            _ => out.push(byte),
        }
    }
}

/// The token `<0xXX>` that stands for a raw byte.
fn byte_token(tokens: &StringTable, byte: u8) -> Option<u32> {
    tokens.find(format!("<0x{byte:02X}>").as_bytes())
}
