//! The input of weight products, rounded once for all the weights that share it.

use std::ops::Range;
use std::sync::Arc;

use super::{Halt, Pass};
use crate::kernels::{
    BalancedRows, Compute, Matrix, Operand, PrepareRow, SQUARES_BLOCK, math, parallel, vectorized,
};
use crate::model::site::Site;
use crate::model::stream::Sequences;
use crate::model::weight::Weight;

pub struct Input {
    pub site: Site,
    pub arrangement: Arrangement,
    /// Each row's row of the residual stream, ascending within a run.
    pub origins: Vec<u32>,
    pub(super) operand: Operand,
    /// The blocks of rows whose squares the operand has summed.
    blocks: Vec<Range<usize>>,
}

/// Which rows of an input go through which matrix of a weight.
#[derive(Clone)]
pub enum Arrangement {
    /// One row per token, for a weight with one matrix.
    Tokens,
    /// One run per head, each with a row for every token.
    Heads(Vec<RowRun>),
    /// One run per expert of a group, in order, with rows for some or all of its tokens.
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
    /// Each expert's rows, in ascending order.
    pub by_expert: Vec<Vec<Assigned>>,
    /// Each row's top expert.
    pub first_choices: Vec<u32>,
}

/// A row of the stream, with the factor on an expert's result for it.
#[derive(Clone, Copy)]
pub struct Assigned {
    pub row: u32,
    pub weight: f32,
}

impl Pass<'_> {
    /// Makes `values`, which hold the stream's `rows`, the input of `weight` and of all weights at its site.
    pub(in crate::model) fn input(
        &mut self,
        weight: &Weight,
        values: Matrix,
        rows: &Range<usize>,
    ) -> Result<Input, Halt> {
        self.prepared_input(weight, values, rows, &|_, _| {})
    }

    /// [`Self::input`], but `prepare` first writes or changes each row.
    pub(in crate::model) fn prepared_input(
        &mut self,
        weight: &Weight,
        values: Matrix,
        rows: &Range<usize>,
        prepare: PrepareRow,
    ) -> Result<Input, Halt> {
        let origins = (rows.start as u32..rows.end as u32).collect();
        self.arranged_input(weight, values, origins, Arrangement::Tokens, prepare)
    }

    /// Makes an input for heads or experts. `origins` gives each row's row of the stream.
    pub(in crate::model) fn arranged_input(
        &mut self,
        weight: &Weight,
        values: Matrix,
        origins: Vec<u32>,
        arrangement: Arrangement,
        prepare: PrepareRow,
    ) -> Result<Input, Halt> {
        let input = self.new_input(weight, values, origins, arrangement, prepare)?;
        self.observer.input(&input);
        Ok(input)
    }

    /// Makes an input that the observer does not see, for rows that may go through a weight many times.
    pub(in crate::model) fn unobserved_input(
        &self,
        weight: &Weight,
        values: Matrix,
        origins: Vec<u32>,
    ) -> Result<Input, Halt> {
        self.new_input(weight, values, origins, Arrangement::Tokens, &|_, _| {})
    }

    /// Shows the experts' input before it is routed. `write_row` makes any row of the stream.
    pub(in crate::model) fn show_expert_rows(&mut self, weight: &Weight, write_row: PrepareRow) {
        self.observer.expert_rows(write_row);
        // All experts share one balance, and no group of them has all rows of the sample.
        let rows = self.viewpoint.sample();
        let sample = self.matrix_from_rows(rows.len(), weight.width, |row, out| {
            write_row(rows.start + row, out)
        });
        self.viewpoint
            .balance(weight, 0, &Vec::from_iter(sample.iter_rows()));
    }

    pub(super) fn new_input(
        &self,
        weight: &Weight,
        mut values: Matrix,
        origins: Vec<u32>,
        arrangement: Arrangement,
        prepare: PrepareRow,
    ) -> Result<Input, Halt> {
        let mut blocks = vec![];
        for run in arrangement.runs(origins.len()) {
            blocks.extend(square_blocks(self.sequences, &origins, run.rows));
        }
        let not_finite = |row: usize| Halt::NotFinite {
            tensor: weight.name.to_string(),
            in_weights: false,
            sequence: self.sequences.owners[origins[row] as usize] as usize,
        };
        // The sample is prepared first, because all rows are rounded with its balance.
        let sample = self.viewpoint.sample();
        let is_sample = |row: usize| sample.contains(&(origins[row] as usize));
        if !sample.is_empty() {
            values.update(0..origins.len(), |row, values| {
                if is_sample(row) {
                    prepare(row, values);
                }
            });
        }
        let prepare_others = |row: usize, values: &mut [f32]| {
            if !is_sample(row) {
                prepare(row, values);
            }
        };
        // The hidden units of two experts have nothing in common, so each has a balance of its own.
        let runs = match weight.site {
            Some(Site::ExpertHidden) => arrangement.runs(origins.len()),
            _ => Arrangement::Tokens.runs(origins.len()),
        };
        let balances = parallel::map(runs, |RowRun { matrix, rows }| {
            let first_row = rows.start;
            let sample = Vec::from_iter(
                rows.filter(|&row| is_sample(row))
                    .map(|row| values.row(row)),
            );
            let factors = self.viewpoint.balance(weight, matrix, &sample)?;
            Some(BalancedRows::new(first_row, factors))
        });
        let balances = balances.into_iter().flatten().collect();
        let operand = Operand::balanced(self.compute, values, &blocks, &prepare_others, balances);
        Ok(Input {
            operand: operand.map_err(not_finite)?,
            site: weight.site.expect("a table has no input"),
            arrangement,
            origins,
            blocks,
        })
    }
}

