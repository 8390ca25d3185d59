//! The chunks of one data set: its files are interleaved in turns, and its short texts are packed.
//!
//! A file's first turn is one chunk, and each later one half as many as it has given so far. Only one file is open at
//! a time, so each turn rereads it from its start; since turns grow geometrically, that costs a few readings in all.
//! The order does not depend on how many chunks are taken.

use std::collections::VecDeque;

use anyhow::Result;

use super::chunker::RecordChunks;
use super::folder::DataFile;
use super::records::RecordFile;
use super::{Dataset, RecordChunker};

/// The size up to which a text file is tokenized whole, so that it can start at any chunk.
const SMALL_TEXT_BYTES: u64 = 128 << 10;
/// 2^32 divided by the golden ratio. Sorting by its multiples shuffles the files evenly.
const GOLDEN_STEP: u32 = 0x9E37_79B9;

pub struct DatasetChunks<'a> {
    waiting: VecDeque<FileCursor<'a>>,
    turn: Option<Turn<'a>>,
    /// Short texts that do not yet fill a chunk, without BOS.
    packed: Vec<u32>,
    /// Whether the last of those texts has no line end of its own.
    needs_line_end: bool,
    ready: VecDeque<Vec<u32>>,
}

/// How far one file has been read.
struct FileCursor<'a> {
    file: &'a DataFile,
    /// For a small text, the chunk to start at. Source files all begin alike, with licences and imports.
    first_chunk: Option<usize>,
    records_done: usize,
    /// Chunks of the current record that have been taken.
    chunks_done: usize,
    chunks_given: usize,
}

struct Turn<'a> {
    cursor: FileCursor<'a>,
    /// The open file, or `None` for a plain text, which counts as one record.
    records: Option<RecordFile<'a>>,
    chunks_left: usize,
}

impl<'a> DatasetChunks<'a> {
    pub fn new(dataset: &'a Dataset, chunker: &RecordChunker) -> Self {
        let mut files: Vec<_> = dataset.files.iter().enumerate().collect();
        let is_sampled = files.len() > 1 && !chunker.keeps_records_whole();
        if is_sampled {
            files.sort_by_key(|&(index, _)| (index as u32).wrapping_mul(GOLDEN_STEP));
        }
        let cursor = |(index, file): (usize, &'a DataFile)| FileCursor {
            file,
            first_chunk: (is_sampled && file.bytes <= SMALL_TEXT_BYTES).then_some(index),
            records_done: 0,
            chunks_done: 0,
            chunks_given: 0,
        };
        Self {
            waiting: files.into_iter().map(cursor).collect(),
            turn: None,
            packed: vec![],
            needs_line_end: false,
            ready: VecDeque::new(),
        }
    }

    pub fn next_chunk(&mut self, chunker: &mut RecordChunker<'a>) -> Result<Option<Vec<u32>>> {
        while self.ready.is_empty() {
            let turn = if let Some(turn) = self.turn.take() {
                turn
            } else if let Some(cursor) = self.waiting.pop_front() {
                self.start_turn(cursor, chunker)?
            } else {
                let rest = std::mem::take(&mut self.packed);
                return Ok((!rest.is_empty()).then(|| chunker.with_bos(&rest)));
            };
            self.read_record(turn, chunker)?;
        }
        Ok(self.ready.pop_front())
    }

    fn start_turn(&self, cursor: FileCursor<'a>, chunker: &RecordChunker<'a>) -> Result<Turn<'a>> {
        let mut records = chunker.open(cursor.file)?;
        if let Some(records) = &mut records {
            for _ in 0..cursor.records_done {
                records.next_value()?;
            }
        }
        let chunks_left = match self.waiting.is_empty() || chunker.keeps_records_whole() {
            true => usize::MAX,
            false => (cursor.chunks_given / 2).max(1),
        };
        Ok(Turn {
            cursor,
            records,
            chunks_left,
        })
    }

    /// Takes as much of the next record as the turn allows. A file that has ended is not put back.
    fn read_record(&mut self, mut turn: Turn<'a>, chunker: &mut RecordChunker) -> Result<()> {
        let cursor = &mut turn.cursor;
        // One chunk more than the turn needs shows whether the record goes on.
        let limit = turn.chunks_left.saturating_add(cursor.chunks_done + 1);
        let cut = match &mut turn.records {
            Some(records) => chunker.cut_next(records, limit, cursor.chunks_done == 0)?,
            None => Some(chunker.cut_file(&cursor.file.path, limit, cursor.first_chunk)?),
        };
        let Some(mut cut) = cut else {
            return Ok(());
        };
        let chunks = std::mem::take(&mut cut.chunks);
        for chunk in chunks.into_iter().skip(cursor.chunks_done) {
            if turn.chunks_left == 0 {
                self.waiting.push_back(turn.cursor);
                return Ok(());
            }
            cursor.chunks_done += 1;
            if let Some(chunk) = self.pack(chunk, &cut, chunker) {
                self.ready.push_back(chunk);
                cursor.chunks_given += 1;
                turn.chunks_left -= 1;
            }
        }
        cursor.records_done += 1;
        cursor.chunks_done = 0;
        match (&turn.records, turn.chunks_left) {
            (None, _) => {}
            (Some(_), 0) => self.waiting.push_back(turn.cursor),
            (Some(_), _) => self.turn = Some(turn),
        }
        Ok(())
    }

    /// Returns the chunk itself if it needs no packing. Otherwise adds it to `packed`, and returns a chunk once that is
    /// full.
    fn pack(
        &mut self,
        chunk: Vec<u32>,
        cut: &RecordChunks,
        chunker: &RecordChunker,
    ) -> Option<Vec<u32>> {
        if !cut.is_packed || chunk.len() == chunker.chunk_size() {
            return Some(chunk);
        }
        if self.needs_line_end && !self.packed.is_empty() {
            self.packed.extend(chunker.line_end());
        }
        let bos_len = chunker.with_bos(&[]).len();
        self.packed.extend(&chunk[bos_len..]);
        self.needs_line_end = !cut.has_line_end;
        let room = chunker.chunk_size() - bos_len;
        let rest = self.packed.get(room..)?.to_vec();
        let full = chunker.with_bos(&self.packed[..room]);
        self.packed = rest;
        Some(full)
    }
}
