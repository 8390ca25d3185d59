//! Some sequences on their way through one stage. Operators do all their products through a [`Pass`].
//!
//! A weight can only be multiplied with an [`Input`] of its own site, and a pass shows every input of a layer
//! to the observer as it makes it. So no operator can forget to have one recorded.

pub mod halt;
pub mod input;
pub mod multiplication;
pub mod observer;
mod source;
pub mod viewpoint;

use std::ops::Range;

use self::halt::Halt;
use self::input::{Arrangement, Input};
use self::multiplication::{Multiplication, Variant};
use self::observer::Observer;
use self::source::WeightSource;
use self::viewpoint::Viewpoint;
use super::stream::{Batch, Sequences};
use super::weight::Weight;
use crate::kernels::{
    AttentionShape, Compute, Finish, HeadLayout, HeadSource, Matrix, Operand, PrepareRow, Product,
    ProductError,
};

pub struct Pass<'a> {
    pub compute: Compute<'a>,
    /// At most this many rows go through a mixer or a dense FFN at once. It does not change any result.
    pub batch_rows: usize,
    pub sequences: &'a Sequences,
    pub observer: &'a mut dyn Observer,
    pub viewpoint: &'a dyn Viewpoint,
}

/// How much of a layer's work is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    Result,
    /// Nothing reads the result, so the work may end once the observer has seen the last input.
    InputsOnly,
}

impl Pass<'_> {
    pub(super) fn batches(&self) -> Vec<Batch> {
        self.sequences.batches(self.batch_rows)
    }

    /// Takes a matrix whose content is unspecified until it is written.
    pub fn matrix(&self, rows: usize, columns: usize) -> Matrix {
        self.compute.workspace.matrix(rows, columns)
    }

    /// Takes a matrix and fills its rows in parallel.
    pub fn matrix_from_rows(
        &self,
        rows: usize,
        columns: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Matrix {
        self.compute.workspace.matrix_from_rows(rows, columns, fill)
    }

    pub(super) fn zeros(&self, rows: usize, columns: usize) -> Matrix {
        self.matrix_from_rows(rows, columns, |_, row| row.fill(0.0))
    }

    /// Makes `values`, which hold the stream's `rows`, the input of `weight` and of all weights at its site.
    pub(super) fn input(
        &mut self,
        weight: &Weight,
        values: Matrix,
        rows: &Range<usize>,
    ) -> Result<Input, Halt> {
        self.prepared_input(weight, values, rows, &|_, _| {})
    }

    /// Lets `prepare` make or change each row first, which saves a pass over the memory.
    pub(super) fn prepared_input(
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
    pub(super) fn arranged_input(
        &mut self,
        weight: &Weight,
        values: Matrix,
        origins: Vec<u32>,
        arrangement: Arrangement,
        prepare: PrepareRow,
    ) -> Result<Input, Halt> {
        let input = Input::new(
            self.compute,
            self.sequences,
            weight,
            values,
            origins,
            arrangement,
            prepare,
        )?;
        self.observer.input(&input);
        Ok(input)
    }

    /// Makes an input that the observer does not see, for rows that may go through a weight many times.
    pub(super) fn unobserved_input(
        &self,
        weight: &Weight,
        values: Matrix,
        origins: Vec<u32>,
    ) -> Result<Input, Halt> {
        Input::new(
            self.compute,
            self.sequences,
            weight,
            values,
            origins,
            Arrangement::Tokens,
            &|_, _| {},
        )
    }

    /// Multiplies an input with several dense weights, and puts their results side by side.
    pub(super) fn project<'w>(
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
    pub(super) fn project_into(
        &self,
        input: &Input,
        weight: &Weight,
        result: &mut Matrix,
        first_row: usize,
    ) -> Result<(), Halt> {
        let multiplication = Multiplication::of_rows(weight, 0..input.rows(), first_row);
        self.multiply(input, &[multiplication], Finish::Store, result)
    }

    /// Every weight product of the model ends up here.
    pub(super) fn multiply(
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
        let block_len = |each: &Multiplication| {
            let len = each.weight.ty.input_block_len();
            len.filter(|_| self.viewpoint.rounds_inputs())
        };
        for alike in multiplications.chunk_by(|a, b| block_len(a) == block_len(b)) {
            let rounded = block_len(&alike[0]).and_then(|len| input.in_8_bits(self.compute, len));
            let operand = rounded.as_ref().unwrap_or(&input.operand);
            self.run_product(operand, &input.origins, alike, finish, result)?;
        }
        Ok(())
    }

    /// `origins` gives each of the operand's rows its row of the stream.
    fn run_product(
        &self,
        operand: &Operand,
        origins: &[u32],
        multiplications: &[Multiplication],
        finish: Finish,
        result: &mut Matrix,
    ) -> Result<(), Halt> {
        let viewed: Vec<_> = multiplications
            .iter()
            .map(|each| each.viewed_from(self.viewpoint))
            .collect();
        let variants: Vec<_> = viewed
            .iter()
            .flat_map(|each| each.variants(origins))
            .collect();
        let parts: Vec<_> = variants.iter().map(Variant::part).collect();
        let product = Product {
            compute: self.compute,
            operand,
            parts: &parts,
            finish,
        };
        match product.run(result) {
            Ok(()) => Ok(()),
            Err(ProductError::Stopped) => Err(Halt::Stopped),
            Err(ProductError::NonFiniteWeights { part, in_up }) => {
                let Variant {
                    source, up, routes, ..
                } = &variants[part];
                let culprit = up.filter(|_| in_up).unwrap_or(*source);
                let origin = origins[routes[0].input as usize];
                Err(Halt::NotFinite {
                    tensor: culprit.weight.name.to_string(),
                    in_weights: true,
                    sequence: self.sequences.owners[origin as usize] as usize,
                })
            }
        }
    }

    /// For each of the stream's `rows`, reads `columns` of the table's row `index(row)`.
    pub(super) fn look_up(
        &self,
        table: &Weight,
        columns: Range<usize>,
        rows: Range<usize>,
        index: impl Fn(usize) -> usize + Sync,
    ) -> Matrix {
        let alteration = self.viewpoint.alteration(table, 0);
        let source = WeightSource {
            weight: table,
            matrix: 0,
            alteration: alteration.as_deref(),
        };
        self.matrix_from_rows(rows.len(), columns.len(), |row, out| {
            let stream_row = rows.start + row;
            source
                .as_seen_by(stream_row)
                .look_up(index(stream_row), columns.start, out);
        })
    }

    /// Runs attention within each sequence of the batch.
    pub(super) fn attend(
        &self,
        shape: AttentionShape,
        batch: &Batch,
        source: &impl HeadSource,
        layout: HeadLayout,
    ) -> Result<Matrix, Halt> {
        shape
            .run(self.compute, &batch.sequences, source, layout)
            .ok_or(Halt::Stopped)
    }
}
