//! One matrix of a weight as the kernels read it: as it is stored, or altered.

use std::ops::Range;

use super::viewpoint::Alteration;
use crate::kernels::{Factor, RowSource, Scratch};
use crate::model::weight::Weight;

/// The block of every stored type divides this many values.
const LARGEST_BLOCK: usize = 256;

#[derive(Clone, Copy)]
pub struct WeightSource<'a> {
    pub weight: &'a Weight,
    pub matrix: usize,
    pub alteration: Option<&'a dyn Alteration>,
}

impl WeightSource<'_> {
    /// Drops the alteration, unless this row of the stream sees it.
    pub fn as_seen_by(self, stream_row: usize) -> Self {
        let alteration = self
            .alteration
            .filter(|altered| altered.stream_rows().contains(&stream_row));
        Self { alteration, ..self }
    }

    pub fn factor(&self) -> Factor<'_> {
        Factor {
            weights: self,
            scale: self.weight.scale_of(self.matrix),
            bias: self.weight.bias_of(self.matrix),
        }
    }

    /// Reads part of one row of a table, from `first_column` on.
    pub fn look_up(&self, row: usize, first_column: usize, out: &mut [f32]) {
        let start = first_column - first_column % LARGEST_BLOCK;
        let end = (first_column + out.len())
            .next_multiple_of(LARGEST_BLOCK)
            .min(self.weight.width);
        let mut blocks = Scratch::new(end - start);
        self.read(row, start, &mut blocks);
        out.copy_from_slice(&blocks[first_column - start..][..out.len()]);
        self.finished(row..row + 1);
    }

    fn read(&self, row: usize, first_column: usize, out: &mut [f32]) {
        self.weight.decode(self.matrix, row, first_column, out);
        if let Some(alteration) = self.alteration {
            alteration.apply(row, first_column, out);
        }
    }
}

impl RowSource for WeightSource<'_> {
    fn rows(&self) -> usize {
        self.weight.rows
    }

    fn decode(&self, rows: Range<usize>, out: &mut [f32], stride: usize) {
        for (index, row) in rows.enumerate() {
            self.read(row, 0, &mut out[index * stride..][..self.weight.width]);
        }
    }

    fn finished(&self, rows: Range<usize>) {
        self.weight.note_read(self.matrix, rows);
    }
}
