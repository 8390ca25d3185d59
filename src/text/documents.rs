//! Cuts documents into chunks. Each starts one, and no token is lost: BOS goes in front, and tails are kept.

use anyhow::{Result, ensure};

use super::joined::{Prefix, Text};
use super::options::ChunkOptions;
use super::prefixes::read_enough;
use super::separator::{Document, Separator, whole_sources};
use super::tokenizer::{Extent, Tokenizer};

/// Each chunk takes this much besides its ids.
const BYTES_PER_CHUNK: usize = 80;

/// The chunks of a text's documents, with those that will be skipped.
pub struct DocumentChunks {
    pub chunks: Vec<Vec<u32>>,
    /// Each chunk has the index of its source here.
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

/// Gives the memory that a chunk takes.
pub fn chunk_bytes(chunk: &[u32]) -> usize {
    size_of_val(chunk) + BYTES_PER_CHUNK
}

fn documents_in<'t>(prefix: &'t Prefix, separator: Option<&Separator>) -> Vec<Document<'t>> {
    match separator {
        Some(separator) => separator.documents(prefix),
        None => whole_sources(prefix),
    }
}
