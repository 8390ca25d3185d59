//! How a text is to be cut into chunks, and what is said when it cannot be cut so.

use anyhow::{Result, ensure};

use super::separator::Marker;
use super::tokenizer::Tokenizer;

/// More tokens than this change an imatrix little.
const AMPLE_TOKENS: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChunkOptions {
    pub chunk_size: usize,
    /// `--chunk` discards this many chunks at the start.
    pub skip: usize,
    /// `--chunks` keeps at most this many.
    pub limit: Option<usize>,
    pub parse_special: bool,
    /// A document starts wherever this occurs.
    pub split_on: Option<Marker>,
    /// Tokenizing takes no more than this many bytes.
    pub memory: usize,
}

/// How the records of data sets are read.
pub struct RecordOptions {
    /// The names of `--text-field`, in lower case.
    pub text_fields: Vec<String>,
    /// The source of a chat template that replaces the model's.
    pub template: Option<String>,
    pub skips_bad_records: bool,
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
            // A plain text must give as much.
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
