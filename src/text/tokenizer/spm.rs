//! SentencePiece, which merges adjacent symbols that spell a token, the highest score first.

use anyhow::{Context, Result};

use super::merge::{Bigrams, Merger};
use super::vocab::{StringTable, byte_token, characters, mark_spaces, per_token};
use crate::gguf::Metadata;

pub struct Spm {
    /// For each token, its merge priority. The lowest rank is merged first.
    ranks: Vec<u32>,
    bigrams: Bigrams,
    /// The token for each byte of a character outside the vocabulary.
    fallback: Vec<Option<u32>>,
}

impl Spm {
    pub fn new(metadata: &Metadata, tokens: &StringTable) -> Result<Self> {
        const SCORES: &str = "tokenizer.ggml.scores";
        let ranks = match per_token(metadata, SCORES, tokens)? {
            None => vec![0; tokens.len()],
            Some(scores) => scores
                .values()
                .map(|score| score.as_f32().map(rank_of))
                .collect::<Option<_>>()
                .with_context(|| format!("key {SCORES} is not an array of numbers"))?,
        };
        let mut bigrams = Bigrams::new();
        for token in tokens.iter() {
            for (left, right) in characters(token).zip(characters(token).skip(1)) {
                bigrams.insert(left, right);
            }
        }
        let unknown = metadata
            .usize("tokenizer.ggml.unknown_token_id")
            .ok()
            .flatten()
            .unwrap_or(0);
        let unknown = (unknown < tokens.len()).then_some(unknown as u32);
        let fallback = (0..=u8::MAX)
            .map(|byte| {
                byte_token(tokens, byte)
                    .or_else(|| tokens.find(&[byte]))
                    .or(unknown)
            })
            .collect();
        Ok(Self {
            ranks,
            bigrams,
            fallback,
        })
    }

    pub fn normalize(&self, text: &[u8]) -> Vec<u8> {
        let mut marked = Vec::with_capacity(text.len());
        mark_spaces(text, &mut marked);
        marked
    }

    pub fn split<'t>(&self, text: &'t [u8], on_piece: &mut dyn FnMut(&'t [u8])) {
        self.bigrams.split(text, on_piece);
    }

    pub fn encode(
        &self,
        tokens: &StringTable,
        piece: &[u8],
        merger: &mut Merger,
        ids: &mut Vec<u32>,
    ) {
        let rank = |pair: &[u8], _| tokens.find(pair).map(|id| self.ranks[id as usize]);
        merger.run(piece, rank, |symbol| match tokens.find(symbol) {
            Some(id) => ids.push(id),
            None => ids.extend(
                symbol
                    .iter()
                    .filter_map(|&byte| self.fallback[usize::from(byte)]),
            ),
        });
    }
}

/// Maps a score to an integer that falls as the score rises.
fn rank_of(score: f32) -> u32 {
    // Adding zero turns -0 into +0, with which it must tie.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 {
        bits
    } else {
        i32::MAX as u32 - bits
    }
}
