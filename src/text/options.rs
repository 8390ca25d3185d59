//! How a text is to be cut into chunks, and what is said when it cannot be cut so.

use anyhow::{Result, ensure};

use super::separator::Marker;
use super::tokenizer::Tokenizer;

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
