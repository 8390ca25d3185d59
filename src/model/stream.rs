//! The rows that go through the stages together, and what they carry from one to the next.

use std::iter::once;
use std::ops::Range;

use crate::kernels::Matrix;

/// Independent token sequences, one after the other. Each token is one row of the stream.
#[derive(Clone, Default)]
pub struct Sequences {
    pub tokens: Vec<u32>,
    /// The rows of each sequence.
    pub ranges: Vec<Range<usize>>,
    /// The index of each row's sequence.
    pub owners: Vec<u32>,
}

/// Some consecutive sequences, which go through a mixer or a dense FFN at once.
pub struct Batch {
    pub rows: Range<usize>,
    /// The rows of each sequence, counted from the batch's first.
    pub sequences: Vec<Range<usize>>,
}

/// The activations that one stage hands to the next.
pub struct Stream {
    pub residual: Matrix, // (rows, width)
    /// What layers store for later ones.
    pub shared: Vec<Matrix>, // each (rows, a width of its own)
}

/// The content of a matrix in [`Stream::shared`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shared {
    /// One of several sets of keys and values.
    KeysAndValues(usize),
    /// The saved residual of a block of layers.
    Residual(usize),
    /// An indexer's choice.
    Masks,
    /// Compressed keys.
    Pools,
    IndexerKeys,
}

impl Sequences {
    pub fn new(sequences: impl IntoIterator<Item = impl AsRef<[u32]>>) -> Self {
        let mut joined = Self::default();
        for (index, sequence) in (0..).zip(sequences) {
            let start = joined.tokens.len();
            joined.tokens.extend_from_slice(sequence.as_ref());
            joined.owners.resize(joined.tokens.len(), index);
            joined.ranges.push(start..joined.tokens.len());
        }
        joined
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// Counts the tokens before a row in its sequence.
    pub fn position(&self, row: usize) -> usize {
        row - self.ranges[self.owners[row] as usize].start
    }

    /// Cuts the sequences into batches of similar size. Each has at most `max_rows`, or just one sequence.
    pub fn batches(&self, max_rows: usize) -> Vec<Batch> {
        let count = self.rows().div_ceil(max_rows).max(1);
        let even_rows = self.rows().div_ceil(count);
        let mut batches: Vec<Batch> = vec![];
        for range in &self.ranges {
            match batches.last_mut() {
                Some(Batch { rows, sequences })
                    if rows.len() < even_rows && rows.len() + range.len() <= max_rows =>
                {
                    sequences.push(rows.len()..rows.len() + range.len());
                    rows.end = range.end;
                }
                _ => batches.push(Batch {
                    rows: range.clone(),
                    sequences: once(0..range.len()).collect(),
                }),
            }
        }
        batches
    }
}

impl Batch {
    /// Counts the tokens before a row of the batch in its sequence.
    pub fn position(&self, row: usize) -> usize {
        let sequence = self.sequences.partition_point(|rows| rows.end <= row);
        row - self.sequences[sequence].start
    }
}

impl Stream {
    pub fn rows(&self) -> usize {
        self.residual.rows()
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        once(&self.residual).chain(&self.shared)
    }

    pub fn matrices_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        once(&mut self.residual).chain(&mut self.shared)
    }
}
