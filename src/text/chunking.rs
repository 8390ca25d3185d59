//! Cuts the tokenized text into the sequences that the model sees.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use regex::bytes::Regex;

use super::source::{Prefix, Text};
use super::tokenizer::{Extent, Tokenizer};

/// A first guess at how much text to read. Prose has about four bytes per token.
const BYTES_PER_TOKEN: usize = 5;
/// How far back the end of one source can change the tokens of the next.
const SEAM_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChunkOptions {
    pub chunk_size: usize,
    /// `--chunk`: how many chunks to discard at the start.
    pub skip: usize,
    /// `--chunks`: how many to keep at most.
    pub limit: Option<usize>,
    pub parse_special: bool,
    /// `--split-on`: what starts a document.
    pub split_on: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunks {
    /// At least one, and none is empty. Only with `split_on` can one be shorter than the chunk size.
    pub chunks: Vec<Vec<u32>>,
    /// The text's first chunk, even if it is skipped.
    pub opening: Vec<u32>,
    /// For each source, the chunks that hold some of its tokens.
    pub chunks_by_source: Vec<Range<usize>>,
    /// Those that are not in [`Text::warnings`].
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
        Some(separator) => by_document(
            tokenizer,
            text,
            options,
            &Separator::new(text.spell(separator))?,
        )?,
    };
    let count = result.chunks.len();
    if let Some(limit) = options.limit.filter(|&limit| count < limit) {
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
    /// How many chunks matter, the skipped ones included.
    fn wanted(&self) -> usize {
        self.limit
            .map_or(usize::MAX, |limit| limit.saturating_add(self.skip))
    }
}

impl Prefix {
    fn extent(&self) -> Extent {
        if self.is_whole {
            Extent::Whole
        } else {
            Extent::Start
        }
    }
}

/// Reads ever longer prefixes until `cut` makes `enough` items of one, or the text ends.
fn read_enough<T>(
    text: &Text,
    expected_tokens: usize,
    enough: usize,
    cut: impl Fn(&Prefix) -> Vec<T>,
) -> Result<(Vec<T>, Prefix)> {
    let mut len = expected_tokens.saturating_mul(BYTES_PER_TOKEN);
    loop {
        let prefix = text.prefix(len)?;
        let items = cut(&prefix);
        if prefix.is_whole || items.len() >= enough {
            return Ok((items, prefix));
        }
        len = len.saturating_mul(2);
    }
}

/// llama.cpp's way: equal runs of tokens, with BOS written over the first of each.
fn consecutive(tokenizer: &Tokenizer, text: &Text, options: &ChunkOptions) -> Result<Chunks> {
    let &ChunkOptions {
        chunk_size, skip, ..
    } = options;
    let needed = skip
        .saturating_add(2)
        .saturating_mul(chunk_size)
        .saturating_add(usize::from(skip > 0));
    let enough = options.wanted().saturating_mul(chunk_size).max(needed);
    let (ids, prefix) = read_enough(text, enough, enough, |prefix| {
        let mut ids = Vec::from_iter(tokenizer.bos());
        tokenizer.append(
            &prefix.bytes,
            prefix.extent(),
            options.parse_special,
            &mut ids,
        );
        ids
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
    let with_bos = |run: &[u32]| [&[tokenizer.bos().unwrap_or(run[0])], &run[1..]].concat();
    let chunks = ids
        .chunks_exact(chunk_size)
        .take(options.wanted())
        .skip(skip)
        .map(with_bos)
        .collect();
    let chunks_of = |tokens: Range<usize>| match tokens.is_empty() {
        true => 0..0,
        false => tokens.start / chunk_size..tokens.end.div_ceil(chunk_size),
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

/// Where each source lies among the `count` tokens of the prefix. The sources are tokenized as one text, so each
/// is counted again here, behind the end of the one before it.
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
    let (chunks, prefix) = read_enough(text, wanted.saturating_mul(room), wanted, |prefix| {
        let mut chunks = vec![];
        for (source, document, extent) in separator.documents(prefix) {
            let mut ids = vec![];
            tokenizer.append(document, extent, options.parse_special, &mut ids);
            let runs = ids
                .strip_prefix(bos.as_slice())
                .unwrap_or(&ids)
                .chunks(room);
            let finished = runs.filter(|run| extent == Extent::Whole || run.len() == room);
            chunks.extend(
                finished
                    .map(|run| (source, [&bos, run].concat()))
                    .take(wanted - chunks.len()),
            );
            if chunks.len() == wanted {
                break;
            }
        }
        chunks
    })?;
    let (count, skip) = (chunks.len(), options.skip);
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
    let shown = String::from_utf8_lossy(&separator.bytes);
    if !separator.regex.is_match(&prefix.bytes) {
        let hint = if shown.contains('\\') {
            "; escapes such as \\n need -e"
        } else {
            ""
        };
        warnings.push(format!(
            "--split-on {shown:?} does not occur in the text that is used{hint}"
        ));
    } else if !options.parse_special
        && tokenizer.encode(&separator.bytes, true) != tokenizer.encode(&separator.bytes, false)
    {
        warnings.push(format!(
            "{shown:?} holds a control token, which is plain text without --parse-special"
        ));
    }
    Ok(Chunks {
        chunks,
        opening,
        chunks_by_source,
        warnings,
    })
}

struct Separator {
    bytes: Vec<u8>,
    regex: Regex,
}

impl Separator {
    fn new(bytes: Vec<u8>) -> Result<Self> {
        ensure!(
            !bytes.is_empty(),
            "--split-on needs a string that is not empty"
        );
        let literal: String = bytes.iter().map(|byte| format!(r"\x{byte:02X}")).collect();
        let regex = Regex::new(&format!("(?-u){literal}"))
            .ok()
            .context("the --split-on string is too long")?;
        Ok(Self { bytes, regex })
    }

    /// Each source and each separator starts a document. The separator is part of it unless it is blank.
    /// Documents with nothing else in them are left out. Each comes after the index of its source.
    fn documents<'t>(&self, prefix: &'t Prefix) -> Vec<(usize, &'t [u8], Extent)> {
        let is_blank = |bytes: &[u8]| bytes.trim_ascii_start().is_empty();
        let dropped = if is_blank(&self.bytes) {
            self.bytes.len()
        } else {
            0
        };
        let mut documents = vec![];
        let mut add = |source: usize, document: &'t [u8], extent| match document
            .strip_prefix(self.bytes.as_slice())
        {
            Some(body) if !is_blank(body) => documents.push((source, &document[dropped..], extent)),
            None if !is_blank(document) => documents.push((source, document, extent)),
            _ => {}
        };
        for (index, &source_start) in prefix.source_starts.iter().enumerate() {
            let next = prefix.source_starts.get(index + 1);
            let source = &prefix.bytes[source_start..*next.unwrap_or(&prefix.bytes.len())];
            let mut start = 0;
            for found in self.regex.find_iter(source) {
                add(index, &source[start..found.start()], Extent::Whole);
                start = found.start();
            }
            if next.is_some() || prefix.is_whole {
                add(index, &source[start..], Extent::Whole);
            } else if let Some(settled) = source[start..].len().checked_sub(self.bytes.len())
                && settled >= self.bytes.len()
            {
                // The last bytes may be the first of a separator.
                add(index, &source[start..][..settled], Extent::Start);
            }
        }
        documents
    }
}
