//! The chunks of a whole job, with what is known of where they came from.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;

use super::chunking::{ChunkOptions, chunks};
use super::joined::Text;
use super::tokenizer::Tokenizer;

pub struct Corpus {
    pub chunks: Vec<Vec<u32>>,
    pub chunk_size: usize,
    /// This many chunks of the text come before the first of the job.
    pub skipped: usize,
    /// This is the text's first chunk, even if it is skipped.
    pub opening: Vec<u32>,
    pub bos: Option<u32>,
    pub vocabulary_len: usize,
    pub warnings: Vec<String>,
    /// Each source has its name, and the chunks that hold some of its tokens.
    sources: Vec<(String, Range<usize>)>,
}

impl Corpus {
    pub fn cut(tokenizer: &Tokenizer, text: &Text, options: &ChunkOptions) -> Result<Self> {
        let cut = chunks(tokenizer, text, options)?;
        Ok(Self {
            chunks: cut.chunks,
            chunk_size: options.chunk_size,
            skipped: options.skip,
            opening: cut.opening,
            bos: tokenizer.bos(),
            vocabulary_len: tokenizer.vocab_len(),
            warnings: [&text.warnings[..], &cut.warnings].concat(),
            sources: text
                .names
                .iter()
                .cloned()
                .zip(cut.chunks_by_source)
                .collect(),
        })
    }

    /// Names the sources that these chunks hold tokens of.
    pub fn names_in(&self, chunks: impl Iterator<Item = usize>) -> Vec<String> {
        let chunks: BTreeSet<_> = chunks.collect();
        let overlaps =
            |own: &Range<usize>| !own.is_empty() && chunks.range(own.clone()).next().is_some();
        let sources = self.sources.iter().filter(|(_, own)| overlaps(own));
        sources.map(|(name, _)| name.clone()).collect()
    }
}
