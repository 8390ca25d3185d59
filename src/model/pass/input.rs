//! The input of weight products, rounded once for all the weights that share it.

use std::ops::Range;
use std::sync::Arc;

use super::halt::Halt;
use crate::kernels::{Compute, Matrix, Operand, PrepareRow, SQUARES_BLOCK, math, vectorized};
use crate::model::site::Site;
use crate::model::stream::Sequences;
use crate::model::weight::Weight;

pub struct Input {
    pub site: Site,
    pub arrangement: Arrangement,
    /// Each row belongs to this row of the stream. They ascend within a run.
    pub origins: Vec<u32>,
    pub(super) operand: Operand,
    /// The operand has summed the squares of each of these blocks of rows.
    blocks: Vec<Range<usize>>,
}

/// Which rows of an input go through which matrix of a weight.
pub enum Arrangement {
    /// Each token has one row, and the weight has one matrix.
    Tokens,
    /// Each head has a run with a row for every token.
    Heads(Vec<RowRun>),
    /// Some experts have a run each, in their order, with a row for each of some of their tokens.
    Experts(Vec<RowRun>, Arc<Assignment>),
}

/// Consecutive rows that go through one matrix of a weight.
#[derive(Clone, Debug)]
pub struct RowRun {
    pub matrix: usize,
    pub rows: Range<usize>,
}

/// Where a router sends the rows of the stream.
pub struct Assignment {
    /// Each expert's rows are in ascending order.
    pub by_expert: Vec<Vec<Assigned>>,
    /// Each row has this expert as its best.
    pub first_choices: Vec<u32>,
}

/// A row of the stream, with the factor on an expert's result for it.
#[derive(Clone, Copy)]
pub struct Assigned {
    pub row: u32,
    pub weight: f32,
}

impl Input {
    /// Makes the input of `weight`, whose name the error carries if a value is not finite.
    pub(super) fn new(
        compute: Compute,
        sequences: &Sequences,
        weight: &Weight,
        values: Matrix,
        origins: Vec<u32>,
        arrangement: Arrangement,
        prepare: PrepareRow,
    ) -> Result<Self, Halt> {
        let mut blocks = vec![];
        for run in arrangement.runs(origins.len()) {
            blocks.extend(square_blocks(sequences, &origins, run.rows));
        }
        let operand =
            Operand::new(compute, values, &blocks, prepare).map_err(|row| Halt::NotFinite {
                tensor: weight.name.to_string(),
                in_weights: false,
                sequence: sequences.owners[origins[row] as usize] as usize,
            })?;
        let site = weight.site.expect("a table has no input");
        Ok(Self {
            site,
            arrangement,
            origins,
            operand,
            blocks,
        })
    }

    /// Gives the operand with its values rounded to 8 bits in blocks, unless that makes one overflow.
    pub(super) fn in_8_bits(&self, compute: Compute, block_len: usize) -> Option<Operand> {
        let round = |values: &mut [f32]| {
            vectorized(
                #[inline(always)]
                || math::round_to_8_bits(values, block_len),
            );
        };
        self.operand.changed(compute, &self.blocks, &round).ok()
    }

    pub fn rows(&self) -> usize {
        self.origins.len()
    }

    pub fn values(&self) -> &Matrix {
        self.operand.values()
    }

    pub fn runs(&self) -> Vec<RowRun> {
        self.arrangement.runs(self.rows())
    }

    /// Only an input inside experts has one.
    pub fn assignment(&self) -> Option<&Assignment> {
        match &self.arrangement {
            Arrangement::Experts(_, assignment) => Some(assignment),
            _ => None,
        }
    }

    /// Lists the sums of squares of each column, for each block of `rows`. Those must be whole sequences.
    pub fn block_squares(&self, rows: Range<usize>) -> impl Iterator<Item = &[f32]> {
        let block_at = |row: usize| self.blocks.partition_point(|block| block.start < row);
        (block_at(rows.start)..block_at(rows.end)).map(|block| self.operand.squares().row(block))
    }

    /// Gives the rows of the stream for which [`Self::of_token`] may have something.
    pub fn token_rows(&self) -> Range<usize> {
        let runs = self.runs();
        let by_run = || runs.iter().map(|run| &self.origins[run.rows.clone()]);
        let first = by_run().filter_map(<[u32]>::first).min();
        let last = by_run().filter_map(<[u32]>::last).max();
        first.map_or(0, |&row| row as usize)..last.map_or(0, |&row| row as usize + 1)
    }

    /// Finds the one row that stands for a row of the stream. Inside experts it is that of the first choice.
    pub fn of_token(&self, stream_row: usize) -> Option<&[f32]> {
        let rows = match &self.arrangement {
            Arrangement::Tokens => 0..self.rows(),
            Arrangement::Heads(_) => return None,
            Arrangement::Experts(runs, assignment) => {
                let expert = assignment.first_choices[stream_row] as usize;
                let run = runs.binary_search_by_key(&expert, |run| run.matrix).ok()?;
                runs[run].rows.clone()
            }
        };
        let index = self.origins[rows.clone()]
            .binary_search(&(stream_row as u32))
            .ok()?;
        Some(self.values().row(rows.start + index))
    }
}

impl Arrangement {
    fn runs(&self, rows: usize) -> Vec<RowRun> {
        match self {
            Self::Tokens => vec![RowRun {
                matrix: 0,
                rows: 0..rows,
            }],
            Self::Heads(runs) | Self::Experts(runs, _) => runs.clone(),
        }
    }
}

/// Cuts `rows` wherever their sequence changes, and into pieces short enough to sum in `f32`.
fn square_blocks(
    sequences: &Sequences,
    origins: &[u32],
    mut rows: Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let longest = &origins[rows.start..rows.end.min(rows.start + SQUARES_BLOCK)];
        let sequence = &sequences.ranges[sequences.owners[*longest.first()? as usize] as usize];
        let start = rows.start;
        rows.start += longest.partition_point(|&row| (row as usize) < sequence.end);
        Some(start..rows.start)
    })
}
