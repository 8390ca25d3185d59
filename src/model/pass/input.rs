//! The input of weight products, rounded once for all the weights that share it.

use std::ops::Range;
use std::sync::Arc;

use super::halt::Halt;
use crate::kernels::{Compute, Matrix, Operand, SQUARES_BLOCK};
use crate::model::site::Site;
use crate::model::stream::Sequences;
use crate::model::weight::Weight;

pub struct Input {
    pub site: Site,
    pub arrangement: Arrangement,
    /// Each row belongs to this row of the stream. They ascend within a run.
    pub origins: Vec<u32>,
    /// Each row belongs to this sequence.
    pub owners: Vec<u32>,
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
    /// Each token has one row, and each expert picks those of its own tokens.
    Routed(Arc<Assignment>),
    /// Some experts have a run each, with a row for each of their tokens.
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
    ) -> Result<Self, Halt> {
        let owners: Vec<_> = origins
            .iter()
            .map(|&row| sequences.owners[row as usize])
            .collect();
        let mut blocks = vec![];
        for run in arrangement.runs(origins.len()) {
            blocks.extend(square_blocks(run.rows, |row| owners[row]));
        }
        let operand = Operand::new(compute, values, &blocks).map_err(|row| Halt::NotFinite {
            tensor: weight.name.to_string(),
            in_weights: false,
            sequence: owners[row] as usize,
        })?;
        let site = weight.site.expect("a table has no input");
        Ok(Self {
            site,
            arrangement,
            origins,
            owners,
            operand,
            blocks,
        })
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

    /// Lists the sums of squares of each column, for each block of `rows`. Those must be whole sequences.
    pub fn block_squares(&self, rows: Range<usize>) -> impl Iterator<Item = &[f32]> {
        let block_at = |row: usize| self.blocks.partition_point(|block| block.start < row);
        (block_at(rows.start)..block_at(rows.end)).map(|block| self.operand.squares().row(block))
    }

    /// Gives the rows of the stream for which [`Self::of_token`] may have something.
    pub fn token_rows(&self) -> Range<usize> {
        let rows = self.origins.iter().map(|&row| row as usize);
        rows.clone().min().unwrap_or(0)..rows.max().map_or(0, |last| last + 1)
    }

    /// Finds the one row that stands for a row of the stream. Inside experts it is that of the first choice.
    pub fn of_token(&self, stream_row: usize) -> Option<&[f32]> {
        let rows = match &self.arrangement {
            Arrangement::Tokens | Arrangement::Routed(_) => 0..self.rows(),
            Arrangement::Heads(_) => return None,
            Arrangement::Experts(runs, assignment) => {
                let expert = assignment.first_choices[stream_row] as usize;
                runs.iter().find(|run| run.matrix == expert)?.rows.clone()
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
            Self::Tokens | Self::Routed(_) => vec![RowRun {
                matrix: 0,
                rows: 0..rows,
            }],
            Self::Heads(runs) | Self::Experts(runs, _) => runs.clone(),
        }
    }
}

/// Cuts `rows` wherever their sequence changes, and into pieces short enough to sum in `f32`.
pub fn square_blocks(
    rows: Range<usize>,
    owner: impl Fn(usize) -> u32,
) -> impl Iterator<Item = Range<usize>> {
    let mut start = rows.start;
    std::iter::from_fn(move || {
        let longest = (start..rows.end).take(SQUARES_BLOCK);
        let last = longest
            .take_while(|&row| owner(row) == owner(start))
            .last()?;
        let block = start..last + 1;
        start = block.end;
        Some(block)
    })
}
