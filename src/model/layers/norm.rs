//! RMSNorm and LayerNorm.
//!
//! ```text
//! RMSNorm:    y = x / √(mean(x²) + ε) ⊙ weight
//! LayerNorm:  y = RMSNorm(x − mean(x)) + bias
//! ```

use std::ops::Range;

use anyhow::Result;

use crate::kernels::{Matrix, Workspace, math, vectorized};
use crate::model::binder::Binder;
use crate::model::spec::{NormKind, NormSpec};

#[derive(Clone)]
pub struct Norm {
    pub(in crate::model) weight: Vec<f32>,
    /// A bias makes it a LayerNorm.
    pub(in crate::model) bias: Option<Vec<f32>>,
    pub(in crate::model) epsilon: f32,
}

/// The residual stream as an operator reads it: through a norm, if its sublayer has one.
#[derive(Clone, Copy)]
pub struct Normed<'a> {
    pub residual: &'a Matrix,
    pub norm: Option<&'a Norm>,
}

impl Norm {
    pub(in crate::model) fn bind(binder: &mut Binder, spec: NormSpec, len: usize) -> Result<Self> {
        let NormSpec {
            tensor,
            kind,
            epsilon,
        } = spec;
        // Some converters leave out the suffix.
        let weight = match binder.optional_vector(tensor, len)? {
            Some(weight) => weight,
            None => binder.vector(&format!("{tensor}.weight"), len)?,
        };
        let bias = match kind {
            NormKind::Rms => None,
            NormKind::Layer => Some(binder.vector(&format!("{tensor}.bias"), len)?),
        };
        Ok(Self {
            weight,
            bias,
            epsilon,
        })
    }

    /// Makes an RMSNorm from weights that are no tensor of their own.
    pub(in crate::model) fn rms(weight: Vec<f32>, epsilon: f32) -> Self {
        Self {
            weight,
            bias: None,
            epsilon,
        }
    }

    pub(in crate::model) fn bind_optional(
        binder: &mut Binder,
        spec: Option<NormSpec>,
        len: usize,
    ) -> Result<Option<Self>> {
        spec.map(|spec| Self::bind(binder, spec, len)).transpose()
    }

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
}

impl<'a> Normed<'a> {
    /// Reads the same stream through `norm` instead, if there is one.
    pub fn or_through(self, norm: Option<&'a Norm>) -> Self {
        Self {
            norm: norm.or(self.norm),
            ..self
        }
    }

    /// Makes a normed copy of some rows.
    pub fn copy(self, workspace: &Workspace, rows: &Range<usize>) -> Matrix {
        workspace.matrix_from_rows(rows.len(), self.residual.columns(), |row, out| {
            out.copy_from_slice(self.residual.row(rows.start + row));
            if let Some(norm) = self.norm {
                norm.apply(out);
            }
        })
    }
}
