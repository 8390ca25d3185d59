//! RMSNorm and LayerNorm.
//!
//! ```text
//! RMSNorm:    y = x / √(mean(x²) + ε) ⊙ weight + bias
//! LayerNorm:  y = RMSNorm(x − mean(x))
//! ```
//!
//! The weight and the bias are each optional.

use std::ops::Range;

use anyhow::Result;

use crate::kernels::{Matrix, math, vectorized};
use crate::model::spec::{NormKind, NormSpec, NormTensors};
use crate::model::{Binder, Halt, Input, Pass, Weight};

#[derive(Clone)]
pub struct Norm {
    kind: NormKind,
    pub(crate) weight: Vec<f32>,
    pub(crate) bias: Option<Vec<f32>>,
    pub(crate) epsilon: f32,
}

/// The residual stream as an operator reads it: through a norm, if its sublayer has one.
#[derive(Clone, Copy)]
pub struct Normed<'a> {
    pub residual: &'a Matrix,
    pub norm: Option<&'a Norm>,
}

impl Norm {
    pub(crate) fn bind(binder: &mut Binder, spec: NormSpec, len: usize) -> Result<Self> {
        let weight_name = format!("{}.weight", spec.tensor);
        let bias_name = format!("{}.bias", spec.tensor);
        let weight = match spec.tensors {
            NormTensors::None => vec![1.0; len],
            NormTensors::WeightWithoutSuffix => binder.vector(spec.tensor, len)?,
            _ => binder.vector(&weight_name, len)?,
        };
        let bias = match spec.tensors {
            NormTensors::WeightAndBias => Some(binder.vector(&bias_name, len)?),
            NormTensors::WeightAndBiasIfPresent => binder.optional_vector(&bias_name, len)?,
            _ => None,
        };
        Ok(Self {
            kind: spec.kind,
            weight,
            bias,
            epsilon: spec.epsilon,
        })
    }

    /// Makes an RMSNorm from weights that the caller has read or derived.
    pub(crate) fn rms(weight: Vec<f32>, epsilon: f32) -> Self {
        Self {
            kind: NormKind::Rms,
            weight,
            bias: None,
            epsilon,
        }
    }

    pub(crate) fn bind_optional(
        binder: &mut Binder,
        spec: Option<NormSpec>,
        len: usize,
    ) -> Result<Option<Self>> {
        spec.map(|spec| Self::bind(binder, spec, len)).transpose()
    }

    pub fn apply(&self, values: &mut [f32]) {
        self.apply_from(0, values);
    }

    /// Normalizes a part of a row on its own, with the weights and biases from `first_channel` on.
    pub fn apply_from(&self, first_channel: usize, values: &mut [f32]) {
        if self.kind == NormKind::Identity {
            return;
        }
        vectorized(
            #[inline(always)]
            || {
                if self.kind == NormKind::Layer {
                    let mean = math::sum(values) / values.len() as f32;
                    values.iter_mut().for_each(|value| *value -= mean);
                }
                let factor = math::inverse_rms(values, self.epsilon);
                for (value, weight) in values.iter_mut().zip(&self.weight[first_channel..]) {
                    *value = *value * factor * weight;
                }
                if let Some(bias) = &self.bias {
                    math::add_scaled(values, &bias[first_channel..], 1.0);
                }
            },
        );
    }

    /// Normalizes each stream of `width` channels on its own, with its part of the weights.
    pub fn apply_to_each(&self, width: usize, streams: &mut [f32]) {
        for (index, stream) in streams.chunks_exact_mut(width).enumerate() {
            self.apply_from(index * width, stream);
        }
    }

    pub fn write(&self, values: &[f32], out: &mut [f32]) {
        out.copy_from_slice(values);
        self.apply(out);
    }
}

impl<'a> Normed<'a> {
    pub fn without_norm(residual: &'a Matrix) -> Self {
        Self {
            residual,
            norm: None,
        }
    }

    /// Replaces the norm by `norm`, if that is given.
    pub fn or_through(self, norm: Option<&'a Norm>) -> Self {
        Self {
            norm: norm.or(self.norm),
            ..self
        }
    }

    pub fn write_row(self, row: usize, out: &mut [f32]) {
        out.copy_from_slice(self.residual.row(row));
        if let Some(norm) = self.norm {
            norm.apply(out);
        }
    }

    /// Makes the stream's `rows` the input of `weight`.
    pub fn input(
        self,
        pass: &mut Pass,
        weight: &Weight,
        rows: &Range<usize>,
    ) -> Result<Input, Halt> {
        let values = pass.matrix(rows.len(), self.residual.columns());
        let write = |row: usize, out: &mut [f32]| self.write_row(rows.start + row, out);
        pass.prepared_input(weight, values, rows, &write)
    }
}
