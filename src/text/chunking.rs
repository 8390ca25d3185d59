//! Cuts the tokenized text into chunks, the sequences that the model sees.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::documents;
use super::documents::Marker;
use super::reader::{Prefix, Text, read_enough};
use super::tokenizer::{Extent, Tokenizer};

/// The number of tokens beyond which an imatrix changes little.
const AMPLE_TOKENS: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChunkOptions {
    pub chunk_size: usize,
    /// Chunks to discard at the start (`--chunk`).
    pub skip: usize,
    /// The most chunks to keep (`--chunks`).
    pub limit: Option<usize>,
    pub parse_special: bool,
    /// The string at which documents start.
    pub split_on: Option<Marker>,
    /// Bytes of memory for tokenizing.
    pub memory: usize,
}

impl ChunkOptions {
    /// Counts the chunks that must be cut, which includes the skipped ones.
    pub(super) fn wanted(&self) -> usize {
        self.limit
            .map_or(usize::MAX, |limit| limit.saturating_add(self.skip))
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.chunk_size > 0,
            "the chunk size (-c) must be at least 1"
        );
        ensure!(
            self.limit != Some(0),
            "the number of chunks (--chunks) must be at least 1"
        );
        Ok(())
    }

    /// Fails if none of `count` chunks is left after the skipped ones.
    pub(super) fn check_skip(&self, count: usize) -> Result<()> {
        let skip = self.skip;
        ensure!(
            count > skip,
            "the text gives {count} chunks, and --chunk skips {skip}; give a smaller --chunk"
        );
        Ok(())
    }

    /// Warns if `count` chunks are fewer than were asked for.
    pub(super) fn shortfall(&self, count: usize) -> Option<String> {
        let limit = self.limit.filter(|&limit| count < limit)?;
        Some(format!(
            "--chunks asks for {limit} chunks, but the text gives only {count}"
        ))
    }

    /// Warns if chunks that may be short hold far fewer tokens than full ones would.
    pub(super) fn warning_about_few_tokens(&self, chunks: &[Vec<u32>]) -> Option<String> {
        let tokens: usize = chunks.iter().map(Vec::len).sum();
        let (least, advice) = match self.limit {
            Some(limit) if limit == chunks.len() => (
                limit.saturating_mul(self.chunk_size) / 4,
                "the records are short, so raise --chunks",
            ),
            // Two chunks are also the minimum for a plain text.
            _ => (self.chunk_size.saturating_mul(2), "give more data"),
        };
        (tokens < least.min(AMPLE_TOKENS)).then(|| {
            format!(
                "the chunks hold only {tokens} tokens, where {AMPLE_TOKENS} are usual; {advice}"
            )
        })
    }

    /// Warns of a text that was probably written with the model's control tokens in mind.
    pub fn warning_about_control_tokens(
        &self,
        tokenizer: &Tokenizer,
        text: &[u8],
    ) -> Option<String> {
        if self.parse_special {
            return None;
        }
        let token = tokenizer.control_token_in(text)?;
        Some(format!(
            "the text holds control tokens such as {token}, which are plain text without --parse-special"
        ))
    }
}

/// Bytes at the end of one source that can affect the tokens of the next.
const SEAM_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunks {
    /// At least one chunk, and no empty one. Only with `split_on` can one be shorter than the chunk size.
    pub chunks: Vec<Vec<u32>>,
    /// The text's first chunk, even if it is skipped.
    pub opening: Vec<u32>,
    /// For each source, the chunks that hold some of its tokens.
    pub chunks_by_source: Vec<Range<usize>>,
    /// Warnings other than those in [`Text::warnings`].
    pub warnings: Vec<String>,
}

pub fn chunks(tokenizer: &Tokenizer, text: &Text, options: &ChunkOptions) -> Result<Chunks> {
    options.check()?;
    let mut result = match options.split_on {
        None => consecutive(tokenizer, text, options)?,
        Some(_) => by_document(tokenizer, text, options)?,
    };
    let count = result.chunks.len();
    result.warnings.extend(options.shortfall(count));
    // The sources that were never reached have no chunks.
    result.chunks_by_source.resize(text.names.len(), 0..0);
    for chunks in &mut result.chunks_by_source {
        let kept = |chunk: usize| chunk.saturating_sub(options.skip).min(count);
        *chunks = kept(chunks.start)..kept(chunks.end);
    }
    let sources = text.names.iter().zip(&result.chunks_by_source);
    let unused: Vec<_> = sources
        .filter(|(_, chunks)| chunks.is_empty())
        .map(|(name, _)| name.as_str())
        .collect();
    if !unused.is_empty() {
        result.warnings.push(format!(
            "the chunks hold no token of {}; the sources are read in order, and only whole chunks are used",
            unused.join(", ")
        ));
    }
    Ok(result)
}

