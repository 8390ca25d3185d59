//! Attention residuals (AttnRes): attention over depth. After each block of layers the residual is saved, and
//! starts again from zero.
//!
//! ```text
//! x = Σᵢ softmax(scores · rms(Xᵢ))ᵢ · Xᵢ      over a token's saved residuals and its current one
//! ```

use anyhow::Result;

use crate::kernels::{Matrix, Scratch, math, vectorized};
use crate::model::spec::AttnResSpec;
use crate::model::{Binder, Halt, Pass, Shared};

pub struct AttnRes {
    pub spec: AttnResSpec,
    scores: Vec<f32>, // (width)
}

impl AttnRes {
    pub fn bind(binder: &mut Binder, spec: AttnResSpec) -> Result<Self> {
        let width = binder.width;
        // All blocks get their places at once, so that these are the first.
        for block in 0..spec.blocks {
            assert_eq!(binder.share(Shared::Residual(block), width), block);
        }
        Ok(Self {
            spec,
            scores: binder.vector(&format!("{}.weight", spec.scores), width)?,
        })
    }

    /// Each residual is normed, scored and added, in `f32`.
    pub fn work(&self) -> f64 {
        (6 * (self.spec.saved + 1) * self.scores.len()) as f64
    }

    /// Workspace bytes per row of x.
    pub fn row_bytes(&self) -> usize {
        Matrix::<f32>::row_bytes(self.scores.len())
    }

    /// Computes x for all rows, and saves `current` if a block starts here.
    pub fn read(
        &self,
        pass: &Pass,
        current: &Matrix,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let AttnResSpec {
            saved,
            saves,
            epsilon,
            ..
        } = self.spec;
        let residuals: Vec<_> = shared[..saved].iter().chain([current]).collect();
        let x = pass.wave_from_rows(current.columns(), |row, out| {
            let mut weights = Scratch::new(residuals.len());
            out.fill(0.0);
            vectorized(
                #[inline(always)]
                || {
                    for (weight, residual) in weights.iter_mut().zip(&residuals) {
                        let values = residual.row(row);
                        *weight =
                            math::dot(values, &self.scores) * math::inverse_rms(values, epsilon);
                    }
                    let top = math::max(&weights);
                    let total = math::exponentiate(&mut weights, top);
                    for (weight, residual) in weights.iter().zip(&residuals) {
                        math::add_scaled(out, residual.row(row), weight / total);
                    }
                },
            );
        })?;
        // The matrix that is overwritten was not read above, so a stopped layer can run again.
        if saves {
            shared[saved].update(0..current.rows(), |row, out| {
                out.copy_from_slice(current.row(row))
            });
        }
        Ok(x)
    }
}
