//! The rows that go through the layers together, and what they carry from one to the next.

use std::ops::Range;

use crate::kernels::Matrix;

/// Independent token sequences, one after the other.
#[derive(Clone, Default)]
pub struct Sequences {
    pub tokens: Vec<u32>,
    pub ranges: Vec<Range<usize>>,
    /// For each row, its sequence.
    pub owners: Vec<u32>,
}

/// Some consecutive sequences.
pub struct Batch {
    pub rows: Range<usize>,
    /// Counted from the batch's first row.
    pub sequences: Vec<Range<usize>>,
}

impl Sequences {
    pub fn new(sequences: impl IntoIterator<Item = impl AsRef<[u32]>>) -> Self {
        let mut joined = Self::default();
        for sequence in sequences {
            let start = joined.tokens.len();
            joined.tokens.extend_from_slice(sequence.as_ref());
            joined
                .owners
                .resize(joined.tokens.len(), joined.ranges.len() as u32);
            joined.ranges.push(start..joined.tokens.len());
        }
        joined
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    pub fn position(&self, row: usize) -> usize {
        row - self.ranges[self.owners[row] as usize].start
    }

    /// Cuts the sequences into batches of at most `max_rows`, or of one sequence, and of similar size.
    pub fn batches(&self, max_rows: usize) -> Vec<Batch> {
        let even_rows = self.rows().div_ceil(self.rows().div_ceil(max_rows).max(1));
        let mut batches: Vec<Batch> = vec![];
        for range in &self.ranges {
            let has_room = |batch: &Batch| {
                batch.rows.len() < even_rows && batch.rows.len() + range.len() <= max_rows
            };
            if !batches.last().is_some_and(has_room) {
                batches.push(Batch {
                    rows: range.start..range.start,
                    sequences: vec![],
                });
            }
            if let Some(Batch { rows, sequences }) = batches.last_mut() {
                sequences.push(rows.len()..rows.len() + range.len());
                rows.end = range.end;
            }
        }
        batches
    }
}

impl Batch {
    pub fn position(&self, row: usize) -> usize {
        row - self.sequences[self
            .sequences
            .partition_point(|sequence| sequence.end <= row)]
        .start
    }
}

/// All that one layer hands to the next.
pub struct Stream {
    pub residual: Matrix,
    /// Finished keys and values that later layers reuse.
    pub shared: Vec<Matrix>,
}

impl Stream {
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        std::iter::once(&self.residual).chain(&self.shared)
    }

    pub fn matrices_mut(&mut self) -> impl Iterator<Item = &mut Matrix> {
        std::iter::once(&mut self.residual).chain(&mut self.shared)
    }

    pub fn clear(&mut self, rows: Range<usize>) {
        self.matrices_mut()
            .for_each(|matrix| matrix.update(rows.clone(), |_, row| row.fill(0.0)));
    }

    /// Grows to `rows` with copies of the first `period` rows.
    pub fn fork(&mut self, period: usize, rows: usize) {
        for matrix in self.matrices_mut().filter(|matrix| matrix.rows() < rows) {
            let source = |row| {
                if row < matrix.rows() {
                    row
                } else {
                    row % period
                }
            };
            *matrix = Matrix::from_rows(rows, matrix.columns(), |row, out| {
                out.copy_from_slice(matrix.row(source(row)))
            });
        }
    }
}
