//! Cuts the tokenized text into the sequences that the model sees.

use anyhow::{Context, Result, bail, ensure};
use regex::bytes::Regex;

use super::{Extent, Prefix, Text, Tokenizer};

/// A first guess at how much text to read. Prose has about four bytes per token.
const BYTES_PER_TOKEN: usize = 5;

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
    /// Those that are not in [`Text::warnings`].
    pub warnings: Vec<String>,
}

pub fn chunks(tokenizer: &Tokenizer, text: &Text, options: &ChunkOptions) -> Result<Chunks> {
    ensure!(options.chunk_size > 0, "the chunk size (-c) must be at least 1");
    ensure!(options.limit != Some(0), "the number of chunks (--chunks) must be at least 1");
    let mut result = match &options.split_on {
        None => consecutive(tokenizer, text, options)?,
        Some(separator) => by_document(tokenizer, text, options, &Separator::new(text.spell(separator))?)?,
    };
    let count = result.chunks.len();
    if let Some(limit) = options.limit.filter(|&limit| count < limit) {
        result.warnings.push(format!("--chunks asks for {limit} chunks, but the text gives only {count}"));
    }
    Ok(result)
}

impl ChunkOptions {
    /// How many chunks matter, the skipped ones included.
    fn wanted(&self) -> usize {
        self.limit.map_or(usize::MAX, |limit| limit.saturating_add(self.skip))
    }
}

impl Prefix {
    fn extent(&self) -> Extent {
        if self.is_whole { Extent::Whole } else { Extent::Start }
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
    let &ChunkOptions { chunk_size, skip, .. } = options;
    let needed = skip.saturating_add(2).saturating_mul(chunk_size).saturating_add(usize::from(skip > 0));
    let enough = options.wanted().saturating_mul(chunk_size).max(needed);
    let (ids, prefix) = read_enough(text, enough, enough, |prefix| {
        let mut ids = Vec::from_iter(tokenizer.bos());
        tokenizer.append(&prefix.bytes, prefix.extent(), options.parse_special, &mut ids);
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
    let chunks = ids.chunks_exact(chunk_size).take(options.wanted()).skip(skip).map(with_bos).collect();
    Ok(Chunks { chunks, warnings: prefix.warnings })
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
    ensure!(room > 0, "the chunk size (-c) must be at least 2 with --split-on, as BOS takes one place");
    let wanted = options.wanted();
    let (mut chunks, prefix) = read_enough(text, wanted.saturating_mul(room), wanted, |prefix| {
        let mut chunks = vec![];
        for (document, extent) in separator.documents(prefix) {
            let mut ids = vec![];
            tokenizer.append(document, extent, options.parse_special, &mut ids);
            let runs = ids.strip_prefix(bos.as_slice()).unwrap_or(&ids).chunks(room);
            let finished = runs.filter(|run| extent == Extent::Whole || run.len() == room);
            chunks.extend(finished.map(|run| [&bos, run].concat()).take(wanted - chunks.len()));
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
    ensure!(count > skip, "the text gives {count} chunks, and --chunk skips {skip}; give a smaller --chunk");
    chunks.drain(..skip);

    let mut warnings = prefix.warnings;
    let shown = String::from_utf8_lossy(&separator.bytes);
    if !separator.regex.is_match(&prefix.bytes) {
        let hint = if shown.contains('\\') { "; escapes such as \\n need -e" } else { "" };
        warnings.push(format!("--split-on {shown:?} does not occur in the text that is used{hint}"));
    } else if !options.parse_special
        && tokenizer.encode(&separator.bytes, true) != tokenizer.encode(&separator.bytes, false)
    {
        warnings
            .push(format!("{shown:?} holds a control token, which is plain text without --parse-special"));
    }
    Ok(Chunks { chunks, warnings })
}

struct Separator {
    bytes: Vec<u8>,
    regex: Regex,
}

impl Separator {
    fn new(bytes: Vec<u8>) -> Result<Self> {
        ensure!(!bytes.is_empty(), "--split-on needs a string that is not empty");
        let literal: String = bytes.iter().map(|byte| format!(r"\x{byte:02X}")).collect();
        let regex =
            Regex::new(&format!("(?-u){literal}")).ok().context("the --split-on string is too long")?;
        Ok(Self { bytes, regex })
    }

    /// Each source and each separator starts a document. The separator is part of it unless it is blank.
    /// Documents with nothing else in them are left out.
    fn documents<'t>(&self, prefix: &'t Prefix) -> Vec<(&'t [u8], Extent)> {
        let is_blank = |bytes: &[u8]| bytes.trim_ascii_start().is_empty();
        let dropped = if is_blank(&self.bytes) { self.bytes.len() } else { 0 };
        let mut documents = vec![];
        let mut add = |document: &'t [u8], extent| match document.strip_prefix(self.bytes.as_slice()) {
            Some(body) if !is_blank(body) => documents.push((&document[dropped..], extent)),
            None if !is_blank(document) => documents.push((document, extent)),
            _ => {}
        };
        for (index, &source_start) in prefix.source_starts.iter().enumerate() {
            let next = prefix.source_starts.get(index + 1);
            let source = &prefix.bytes[source_start..*next.unwrap_or(&prefix.bytes.len())];
            let mut start = 0;
            for found in self.regex.find_iter(source) {
                add(&source[start..found.start()], Extent::Whole);
                start = found.start();
            }
            if next.is_some() || prefix.is_whole {
                add(&source[start..], Extent::Whole);
            } else if let Some(settled) = source[start..].len().checked_sub(self.bytes.len())
                && settled >= self.bytes.len()
            {
                // The last bytes may be the first of a separator.
                add(&source[start..][..settled], Extent::Start);
            }
        }
        documents
    }
}
