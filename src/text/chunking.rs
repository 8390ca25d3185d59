//! Cuts the tokenized text into the sequences that the model sees.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::documents;
use super::joined::{Prefix, Text};
use super::options::ChunkOptions;
use super::prefixes::read_enough;
use super::tokenizer::{Extent, Tokenizer};

/// The end of one source can change the tokens of the next from at most this far back.
const SEAM_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunks {
    /// There is at least one, and none is empty. Only with `split_on` can one be shorter than the
    /// chunk size.
    pub chunks: Vec<Vec<u32>>,
    /// This is the text's first chunk, even if it is skipped.
    pub opening: Vec<u32>,
    /// Each source has the range of chunks that hold some of its tokens.
    pub chunks_by_source: Vec<Range<usize>>,
    /// The warnings in [`Text::warnings`] are not repeated here.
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

/// Finds where each source lies among the `count` tokens of the prefix. The sources are tokenized
/// as one text, so each is counted again here, behind the end of the one before it.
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
