//! A short convolution over the tokens between two gates.
//!
//! ```text
//! [b, c, u] = shortconv.in_proj · x
//! y = shortconv.out_proj · (c ⊙ conv(b ⊙ u))
//! ```

use anyhow::Result;

use super::convolution::{Convolution, History};
use super::interface::Mixer;
use crate::kernels::{Matrix, Operand, Product, math, vectorized};
use crate::model::binder::{Binder, WeightShape};
use crate::model::footprint::Footprint;
use crate::model::layers::norm::Normed;
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::site::Site;
use crate::model::spec::ShortConvSpec;
use crate::model::stream::Batch;
use crate::model::weight::Weight;

pub struct ShortConv {
    input: Weight, // (3 · width, width)
    convolution: Convolution,
    output: Weight, // (width, width)
}

impl ShortConv {
    pub fn bind(binder: &mut Binder, spec: &ShortConvSpec) -> Result<Self> {
        let width = binder.width;
        let input_shape = WeightShape::new(width, 3 * width);
        let output_shape = WeightShape::new(width, width);
        Ok(Self {
            input: binder.weight("shortconv.in_proj", Site::Mixer, input_shape)?,
            convolution: Convolution::bind(binder, "shortconv.conv", width, spec.conv_len)?,
            output: binder.weight("shortconv.out_proj", Site::Mixed, output_shape)?,
        })
    }
}

impl Mixer for ShortConv {
    fn work(&self, _: usize) -> f64 {
        self.input.work() + self.output.work()
    }

    fn footprint(&self, _: usize) -> Footprint {
        let width = self.input.width;
        Footprint {
            per_wave_row: 0,
            per_batch_row: Matrix::<f32>::row_bytes(self.input.rows) + Operand::row_bytes(width),
            per_thread: Product::thread_bytes(width),
        }
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let width = self.input.width;
        let rows = batch.rows.len();
        let x = x.input(pass, &self.input, &batch.rows)?;
        let mut projected = pass.project(&x, [&self.input])?; // (rows, b + c + u)
        drop(x);

        // b ⊙ u takes the place of b.
        projected.update(0..rows, |_, values| {
            let (b, c_and_u) = values.split_at_mut(width);
            multiply(b, &c_and_u[width..]);
        });
        let mixed = pass.matrix_from_rows(rows, width, |row, out| {
            let history = History::up_to(&projected, batch, row);
            self.convolution.write(&history, 0, 0, out);
            multiply(out, &projected.row(row)[width..]);
        });
        drop(projected);

        let mixed = pass.input(&self.output, mixed, &batch.rows)?;
        pass.project(&mixed, [&self.output])
    }
}

fn multiply(values: &mut [f32], factors: &[f32]) {
    vectorized(
        #[inline(always)]
        || math::multiply(values, factors),
    );
}
