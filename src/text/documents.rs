//! Splits a text into documents, and those into chunks. No token is lost: BOS goes in front, and short tails are kept.

use anyhow::{Context, Result, ensure};
use regex::bytes::Regex;

use super::chunking::ChunkOptions;
use super::reader::{Prefix, Text, read_enough};
use super::tokenizer::{Extent, Tokenizer};

/// Bytes of memory per chunk besides its ids.
const BYTES_PER_CHUNK: usize = 80;

/// The chunks of a text's documents, with those that will be skipped.
pub struct DocumentChunks {
    pub chunks: Vec<Vec<u32>>,
    /// For each chunk, the index of its source.
    pub sources: Vec<usize>,
    pub warnings: Vec<String>,
}

pub fn cut_text(
    tokenizer: &Tokenizer,
    text: &Text,
    options: &ChunkOptions,
) -> Result<DocumentChunks> {
    check_chunk_size(tokenizer, options)?;
    let marker = options.split_on.as_ref();
    let separator = marker
        .map(|marker| Separator::new(marker, text))
        .transpose()?;
    let separator = separator.as_ref();
    let wanted = options.wanted();
    let cut_prefix = |prefix: &Prefix, mut memory: usize| {
        let mut chunks = vec![];
        for document in documents_in(prefix, separator) {
            let ids = tokenizer.encode_within(
                document.bytes,
                document.extent,
                options.parse_special,
                memory,
            )?;
            for chunk in cut_ids(tokenizer, &ids, options.chunk_size) {
                // A short chunk of a partly read document would grow with more text.
                if document.extent == Extent::Whole || chunk.len() == options.chunk_size {
                    memory = memory.saturating_sub(chunk_bytes(&chunk));
                    chunks.push((document.source, chunk));
                }
                if chunks.len() == wanted {
                    return Ok(chunks);
                }
            }
        }
        Ok(chunks)
    };
    let tokens = wanted.saturating_mul(options.chunk_size);
    let (chunks, prefix) = read_enough(text, options.memory, tokens, wanted, cut_prefix)?;

    let on_separator = separator.and_then(|separator| separator.warning_about(&prefix.bytes));
    let on_control_tokens = documents_in(&prefix, separator)
        .iter()
        .find_map(|document| options.warning_about_control_tokens(tokenizer, document.bytes));
    let mut warnings = prefix.warnings;
    warnings.extend(on_separator.into_iter().chain(on_control_tokens));
    let (sources, chunks) = chunks.into_iter().unzip();
    Ok(DocumentChunks {
        chunks,
        sources,
        warnings,
    })
}

pub fn check_chunk_size(tokenizer: &Tokenizer, options: &ChunkOptions) -> Result<()> {
    ensure!(
        options.chunk_size > usize::from(tokenizer.bos().is_some()),
        "the chunk size (-c) must be at least 2 for documents and records, as BOS takes one place"
    );
    Ok(())
}

/// Cuts one document. If it starts with BOS, it does not get a second.
fn cut_ids(
    tokenizer: &Tokenizer,
    ids: &[u32],
    chunk_size: usize,
) -> impl Iterator<Item = Vec<u32>> {
    let bos = Vec::from_iter(tokenizer.bos());
    let without_bos = ids.strip_prefix(bos.as_slice()).unwrap_or(ids);
    let runs = without_bos.chunks(chunk_size - bos.len());
    runs.map(move |run| [&bos, run].concat())
}

/// Gives the bytes of memory that a chunk takes.
pub fn chunk_bytes(chunk: &[u32]) -> usize {
    size_of_val(chunk) + BYTES_PER_CHUNK
}

/// Each source starts a document, and so does each separator.
fn documents_in<'t>(prefix: &'t Prefix, separator: Option<&Separator>) -> Vec<Document<'t>> {
    let mut documents = vec![];
    for source in 0..prefix.source_starts.len() {
        let (text, extent) = prefix.source(source);
        let mut add = |bytes, extent| {
            documents.push(Document {
                source,
                bytes,
                extent,
            })
        };
        match separator {
            Some(separator) => separator.split(text, extent, add),
            None if is_blank(text) => {}
            None => add(text, extent),
        }
    }
    documents
}

/// A string that marks where documents start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Marker {
    /// `--split-on`: it is the start of the next document.
    Kept(String),
    /// `--separator`: it belongs to no document.
    Dropped(String),
}

struct Separator {
    flag: &'static str,
    bytes: Vec<u8>,
    is_kept: bool,
    regex: Regex,
}

struct Document<'t> {
    /// The index of the source that it lies in.
    source: usize,
    bytes: &'t [u8],
    /// Whether it is complete. The last document of a prefix may go on beyond it.
    extent: Extent,
}

impl Separator {
    fn new(marker: &Marker, text: &Text) -> Result<Self> {
        let (flag, string) = match marker {
            Marker::Kept(string) => ("--split-on", string),
            Marker::Dropped(string) => ("--separator", string),
        };
        let bytes = text.spell(string);
        ensure!(!bytes.is_empty(), "{flag} needs a string that is not empty");
        let literal: String = bytes.iter().map(|byte| format!(r"\x{byte:02X}")).collect();
        let regex = Regex::new(&format!("(?-u){literal}"))
            .ok()
            .with_context(|| format!("the {flag} string is too long"))?;
        Ok(Self {
            flag,
            is_kept: matches!(marker, Marker::Kept(_)) && !is_blank(&bytes),
            bytes,
            regex,
        })
    }

    /// Warns if the separator does not occur, which may be for lack of `-e`.
    fn warning_about(&self, text: &[u8]) -> Option<String> {
        if self.regex.is_match(text) {
            return None;
        }
        let shown = String::from_utf8_lossy(&self.bytes);
        let mut warning = format!(
            "{} {shown:?} does not occur in the text that is used",
            self.flag
        );
        if shown.contains('\\') {
            warning.push_str("; escapes such as \\n need -e");
        }
        Some(warning)
    }

    /// Passes on the documents of one source, except those that are blank.
    fn split<'t>(
        &self,
        text: &'t [u8],
        extent: Extent,
        mut on_document: impl FnMut(&'t [u8], Extent),
    ) {
        let mut add = |stretch: &'t [u8], extent| {
            let body = stretch.strip_prefix(&self.bytes[..]).unwrap_or(stretch);
            if !is_blank(body) {
                on_document(if self.is_kept { stretch } else { body }, extent);
            }
        };
        let mut start = 0;
        for found in self.regex.find_iter(text) {
            add(&text[start..found.start()], Extent::Whole);
            start = found.start();
        }
        let tail = &text[start..];
        if extent == Extent::Whole {
            add(tail, Extent::Whole);
        } else if tail.len() >= 2 * self.bytes.len() {
            // The last bytes may be the first of a separator, so they are held back. What
            // remains must be long enough to show whether it starts with one.
            add(&tail[..tail.len() - self.bytes.len()], Extent::Start);
        }
    }
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(u8::is_ascii_whitespace)
}
