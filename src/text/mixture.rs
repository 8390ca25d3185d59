//! Mixes the chunks of several data sets: the next always comes from the one that has given the fewest tokens.
//!
//! So any prefix of the chunks covers the data sets evenly, and is the same on every run.

use std::collections::VecDeque;

use anyhow::{Result, ensure};

use super::chunking::ChunkOptions;
use super::corpus::CalibrationData;
use super::dataset::{DatasetChunks, RecordChunker, Remarks};
use super::documents;
use super::reader::too_long;
use super::tokenizer::Tokenizer;
use crate::gguf::Metadata;

pub struct Mixture<'a> {
    chunker: RecordChunker<'a>,
    /// The data sets in the order given, and then the plain text, if there is one.
    parts: Vec<Component<'a>>,
    /// Messages on which files were taken from each folder.
    notes: Vec<String>,
}

struct Component<'a> {
    name: String,
    /// The rest of the data set, or `None` for the plain text, which is cut at once.
    unread: Option<DatasetChunks<'a>>,
    /// Chunks that have been cut, and wait for their turn.
    chunks: VecDeque<Vec<u32>>,
    tokens_given: usize,
}

impl<'a> Mixture<'a> {
    pub fn new(
        data: &'a CalibrationData,
        tokenizer: &'a Tokenizer,
        metadata: &'a Metadata,
        options: &ChunkOptions,
    ) -> Result<Self> {
        options.check()?;
        documents::check_chunk_size(tokenizer, options)?;
        // Half of the memory is for the chunks that are taken. The parts share the rest for reading and tokenizing.
        let part_count = data.datasets.len() + usize::from(!data.text.names.is_empty());
        let memory = options.memory / 2 / part_count.max(1);
        let part_options = ChunkOptions {
            memory,
            ..options.clone()
        };
        let mut chunker = RecordChunker::new(
            tokenizer,
            metadata,
            part_options.clone(),
            &data.record_options,
        );
        let mut parts = vec![];
        for dataset in &data.datasets {
            chunker.warn(dataset.warnings.iter().cloned());
            let mut part = Component {
                name: dataset.name.clone(),
                unread: Some(DatasetChunks::new(dataset, &chunker)),
                chunks: VecDeque::new(),
                tokens_given: 0,
            };
            // Read one chunk now, so that an unusable data set fails even if no chunk is taken from it.
            part.refill(&mut chunker)?;
            let skipped = chunker.skipped_records().map(|line| format!("; {line}"));
            ensure!(
                !part.chunks.is_empty(),
                "the data set {} has no record with any text{}",
                dataset.path.display(),
                skipped.unwrap_or_default()
            );
            parts.push(part);
        }
        if !data.text.names.is_empty() {
            parts.push(Component {
                name: data.text.names.join(" + "),
                unread: None,
                chunks: chunker.cut_text(&data.text, &part_options)?.into(),
                tokens_given: 0,
            });
        }
        let notes = data.datasets.iter().filter_map(|it| it.note.clone());
        Ok(Self {
            chunker,
            parts,
            notes: notes.collect(),
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|part| part.name.as_str())
    }

    /// Gives the next chunk, with the index of its data set in [`Self::names`].
    pub fn next_chunk(&mut self) -> Result<Option<(usize, Vec<u32>)>> {
        let mut turns: Vec<_> = self.parts.iter_mut().enumerate().collect();
        turns.sort_by_key(|(_, part)| part.tokens_given);
        for (index, part) in turns {
            part.refill(&mut self.chunker)?;
            if let Some(chunk) = part.chunks.pop_front() {
                part.tokens_given += chunk.len();
                return Ok(Some((index, chunk)));
            }
        }
        Ok(None)
    }

    /// Takes as many chunks as the options want, with those that will be skipped.
    pub(super) fn take_wanted(&mut self, options: &ChunkOptions) -> Result<Vec<(usize, Vec<u32>)>> {
        let mut taken = vec![];
        let mut bytes = 0;
        while taken.len() < options.wanted()
            && let Some((part, chunk)) = self.next_chunk()?
        {
            bytes += documents::chunk_bytes(&chunk);
            if bytes > options.memory / 2 {
                return Err(too_long(options.memory));
            }
            taken.push((part, chunk));
        }
        Ok(taken)
    }

    /// Returns the notes and warnings about the records that have been read.
    pub fn finish(self) -> Result<Remarks> {
        let mut remarks = self.chunker.finish()?;
        remarks.notes.splice(..0, self.notes);
        Ok(remarks)
    }
}

impl<'a> Component<'a> {
    /// Reads on until a chunk waits or the data set ends.
    fn refill(&mut self, chunker: &mut RecordChunker<'a>) -> Result<()> {
        if self.chunks.is_empty()
            && let Some(unread) = &mut self.unread
        {
            self.chunks.extend(unread.next_chunk(chunker)?);
        }
        Ok(())
    }
}
