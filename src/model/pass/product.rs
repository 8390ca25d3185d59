//! Turns the weights that an operator names into the parts of a [`Product`].

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::{Halt, Input, Pass, RowRun};
use crate::kernels::{Finish, Matrix, Part, Product, ProductError, Route, math, vectorized};
use crate::model::weight::{Weight, WeightMatrix};

/// One matrix of a weight, and the rows that go through it.
pub struct Multiplication<'a> {
    pub weight: &'a Weight,
    /// The second weight of a gated MLP, whose gate is `weight`.
    pub up: Option<&'a Weight>,
    pub matrix: usize,
    pub routes: Vec<Route>,
    /// The first column of the result that it writes.
    pub column: usize,
}

impl<'a> Multiplication<'a> {
    /// Sends consecutive rows through a dense weight, to the rows of the result from `first_output` on.
    pub fn of_rows(weight: &'a Weight, inputs: Range<usize>, first_output: usize) -> Self {
        let route = |(input, output)| Route {
            input: input as u32,
            output: output as u32,
            weight: 1.0,
        };
        let routes = inputs.zip(first_output..).map(route).collect();
        Self {
            weight,
            up: None,
            matrix: 0,
            routes,
            column: 0,
        }
    }
}

impl Pass<'_> {
    /// Multiplies an input with several dense weights, and puts their results side by side.
    pub fn project<'w>(
        &self,
        input: &Input,
        weights: impl IntoIterator<Item = &'w Weight>,
    ) -> Result<Matrix, Halt> {
        let mut multiplications = vec![];
        let mut column = 0;
        for weight in weights {
            multiplications.push(Multiplication {
                column,
                ..Multiplication::of_rows(weight, 0..input.rows(), 0)
            });
            column += weight.rows;
        }
        let mut result = self.matrix(input.rows(), column);
        self.multiply(input, &multiplications, Finish::Store, &mut result)?;
        Ok(result)
    }

    /// Multiplies an input with a dense weight, into the rows of `result` from `first_row` on.
    pub(in crate::model) fn project_into(
        &self,
        input: &Input,
        weight: &Weight,
        result: &mut Matrix,
        first_row: usize,
    ) -> Result<(), Halt> {
        let multiplication = Multiplication::of_rows(weight, 0..input.rows(), first_row);
        self.multiply(input, &[multiplication], Finish::Store, result)?;
        result.touch(first_row..first_row + input.rows());
        Ok(())
    }

    /// Adds each row's product to its row of the stream's `sum`. `factor` gets an expert's routing weight, or else 1,
    /// and gives the factor on the product.
    pub fn add_products(
        &self,
        input: &Input,
        weight: &Weight,
        factor: impl Fn(f32) -> f32,
        sum: &mut Matrix,
    ) -> Result<(), Halt> {
        if self.viewpoint.leaves_out(weight) {
            return Ok(());
        }
        let of_run = |run: RowRun| {
            let choices = input.choices_from(&run);
            let route = |(index, row): (usize, usize)| Route {
                input: row as u32,
                output: input.origins[row],
                weight: factor(choices.get(index).map_or(1.0, |choice| choice.weight)),
            };
            Multiplication {
                weight,
                up: None,
                matrix: run.matrix,
                routes: run.rows.enumerate().map(route).collect(),
                column: 0,
            }
        };
        let mut parts = Vec::from_iter(input.runs().into_iter().map(of_run));
        if Product::adds_on_all_threads(weight.rows) && !sum.is_in_file() {
            return self.multiply(input, &parts, Finish::Add, sum);
        }

        // Separate results let all experts run in parallel, and a file be written once and in order. They are then
        // added in the same order, for the same bits.
        let mut additions = vec![];
        for route in parts.iter_mut().flat_map(|part| &mut part.routes) {
            additions.push(*route);
            (route.output, route.weight) = (route.input, 1.0);
        }
        additions.sort_by_key(|route| route.output);
        let capacity = input.values().reserved_rows();
        let mut results =
            self.compute
                .workspace
                .matrix_with_capacity(input.rows(), weight.rows, capacity);
        self.multiply(input, &parts, Finish::Store, &mut results)?;
        let rows = input.token_rows();
        sum.update(rows.clone(), |index, sum| {
            let row = (rows.start + index) as u32;
            let later = &additions[additions.partition_point(|route| route.output < row)..];
            for route in later.iter().take_while(|route| route.output == row) {
                vectorized(
                    #[inline(always)]
                    || math::add_scaled(sum, results.row(route.input as usize), route.weight),
                );
            }
        });
        Ok(())
    }

    /// Every weight product of the model ends up here.
    pub(in crate::model) fn multiply(
        &self,
        input: &Input,
        multiplications: &[Multiplication],
        finish: Finish,
        result: &mut Matrix,
    ) -> Result<(), Halt> {
        for Multiplication { weight, .. } in multiplications {
            assert_eq!(
                weight.site,
                Some(input.site),
                "{} has another input",
                weight.name
            );
        }
        if let [Multiplication { weight, routes, .. }] = multiplications
            && self.viewpoint.leaves_out(weight)
        {
            let first = routes.first().map_or(0, |route| route.output as usize);
            result.update(first..first + routes.len(), |_, row| row.fill(0.0));
            return Ok(());
        }
        let block_len = |each: &Multiplication| {
            let len = each.weight.ty.input_block_len();
            len.filter(|_| self.viewpoint.rounds_inputs())
        };
        for alike in multiplications.chunk_by(|a, b| block_len(a) == block_len(b)) {
            let rounded = block_len(&alike[0]).and_then(|len| input.in_8_bits(self.compute, len));
            let parts = alike.iter().flat_map(|each| self.parts(each, input));
            let product = Product {
                compute: self.compute,
                operand: rounded.as_ref().unwrap_or(&input.operand),
                parts: &Vec::from_iter(parts),
                finish,
            };
            product.run(result).map_err(|error| match error {
                ProductError::Stopped => Halt::Stopped,
                ProductError::NonFiniteWeights(tensor, row) => Halt::NotFinite {
                    tensor,
                    in_weights: true,
                    sequence: self.sequences.owners[input.origins[row] as usize] as usize,
                },
            })?;
        }
        Ok(())
    }

    /// Makes one part for each set of routes that see the same weights.
    fn parts<'a>(&'a self, each: &'a Multiplication, input: &Input) -> Vec<Part<'a>> {
        let weights = self.view(each.weight, each.matrix);
        let up = each.up.map(|up| self.view(up, each.matrix));
        let stream_row = |route: &Route| input.origins[route.input as usize] as usize;
        let part = |routes: Cow<'a, [Route]>| {
            let row = routes.first().map_or(0, stream_row);
            Part {
                weights: Box::new(weights.as_seen_by(row)),
                up: up.as_ref().map(|up| Box::new(up.as_seen_by(row)) as _),
                routes,
                columns: each.column..each.column + each.weight.rows,
                is_exact: each.weight.is_exact,
            }
        };
        let matrices = [up.as_ref(), Some(&weights)];
        if matrices.iter().flatten().all(|it| it.alteration.is_none()) {
            return vec![part(Cow::Borrowed(&each.routes))];
        }
        let mut sets = BTreeMap::<_, Vec<Route>>::new();
        for route in &each.routes {
            let altered = matrices.map(|it| it.map(|it| it.is_altered_for(stream_row(route))));
            sets.entry(altered).or_default().push(*route);
        }
        sets.into_values().map(Cow::Owned).map(part).collect()
    }

    /// For each of the stream's `rows`, reads `columns` of the table's row `index(row)`.
    pub(in crate::model) fn look_up(
        &self,
        table: &Weight,
        columns: Range<usize>,
        rows: Range<usize>,
        index: impl Fn(usize) -> usize + Sync,
    ) -> Matrix {
        let table = self.view(table, 0);
        self.matrix_from_rows(rows.len(), columns.len(), |row, out| {
            let row = rows.start + row;
            table
                .as_seen_by(row)
                .look_up(index(row), columns.start, out);
        })
    }

    fn view<'a>(&'a self, weight: &'a Weight, matrix: usize) -> WeightMatrix<'a> {
        WeightMatrix {
            weight,
            matrix,
            alteration: self.viewpoint.alteration(weight, matrix).map(Arc::from),
        }
    }
}
