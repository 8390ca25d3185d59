//! The chunks of a whole job, with what is known of where they came from.

use std::collections::BTreeSet;

use anyhow::Result;

use super::chunking::chunks;
use super::data::CalibrationData;
use super::joined::Text;
use super::mixture::Mixture;
use super::options::ChunkOptions;
use super::tokenizer::Tokenizer;
use crate::gguf::Metadata;

#[derive(Default)]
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
    /// What was taken from folders and records, where there was a choice.
    pub notes: Vec<String>,
    /// Whether the chunks are mixed from data sets, so that each has just one portion.
    pub is_mixed: bool,
    pub portions: Vec<Portion>,
}

/// What one source or data set has in the job.
pub struct Portion {
    pub name: String,
    /// These are the positions of the chunks that hold some of its tokens.
    pub chunks: Vec<usize>,
}

impl Corpus {
    /// `metadata` is that of the tokenizer's model.
    pub fn cut(
        data: &CalibrationData,
        tokenizer: &Tokenizer,
        metadata: &Metadata,
        options: &ChunkOptions,
    ) -> Result<Self> {
        let mut corpus = Self {
            chunks: vec![],
            chunk_size: options.chunk_size,
            skipped: options.skip,
            opening: vec![],
            bos: tokenizer.bos(),
            vocabulary_len: tokenizer.vocab_len(),
            warnings: vec![],
            notes: vec![],
            is_mixed: data.has_datasets(),
            portions: vec![],
        };
        if corpus.is_mixed {
            corpus.fill_from_mixture(Mixture::new(data, tokenizer, metadata, options)?, options)?;
        } else {
            corpus.fill_from_text(&data.text, tokenizer, options)?;
        }
        if corpus.is_mixed || options.split_on.is_some() {
            let warning = options.warning_about_few_tokens(&corpus.chunks);
            corpus.warnings.extend(warning);
        }
        Ok(corpus)
    }

    fn fill_from_text(
        &mut self,
        text: &Text,
        tokenizer: &Tokenizer,
        options: &ChunkOptions,
    ) -> Result<()> {
        let cut = chunks(tokenizer, text, options)?;
        self.chunks = cut.chunks;
        self.opening = cut.opening;
        self.warnings = [&text.warnings[..], &cut.warnings].concat();
        for (name, chunks) in text.names.iter().zip(cut.chunks_by_source) {
            self.portions.push(Portion {
                name: name.clone(),
                chunks: chunks.collect(),
            });
        }
        Ok(())
    }

    fn fill_from_mixture(&mut self, mut mixture: Mixture, options: &ChunkOptions) -> Result<()> {
        let taken = mixture.take_wanted(options)?;
        options.check_skip(taken.len())?;
        self.opening = taken[0].1.clone();
        for name in mixture.names() {
            self.portions.push(Portion {
                name: name.to_owned(),
                chunks: vec![],
            });
        }
        for (portion, chunk) in taken.into_iter().skip(options.skip) {
            self.portions[portion].chunks.push(self.chunks.len());
            self.chunks.push(chunk);
        }
        let remarks = mixture.finish()?;
        self.notes = remarks.notes;
        self.warnings = remarks.warnings;
        self.warnings.extend(options.shortfall(self.chunks.len()));
        for Portion { name, chunks } in &self.portions {
            if chunks.is_empty() {
                self.warnings
                    .push(format!("the chunks hold no token of {name}"));
            }
        }
        Ok(())
    }

    /// Names the sources that these chunks hold tokens of.
    pub fn names_in(&self, chunks: impl Iterator<Item = usize>) -> Vec<String> {
        let chunks: BTreeSet<_> = chunks.collect();
        let overlaps = |portion: &&Portion| portion.chunks.iter().any(|own| chunks.contains(own));
        let portions = self.portions.iter().filter(overlaps);
        portions.map(|portion| portion.name.clone()).collect()
    }
}
