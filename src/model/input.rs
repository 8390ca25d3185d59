//! The input of weight products, made ready once for all the weights that share it.

use std::ops::Range;

use super::Site;
use super::squares::{Seen, blocks};
use super::stream::Sequences;
use crate::kernels::{Arithmetic, Matrix, Operand, Route};

/// Consecutive rows that go through one matrix of a weight.
#[derive(Clone, Debug)]
pub struct Run {
    pub matrix: usize,
    pub rows: Range<usize>,
}

pub struct Input {
    pub site: Site,
    /// Or else the sequence of the first row that is not finite.
    pub(super) operand: Result<Operand, usize>,
    pub(super) runs: Vec<Run>,
    /// For each row, the row of the stream that it belongs to. They ascend within a run.
    pub(super) origins: Vec<u32>,
    owners: Vec<u32>,
    blocks: Vec<Range<usize>>,
}

impl Input {
    pub(super) fn new(
        site: Site,
        values: Matrix,
        runs: Vec<Run>,
        origins: Vec<u32>,
        sequences: &Sequences,
        arithmetic: Arithmetic,
    ) -> Self {
        let owners: Vec<_> = origins
            .iter()
            .map(|&origin| sequences.owners[origin as usize])
            .collect();
        let blocks: Vec<_> = runs
            .iter()
            .flat_map(|run| blocks(run.rows.clone(), |row| owners[row]))
            .collect();
        let operand = Operand::new(values, &blocks, arithmetic).map_err(|row| owners[row] as usize);
        Self {
            site,
            operand,
            runs,
            origins,
            owners,
            blocks,
        }
    }

    pub fn rows(&self) -> usize {
        self.origins.len()
    }

    /// The rows of `run` that belong to the stream's first `observed` rows.
    pub(super) fn seen_in_run(&self, run: &Run, observed: usize) -> Option<Seen<'_>> {
        let rows =
            self.origins[run.rows.clone()].partition_point(|&origin| (origin as usize) < observed);
        let block_at = |row: usize| self.blocks.partition_point(|block| block.start < row);
        let blocks = block_at(run.rows.start)..block_at(run.rows.start + rows);
        Some(Seen::Summed {
            squares: self.operand.as_ref().ok()?.squares(),
            blocks,
            rows,
        })
    }

    /// The same for rows picked in ascending order.
    pub(super) fn seen_on_routes<'a>(
        &'a self,
        routes: &'a [Route],
        observed: usize,
    ) -> Option<Seen<'a>> {
        let rows = routes
            .partition_point(|route| (self.origins[route.input as usize] as usize) < observed);
        Some(Seen::Picked {
            values: self.operand.as_ref().ok()?.values(),
            routes: &routes[..rows],
            owners: &self.owners,
        })
    }
}
