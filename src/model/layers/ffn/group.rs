//! Some experts that run together, with one product inward and one outward.

use std::ops::Range;
use std::sync::Arc;

use super::mlp::Mlp;
use crate::kernels::{Finish, Matrix, Route, math};
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::pass::input::{Arrangement, Assigned, Assignment, Input, RowRun};
use crate::model::pass::multiplication::Multiplication;
use crate::model::weight::Weight;

/// The group has one row for each choice of one of its experts.
pub struct Group<'a> {
    mlp: &'a Mlp,
    assignment: &'a Arc<Assignment>,
    /// Each expert that has tokens has one run of the group's rows.
    runs: Vec<RowRun>,
    /// Each of the group's rows has a row of the stream and a weight.
    choices: Vec<&'a Assigned>,
}

impl<'a> Group<'a> {
    /// Cuts the experts into groups with at most `max_rows` in all, which is what one of them alone could get.
    pub fn cut(assignment: &Assignment, max_rows: usize) -> Vec<Range<usize>> {
        let mut groups = vec![];
        let mut first = 0;
        let mut rows = 0;
        for (expert, assigned) in assignment.by_expert.iter().enumerate() {
            if rows + assigned.len() > max_rows {
                groups.push(first..expert);
                first = expert;
                rows = 0;
            }
            rows += assigned.len();
        }
        groups.push(first..assignment.by_expert.len());
        groups
    }

    pub fn new(mlp: &'a Mlp, assignment: &'a Arc<Assignment>, experts: Range<usize>) -> Self {
        let mut runs = vec![];
        let mut choices = vec![];
        for expert in experts.filter(|&expert| !assignment.by_expert[expert].is_empty()) {
            let first_row = choices.len();
            choices.extend(&assignment.by_expert[expert]);
            runs.push(RowRun {
                matrix: expert,
                rows: first_row..choices.len(),
            });
        }
        Self {
            mlp,
            assignment,
            runs,
            choices,
        }
    }

    /// Adds weightₑ · mlpₑ(x) to `sum`. Without one, it ends after the last input.
    pub fn run(&self, pass: &mut Pass, x: &Input, sum: Option<&mut Matrix>) -> Result<(), Halt> {
        let hidden = self.inward(pass, x, x.rows(), |row| self.choices[row].row)?;
        self.outward(pass, &hidden, sum, |row| self.choices[row].weight)
    }

    /// Adds mlpₑ(weightₑ · x) instead. The weighted rows are what the imatrix records.
    pub fn run_weighing_inputs(
        &self,
        pass: &mut Pass,
        x: &Input,
        sum: Option<&mut Matrix>,
    ) -> Result<(), Halt> {
        let gate = &self.mlp.gate;
        let values = x.values();
        let mut weighted = self.matrix(pass, gate.width, x.rows()); // (choices, width)
        weighted.update(0..self.choices.len(), |row, out| {
            let choice = self.choices[row];
            out.copy_from_slice(values.row(choice.row as usize));
            math::scale(out, choice.weight);
        });
        let weighted = self.input(pass, gate, weighted)?;
        let hidden = self.inward(pass, &weighted, x.rows(), |row| row as u32)?;
        self.outward(pass, &hidden, sum, |_| 1.0)
    }

    /// Makes the hidden values. `row_of_x` says where each of the group's rows finds its input.
    fn inward(
        &self,
        pass: &mut Pass,
        x: &Input,
        wave_rows: usize,
        row_of_x: impl Fn(usize) -> u32,
    ) -> Result<Input, Halt> {
        let Mlp {
            gate,
            up,
            down,
            activation,
        } = self.mlp;
        let inward = self.multiplications(gate, up.as_ref(), |row| Route {
            input: row_of_x(row),
            output: row as u32,
            weight: 1.0,
        });
        let mut hidden = self.matrix(pass, gate.rows, wave_rows); // (choices, hidden)
        pass.multiply(x, &inward, Finish::Activate(*activation), &mut hidden)?;
        self.input(pass, down, hidden)
    }

    fn outward(
        &self,
        pass: &Pass,
        hidden: &Input,
        sum: Option<&mut Matrix>,
        weight_of: impl Fn(usize) -> f32,
    ) -> Result<(), Halt> {
        let Some(sum) = sum else {
            return Ok(());
        };
        let outward = self.multiplications(&self.mlp.down, None, |row| Route {
            input: row as u32,
            output: self.choices[row].row,
            weight: weight_of(row),
        });
        pass.multiply(hidden, &outward, Finish::Add, sum)
    }

    fn multiplications(
        &self,
        weight: &'a Weight,
        up: Option<&'a Weight>,
        route: impl Fn(usize) -> Route,
    ) -> Vec<Multiplication<'a>> {
        let of_run = |run: &RowRun| Multiplication {
            weight,
            up,
            matrix: run.matrix,
            routes: run.rows.clone().map(&route).collect(),
            column: 0,
        };
        self.runs.iter().map(of_run).collect()
    }

    /// Every group takes room for the whole wave, so that all of them reuse one buffer.
    fn matrix(&self, pass: &Pass, columns: usize, wave_rows: usize) -> Matrix {
        let workspace = pass.compute.workspace;
        workspace.matrix_with_capacity(self.choices.len(), columns, wave_rows)
    }

    fn input(&self, pass: &mut Pass, weight: &Weight, values: Matrix) -> Result<Input, Halt> {
        let origins = self.choices.iter().map(|choice| choice.row).collect();
        let arrangement = Arrangement::Experts(self.runs.clone(), Arc::clone(self.assignment));
        pass.arranged_input(weight, values, origins, arrangement)
    }
}