/// Cuts as llama.cpp does, into equal runs of tokens with BOS written over the first of each.
fn consecutive(tokenizer: &Tokenizer, text: &Text, options: &ChunkOptions) -> Result<Chunks> {
    let chunk_size = options.chunk_size;
    let skip = options.skip;
    // llama.cpp asks for two chunks, and for one token more if any are skipped.
    let needed = skip
        .saturating_add(2)
        .saturating_mul(chunk_size)
        .saturating_add(usize::from(skip > 0));
    let enough = options.wanted().saturating_mul(chunk_size).max(needed);
    let (ids, prefix) = read_enough(text, options.memory, enough, enough, |prefix, room| {
        let extent = if prefix.is_whole {
            Extent::Whole
        } else {
            Extent::Start
        };
        let mut ids =
            tokenizer.encode_within(&prefix.bytes, extent, options.parse_special, room)?;
        ids.splice(..0, tokenizer.bos());
        Ok(ids)
    })?;
    let count = ids.len();
    if count < needed && skip == 0 {
        bail!(
            "the text has {count} tokens, but {needed} are needed (two chunks of {chunk_size}); \
             give more text or a smaller -c"
        );
    }
    ensure!(
        count >= needed,
        "the text has {count} tokens, but {needed} are needed (over two chunks of {chunk_size} after \
         the {skip} skipped); give more text, or a smaller --chunk or -c"
    );
    let with_bos = |run: &[u32]| {
        let mut chunk = run.to_vec();
        if let Some(bos) = tokenizer.bos() {
            chunk[0] = bos;
        }
        chunk
    };
    let chunks = ids
        .chunks_exact(chunk_size)
        .take(options.wanted())
        .skip(skip)
        .map(with_bos)
        .collect();
    let chunks_of = |tokens: Range<usize>| {
        if tokens.is_empty() {
            0..0
        } else {
            tokens.start / chunk_size..tokens.end.div_ceil(chunk_size)
        }
    };
    let chunks_by_source = tokens_by_source(tokenizer, &prefix, options, count)
        .into_iter()
        .map(chunks_of)
        .collect();
    let on_control_tokens = options.warning_about_control_tokens(tokenizer, &prefix.bytes);
    Ok(Chunks {
        chunks,
        opening: with_bos(&ids[..chunk_size]),
        chunks_by_source,
        warnings: prefix
            .warnings
            .into_iter()
            .chain(on_control_tokens)
            .collect(),
    })
}

/// Finds each source's range among the `count` tokens of the prefix. The sources were tokenized as one text, so each is
/// tokenized again here, with the end of the previous one in front.
fn tokens_by_source(
    tokenizer: &Tokenizer,
    prefix: &Prefix,
    options: &ChunkOptions,
    count: usize,
) -> Vec<Range<usize>> {
    let tokens_in = |bytes: Range<usize>| {
        tokenizer
            .encode(&prefix.bytes[bytes], options.parse_special)
            .len()
    };
    let mut start = usize::from(tokenizer.bos().is_some());
    let mut ranges = vec![];
    for bounds in prefix.source_starts.windows(2) {
        let seam = bounds[0].saturating_sub(SEAM_BYTES);
        let end = start + tokens_in(seam..bounds[1]).saturating_sub(tokens_in(seam..bounds[0]));
        ranges.push(start..end);
        start = end;
    }
    ranges.push(start..count);
    ranges
}

fn by_document(tokenizer: &Tokenizer, text: &Text, options: &ChunkOptions) -> Result<Chunks> {
    let cut = documents::cut_text(tokenizer, text, options)?;
    ensure!(
        !cut.chunks.is_empty(),
        "the text has 0 tokens outside its separators; give a text with at least one document"
    );
    options.check_skip(cut.chunks.len())?;
    let first_of = |source: usize| cut.sources.partition_point(|&earlier| earlier < source);
    Ok(Chunks {
        chunks_by_source: (0..text.names.len())
            .map(|source| first_of(source)..first_of(source + 1))
            .collect(),
        opening: cut.chunks[0].clone(),
        chunks: cut.chunks.into_iter().skip(options.skip).collect(),
        warnings: cut.warnings,
    })
}
