//! A product that is left out of its sublayer, and added later. In between, its weights can be chosen for its inputs.

use std::ops::Range;

use super::{Arrangement, Halt, Input, Observer, Pass, Viewpoint};
use crate::kernels::Matrix;
use crate::model::weight::Weight;

/// Has the products with this weight give zeros.
pub struct Without<'a>(pub &'a Weight);

impl Viewpoint for Without<'_> {
    fn leaves_out(&self, weight: &Weight) -> bool {
        weight.tensor == self.0.tensor
    }
}

/// Keeps all inputs of one weight in a wave.
pub struct KeptInputs<'a> {
    weight: &'a Weight,
    values: Matrix, // (rows · uses, width)
    inputs: Vec<KeptInput>,
}

struct KeptInput {
    /// Its place in the values.
    rows: Range<usize>,
    /// The rows that its buffer had room for.
    capacity: usize,
    origins: Vec<u32>,
    arrangement: Arrangement,
}

impl<'a> KeptInputs<'a> {
    /// Each row of the stream goes through at most `uses` of the weight's matrices.
    pub fn new(pass: &Pass, weight: &'a Weight, uses: usize) -> Result<Self, Halt> {
        let rows = pass.sequences.rows() * uses;
        let values = pass.compute.workspace.wave_matrix(rows, weight.width);
        Ok(Self {
            weight,
            values: values.map_err(Halt::failed)?,
            inputs: vec![],
        })
    }

    /// Makes each input again, in the order in which they came. The pass's observer does not see them.
    pub fn replay(
        &self,
        pass: &Pass,
        mut visit: impl FnMut(&Input) -> Result<(), Halt>,
    ) -> Result<(), Halt> {
        for kept in &self.inputs {
            let workspace = pass.compute.workspace;
            visit(&pass.new_input(
                self.weight,
                workspace.matrix_with_capacity(kept.rows.len(), self.weight.width, kept.capacity),
                kept.origins.clone(),
                kept.arrangement.clone(),
                &|row, out| out.copy_from_slice(self.values.row(kept.rows.start + row)),
            )?)?;
        }
        Ok(())
    }
}

impl Observer for KeptInputs<'_> {
    fn input(&mut self, input: &Input) {
        if self.weight.site != Some(input.site) {
            return;
        }
        let start = self.inputs.last().map_or(0, |kept| kept.rows.end);
        let rows = start..start + input.rows();
        self.values.update(rows.clone(), |row, out| {
            out.copy_from_slice(input.values().row(row))
        });
        self.inputs.push(KeptInput {
            rows,
            capacity: input.values().reserved_rows(),
            origins: input.origins.clone(),
            arrangement: input.arrangement.clone(),
        });
    }
}