impl Input {
    /// A copy of the operand after llama.cpp's rounding to 8 bits, or `None` if that overflows.
    pub(super) fn in_8_bits(&self, compute: Compute, block_len: usize) -> Option<Operand> {
        let values = self.values();
        let (width, capacity) = (values.columns(), values.reserved_rows());
        let copy = compute
            .workspace
            .matrix_with_capacity(values.rows(), width, capacity);
        let round = |row: usize, out: &mut [f32]| {
            out.copy_from_slice(values.row(row));
            vectorized(
                #[inline(always)]
                || math::round_to_8_bits(out, block_len),
            );
        };
        Operand::new(compute, copy, &self.blocks, &round).ok()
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

    /// The routing, if this is an input of experts.
    pub fn assignment(&self) -> Option<&Assignment> {
        match &self.arrangement {
            Arrangement::Experts(_, assignment) => Some(assignment),
            _ => None,
        }
    }

    /// The router's choices for one expert, from the first row of its `run` on. Empty for any other input.
    pub fn choices_from(&self, run: &RowRun) -> &[Assigned] {
        let Some(assignment) = self.assignment() else {
            return &[];
        };
        let all = &assignment.by_expert[run.matrix];
        &all[all.partition_point(|choice| choice.row < self.origins[run.rows.start])..]
    }

    /// Each block's sums of squares by column, for `rows` that are whole sequences.
    pub fn block_squares(&self, rows: Range<usize>) -> impl Iterator<Item = &[f32]> {
        let block_at = |row: usize| self.blocks.partition_point(|block| block.start < row);
        (block_at(rows.start)..block_at(rows.end)).map(|block| self.operand.squares().row(block))
    }

    /// A range of stream rows outside which [`Self::of_token`] gives `None`.
    pub fn token_rows(&self) -> Range<usize> {
        let runs = self.runs();
        let by_run = || runs.iter().map(|run| &self.origins[run.rows.clone()]);
        let first = by_run().filter_map(<[u32]>::first).min();
        let last = by_run().filter_map(<[u32]>::last).max();
        first.map_or(0, |&row| row as usize)..last.map_or(0, |&row| row as usize + 1)
    }

    /// The input row of one row of the stream. Among experts it is that of the top expert.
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
