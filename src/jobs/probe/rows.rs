//! The rows of one wave of probes.
//!
//! ```text
//! | clean sequences | copy for probe 0 | copy for probe 1 | ...
//! ```
//!
//! A probe's copy is added at its first stage. Each of its rows has a clean twin with the same token.

use std::ops::Range;

use super::set::{ProbeSet, ProbeSpec};
use crate::kernels::Workspace;
use crate::model::{Sequences, Stream};

pub struct ProbeRows<'a> {
    pub clean: &'a Sequences,
    pub probes: Vec<&'a ProbeSpec>,
}

impl<'a> ProbeRows<'a> {
    /// Takes `count` of the shard's probes, from `first` on.
    pub fn new(set: &'a ProbeSet, first: usize, count: usize) -> Self {
        let probes = set.own[first..][..count]
            .iter()
            .map(|&index| &set.probes[index])
            .collect();
        Self {
            clean: &set.sequences,
            probes,
        }
    }

    pub fn clean_twin(&self, row: usize) -> usize {
        row % self.clean.rows()
    }

    /// Gives the rows that see a tensor coarsely, if any probe has it.
    pub fn rows_probing(&self, tensor: usize) -> Option<Range<usize>> {
        let copy = 1 + self
            .probes
            .iter()
            .position(|probe| probe.tensors.contains(&tensor))?;
        Some(copy * self.clean.rows()..(copy + 1) * self.clean.rows())
    }

    /// Counts the rows that go through a stage.
    pub fn rows_in(&self, stage: usize) -> usize {
        self.copies_in(stage) * self.clean.rows()
    }

    /// Lays out the first `rows`, which must be whole copies.
    pub fn sequences(&self, rows: usize) -> Sequences {
        let clean = self
            .clean
            .ranges
            .iter()
            .map(|rows| &self.clean.tokens[rows.clone()]);
        Sequences::new(std::iter::repeat_n(clean, rows / self.clean.rows()).flatten())
    }

    /// Grows the stream to `rows`. The new rows start as their clean twins are now.
    pub fn fork(&self, stream: &mut Stream, rows: usize, workspace: &Workspace) {
        for matrix in stream.matrices_mut().filter(|matrix| matrix.rows() < rows) {
            *matrix = workspace.matrix_from_rows(rows, matrix.columns(), |row, out| {
                let source = if row < matrix.rows() {
                    row
                } else {
                    self.clean_twin(row)
                };
                out.copy_from_slice(matrix.row(source));
            });
        }
    }

    fn copies_in(&self, stage: usize) -> usize {
        1 + self
            .probes
            .partition_point(|probe| probe.first_stage <= stage)
    }
}
