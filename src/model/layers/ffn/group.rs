//! Experts that run together, as one product into their hidden layer and one out of it.
//!
//! A group gathers at most a batch of rows from the stream, so a long wave takes little more memory than its stream.

use std::ops::Range;
use std::sync::Arc;

use super::Mlp;
use crate::kernels::{Finish, Matrix, PrepareRow, math};
use crate::model::pass::{Arrangement, Assignment, Multiplication};
use crate::model::{Assigned, Halt, Input, Normed, Pass, RowRun, Weight};

/// The experts' input.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub rows: Normed<'a>,
    /// Whether the router's weights scale the inputs instead of the outputs. The imatrix then records the scaled rows.
    pub is_weighted: bool,
}

/// Some experts, with a row for each token that is routed to one of them.
pub struct Group<'a> {
    mlp: &'a Mlp,
    assignment: &'a Arc<Assignment>,
    /// The consecutive rows of each expert.
    runs: Vec<RowRun>,
    /// For each row, its row of the stream and its router weight.
    choices: Vec<Assigned>,
}

impl<'a> Group<'a> {
    /// Packs the experts into groups, in order. An expert with more rows than a batch is split between sequences.
    pub fn all(pass: &Pass, mlp: &'a Mlp, assignment: &'a Arc<Assignment>) -> Vec<Self> {
        let sequence_of = |choice: &Assigned| pass.sequences.owners[choice.row as usize];
        let mut groups: Vec<Self> = vec![];
        for (expert, choices) in assignment.by_expert.iter().enumerate() {
            let mut rest = &choices[..];
            while !rest.is_empty() {
                let mut len = rest.len();
                if let Some(first_left_out) = rest.get(pass.batch_rows) {
                    // A sequence is never cut, even if it is longer than a batch.
                    let end = sequence_of(first_left_out).max(sequence_of(&rest[0]) + 1);
                    len = rest.partition_point(|choice| sequence_of(choice) < end);
                }
                let has_room = |group: &Self| group.choices.len() + len <= pass.batch_rows;
                if !groups.last().is_some_and(has_room) {
                    groups.push(Self {
                        mlp,
                        assignment,
                        runs: vec![],
                        choices: vec![],
                    });
                }
                let group = groups.last_mut().expect("there is one with room");
                group.add(expert, &rest[..len]);
                rest = &rest[len..];
            }
        }
        groups
    }

    fn add(&mut self, expert: usize, choices: &[Assigned]) {
        let first_row = self.choices.len();
        self.choices.extend_from_slice(choices);
        self.runs.push(RowRun {
            matrix: expert,
            rows: first_row..self.choices.len(),
        });
    }

    pub fn experts(&self) -> Range<usize> {
        self.runs[0].matrix..self.runs[self.runs.len() - 1].matrix + 1
    }

    /// Adds weightₑ · mlpₑ(x), or mlpₑ(weightₑ · x), to `sum`. With `None`, it stops after the input of `down`.
    pub fn run(
        &self,
        pass: &mut Pass,
        source: Source,
        sum: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let hidden = self.inward(pass, source)?;
        let Some(sum) = sum else {
            return Ok(());
        };
        let factor = |weight| if source.is_weighted { 1.0 } else { weight };
        pass.add_products(&hidden, &self.mlp.down, factor, sum)
    }

    /// Computes the hidden activations, which are the input of `down`.
    fn inward(&self, pass: &mut Pass, source: Source) -> Result<Input, Halt> {
        let Mlp {
            gate,
            up,
            down,
            activation,
        } = self.mlp;
        let gather = |row: usize, out: &mut [f32]| {
            if let Some(next) = self.choices.get(row + 1) {
                source.rows.residual.prefetch_start(next.row as usize);
            }
            let choice = self.choices[row];
            source.rows.write_row(choice.row as usize, out);
            if source.is_weighted {
                math::scale(out, choice.weight);
            }
        };
        let x = self.input(pass, gate, self.matrix(pass, gate.width), &gather)?; // (choices, width)
        let inward = Vec::from_iter(self.runs.iter().map(|run| Multiplication {
            up: up.as_ref(),
            matrix: run.matrix,
            ..Multiplication::of_rows(gate, run.rows.clone(), run.rows.start)
        }));
        let mut hidden = self.matrix(pass, gate.rows); // (choices, hidden)
        pass.multiply(&x, &inward, Finish::Activate(*activation), &mut hidden)?;
        drop(x);
        self.input(pass, down, hidden, &|_, _| {})
    }

    /// Every group takes room for a whole batch, so that all of them reuse one buffer.
    fn matrix(&self, pass: &Pass, columns: usize) -> Matrix {
        let workspace = pass.compute.workspace;
        workspace.matrix_with_capacity(self.choices.len(), columns, pass.batch_rows)
    }

    fn input(
        &self,
        pass: &mut Pass,
        weight: &Weight,
        values: Matrix,
        prepare: PrepareRow,
    ) -> Result<Input, Halt> {
        let origins = self.choices.iter().map(|choice| choice.row).collect();
        let arrangement = Arrangement::Experts(self.runs.clone(), Arc::clone(self.assignment));
        pass.arranged_input(weight, values, origins, arrangement, prepare)
    }
}
