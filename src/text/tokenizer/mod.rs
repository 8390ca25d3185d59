//! Text files to token ids, the same ids as llama.cpp gives.
//!
//! Special tokens are cut out first. The text between them is normalized and split into pieces, and
//! within each piece neighbouring symbols are merged into tokens.

mod bpe;
mod matcher;
mod merge;
mod patterns;
mod prefix;
mod rules;
mod special;
mod splitter;
mod spm;
mod vocab;

use std::collections::VecDeque;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use self::bpe::Bpe;
use self::merge::Merger;
use self::prefix::SpacePrefix;
use self::special::{Fragment, SpecialTokens};
use self::spm::Spm;
use self::vocab::StringTable;
use crate::gguf::Metadata;

pub(super) use special::Extent;

/// Pieces at the end of a partial text that may change when more follows. No pattern looks further than three pieces
/// ahead, and a character cut in half adds up to three more.
const UNSETTLED_PIECES: usize = 16;
/// Bytes of memory for merging, per byte of a piece.
const BYTES_TO_MERGE: usize = 50;
/// Bytes of memory per id, which is stored in the list of all ids and in its chunk.
const BYTES_PER_ID: usize = 2 * size_of::<u32>();

/// The error for a text that cannot be tokenized in the given memory.
#[derive(Debug)]
pub(super) struct OutOfMemory;

pub struct Tokenizer {
    tokens: StringTable,
    special: SpecialTokens,
    algorithm: Algorithm,
    prefix: SpacePrefix,
    bos: Option<u32>,
}

enum Algorithm {
    Bpe(Bpe),
    Spm(Spm),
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
        let (algorithm, bos_defaults) = if kind == "llama" {
            (
                Algorithm::Spm(Spm::new(metadata, &tokens)?),
                rules::Bos::SENTENCEPIECE,
            )
        } else {
            let pre = rules::lookup(match kind {
                "gemma4" => kind,
                _ => metadata.str("tokenizer.ggml.pre")?.unwrap_or_default(),
            })?;
            (Algorithm::Bpe(Bpe::new(metadata, &pre)?), pre.bos)
        };
        let bos = added_bos(metadata, bos_defaults, tokens.len())?;
        Ok(Self {
            tokens,
            special,
            prefix: SpacePrefix::new(metadata, kind == "llama")?,
            algorithm,
            bos,
        })
    }

    /// Returns an earlier release's tokenizer, if it differs for this vocabulary. Its checkpoints need it to resume.
    pub fn former(metadata: &Metadata) -> Result<Option<Self>> {
        let mut former = Self::from_metadata(metadata)?;
        let name = metadata.str("tokenizer.ggml.pre")?.unwrap_or_default();
        let is_gpt2 = metadata.str("tokenizer.ggml.model")? == Some("gpt2");
        if let Some(pre) = rules::lookup_former(name).filter(|_| is_gpt2) {
            former.algorithm = Algorithm::Bpe(Bpe::new(metadata, &pre)?);
        } else if former.prefix == SpacePrefix::OpeningText {
            former.prefix = SpacePrefix::None;
        } else {
            return Ok(None);
        }
        Ok(Some(former))
    }

    pub fn vocab_len(&self) -> usize {
        self.tokens.len()
    }

    /// Returns the token that starts a sequence, if this vocabulary adds one.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// Returns a token's spelling in the vocabulary, if there is such a token.
    pub(super) fn spelling(&self, id: usize) -> Option<String> {
        let bytes = (id < self.tokens.len()).then(|| self.tokens.get(id as u32))?;
        Some(String::from_utf8_lossy(bytes).into_owned())
    }

    pub(super) fn is_control(&self, id: u32) -> bool {
        let spelling = self.spelling(id as usize).unwrap_or_default();
        self.control_token_in(spelling.as_bytes()).is_some()
    }

    /// Spells one of the control tokens that a text holds.
    pub(super) fn control_token_in(&self, text: &[u8]) -> Option<String> {
        self.spelling(self.special.control_token_in(&self.tokens, text)? as usize)
    }

    /// Returns the ids of a text, without BOS. With `parse_special`, a control token's spelling
    /// gives that token.
    pub fn encode(&self, text: &[u8], parse_special: bool) -> Vec<u32> {
        self.encode_within(text, Extent::Whole, parse_special, usize::MAX)
            .expect("there is no limit")
    }

    /// Returns ids that begin the encoding of every text that begins with `start`.
    pub fn encode_start(&self, start: &[u8], parse_special: bool) -> Vec<u32> {
        self.encode_within(start, Extent::Start, parse_special, usize::MAX)
            .expect("there is no limit")
    }

    /// Encodes in at most `room` bytes of memory, besides copies of the text.
    pub(super) fn encode_within(
        &self,
        text: &[u8],
        extent: Extent,
        parse_special: bool,
        room: usize,
    ) -> Result<Vec<u32>, OutOfMemory> {
        let mut ids = vec![];
        let mut merger = Merger::default();
        let fragments = self
            .special
            .partition(&self.tokens, text, extent, parse_special);
        for (place, fragment) in fragments.into_iter().enumerate() {
            match fragment {
                Fragment::Token(id) => ids.push(id),
                Fragment::Text(text, extent) => {
                    let text = self.prefix.apply(text, place == 0);
                    self.append_plain(&text, extent, &mut merger, room, &mut ids)?
                }
            }
        }
        Ok(ids)
    }

    /// Appends the ids of a text that has no special tokens.
    fn append_plain(
        &self,
        text: &[u8],
        extent: Extent,
        merger: &mut Merger,
        room: usize,
        ids: &mut Vec<u32>,
    ) -> Result<(), OutOfMemory> {
        let held_back = match extent {
            Extent::Whole => 0,
            Extent::Start => UNSETTLED_PIECES,
        };
        let text = match &self.algorithm {
            Algorithm::Bpe(bpe) => bpe.normalize(text),
            Algorithm::Spm(spm) => spm.normalize(text).into(),
        };
        let mut waiting = VecDeque::new();
        let mut spelling = vec![];
        let mut longest = 0;
        let mut fits = true;
        let mut on_piece = |piece| {
            waiting.push_back(piece);
            if waiting.len() > held_back
                && let Some(piece) = waiting.pop_front()
            {
                // The merger keeps the memory of its longest piece.
                longest = longest.max(<[u8]>::len(piece));
                fits &= ids.len() * BYTES_PER_ID + longest * BYTES_TO_MERGE <= room;
                if !fits {
                    return;
                }
                match &self.algorithm {
                    Algorithm::Bpe(bpe) => {
                        bpe.encode(&self.tokens, piece, &mut spelling, merger, ids)
                    }
                    Algorithm::Spm(spm) => spm.encode(&self.tokens, piece, merger, ids),
                }
            }
        };
        match &self.algorithm {
            Algorithm::Bpe(bpe) => bpe.split(&text, extent, &mut on_piece),
            Algorithm::Spm(spm) => spm.split(&text, &mut on_piece),
        }
        if fits { Ok(()) } else { Err(OutOfMemory) }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Tokenizer({} tokens)", self.vocab_len())
    }
}

fn added_bos(metadata: &Metadata, defaults: rules::Bos, vocab_len: usize) -> Result<Option<u32>> {
    const KEY: &str = "tokenizer.ggml.bos_token_id";
    let is_added = defaults.forced
        || metadata
            .bool("tokenizer.ggml.add_bos_token")?
            .unwrap_or(defaults.added);
    if !is_added {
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
