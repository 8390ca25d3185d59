//! Cuts the tokenized text into the sequences that the model sees.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::joined::{Prefix, Text};
use super::separator::Separator;
use super::tokenizer::{BYTES_PER_ID, Extent, NoRoom, Tokenizer};

/// Prose has about four bytes per token, so the first read is usually enough.
const BYTES_PER_TOKEN: usize = 5;
/// The end of one source can change the tokens of the next from at most this far back.
const SEAM_BYTES: usize = 256;
/// While a text is decoded or normalized, it takes up to this many times its size.
const COPIES_OF_TEXT: usize = 3;
/// Each chunk takes this much besides its ids.
const BYTES_PER_CHUNK: usize = 80;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChunkOptions {
    pub chunk_size: usize,
    /// `--chunk` discards this many chunks at the start.
    pub skip: usize,
    /// `--chunks` keeps at most this many.
    pub limit: Option<usize>,
    pub parse_special: bool,
    /// `--split-on` starts a document wherever this occurs.
    pub split_on: Option<String>,
    /// Tokenizing takes no more than this many bytes.
    pub memory: usize,
}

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
    ensure!(
        options.chunk_size > 0,
        "the chunk size (-c) must be at least 1"
    );
    ensure!(
        options.limit != Some(0),
        "the number of chunks (--chunks) must be at least 1"
    );
    let mut result = match &options.split_on {
        None => consecutive(tokenizer, text, options)?,
        Some(separator) => {
            let separator = Separator::new(text.spell(separator))?;
            by_document(tokenizer, text, options, &separator)?
        }
    };
    let count = result.chunks.len();
    if let Some(limit) = options.limit
        && count < limit
    {
        result.warnings.push(format!(
            "--chunks asks for {limit} chunks, but the text gives only {count}"
        ));
    }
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

impl ChunkOptions {
    /// Counts the chunks that must be cut, which includes the skipped ones.
    fn wanted(&self) -> usize {
        self.limit
            .map_or(usize::MAX, |limit| limit.saturating_add(self.skip))
    }
}

/// Reads ever longer prefixes until `cut` makes `enough` items of one, or the text ends. `cut` gets
/// the memory that the prefix leaves.
fn read_enough<T>(
    text: &Text,
    memory: usize,
    expected_tokens: usize,
    enough: usize,
    cut: impl Fn(&Prefix, usize) -> Result<Vec<T>, NoRoom>,
) -> Result<(Vec<T>, Prefix)> {
    let longest = memory / COPIES_OF_TEXT;
    let mut len = expected_tokens.saturating_mul(BYTES_PER_TOKEN);
    loop {
        let prefix = text.prefix(len.min(longest))?;
        let room = memory.saturating_sub(COPIES_OF_TEXT * prefix.bytes.len());
        match cut(&prefix, room) {
            Ok(items) if prefix.is_whole || items.len() >= enough => return Ok((items, prefix)),
            Ok(_) if len < longest => len = len.saturating_mul(2),
            _ => bail!(
                "the text is too long to tokenize in the {} MiB of memory that are left; \
                 take fewer chunks of it with --chunks, or raise --memory-limit",
                memory >> 20
            ),
        }
    }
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
    Ok(Chunks {
        chunks,
        opening: with_bos(&ids[..chunk_size]),
        chunks_by_source,
        warnings: prefix.warnings,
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

/// Every document starts a chunk, and no token is lost: BOS goes in front, and tails are kept.
fn by_document(
    tokenizer: &Tokenizer,
    text: &Text,
    options: &ChunkOptions,
    separator: &Separator,
) -> Result<Chunks> {
    let bos = Vec::from_iter(tokenizer.bos());
    let room = options.chunk_size - bos.len();
    ensure!(
        room > 0,
        "the chunk size (-c) must be at least 2 with --split-on, as BOS takes one place"
    );
    let wanted = options.wanted();
    let tokens = wanted.saturating_mul(room);
    let (chunks, prefix) = read_enough(
        text,
        options.memory,
        tokens,
        wanted,
        |prefix, mut memory| {
            let mut chunks = vec![];
            for document in separator.documents(prefix) {
                let ids = tokenizer.encode_within(
                    document.bytes,
                    document.extent,
                    options.parse_special,
                    memory,
                )?;
                let kept =
                    ids.len() * BYTES_PER_ID / 2 + ids.len().div_ceil(room) * BYTES_PER_CHUNK;
                memory = memory.saturating_sub(kept);
                let without_bos = ids.strip_prefix(bos.as_slice()).unwrap_or(&ids);
                for run in without_bos.chunks(room) {
                    // A short run of a partly read document would grow with more text.
                    if document.extent == Extent::Whole || run.len() == room {
                        chunks.push((document.source, [&bos, run].concat()));
                    }
                    if chunks.len() == wanted {
                        return Ok(chunks);
                    }
                }
            }
            Ok(chunks)
        },
    )?;
    let count = chunks.len();
    let skip = options.skip;
    ensure!(
        count > 0,
        "the text has 0 tokens outside its separators; give a text with at least one document"
    );
    ensure!(
        count > skip,
        "the text gives {count} chunks, and --chunk skips {skip}; give a smaller --chunk"
    );
    let (sources, mut chunks): (Vec<usize>, Vec<_>) = chunks.into_iter().unzip();
    let first_of = |source: usize| sources.partition_point(|&earlier| earlier < source);
    let chunks_by_source = (0..text.names.len())
        .map(|source| first_of(source)..first_of(source + 1))
        .collect();
    let opening = chunks[0].clone();
    chunks.drain(..skip);

    let mut warnings = prefix.warnings;
    warnings.extend(separator_warning(
        tokenizer,
        separator,
        &prefix.bytes,
        options,
    ));
    Ok(Chunks {
        chunks,
        opening,
        chunks_by_source,
        warnings,
    })
}

/// Notices a separator that lacks the flag that would make it mean what the user meant.
fn separator_warning(
    tokenizer: &Tokenizer,
    separator: &Separator,
    text: &[u8],
    options: &ChunkOptions,
) -> Option<String> {
    let shown = String::from_utf8_lossy(&separator.bytes);
    if !separator.occurs_in(text) {
        let mut warning = format!("--split-on {shown:?} does not occur in the text that is used");
        if shown.contains('\\') {
            warning.push_str("; escapes such as \\n need -e");
        }
        return Some(warning);
    }
    let as_special = tokenizer.encode(&separator.bytes, true);
    let as_given = tokenizer.encode(&separator.bytes, options.parse_special);
    if as_special != as_given {
        return Some(format!(
            "{shown:?} holds a control token, which is plain text without --parse-special"
        ));
    }
    None
}
