//! RMSNorm and LayerNorm.

use std::ops::Range;

use crate::kernels::{Matrix, math, vectorized};

#[derive(Clone)]
pub struct Norm {
    pub(super) weight: Vec<f32>,
    /// Makes it a LayerNorm, which also takes the mean away.
    pub(super) bias: Option<Vec<f32>>,
    pub(super) epsilon: f32,
}

impl Norm {
    pub fn apply(&self, values: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || {
                if self.bias.is_some() {
                    let mean = math::sum(values) / values.len() as f32;
                    values.iter_mut().for_each(|value| *value -= mean);
                }
                let factor = math::inverse_rms(values, self.epsilon);
                for (value, weight) in values.iter_mut().zip(&self.weight) {
                    *value = *value * factor * weight;
                }
                if let Some(bias) = &self.bias {
                    math::add_scaled(values, bias, 1.0);
                }
            },
        );
    }

    pub fn write(&self, values: &[f32], out: &mut [f32]) {
        out.copy_from_slice(values);
        self.apply(out);
    }

    /// A normed copy of `rows`, from column `first` on.
    pub fn of_rows(&self, source: &Matrix, rows: Range<usize>, first: usize) -> Matrix {
        let len = self.weight.len();
        Matrix::from_rows(rows.len(), len, |row, out| {
            self.write(&source.row(rows.start + row)[first..][..len], out)
        })
    }
}
