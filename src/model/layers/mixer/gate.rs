//! Gates on the output of a mixer's heads, alone or together with a norm.

use anyhow::Result;

use crate::kernels::{math, vectorized};
use crate::model::spec::NormSpec;
use crate::model::{Binder, Norm};

#[derive(Clone, Copy)]
pub enum GateOrder {
    /// norm(y ⊙ silu(z))
    SiluThenNorm,
    /// norm(y) ⊙ silu(z)
    NormThenSilu,
    /// norm(y) ⊙ sigmoid(z)
    NormThenSigmoid,
}

pub struct GatedNorm {
    /// The norm of a head or group of heads. It has one set of weights for all, or a set for each.
    norm: Option<Norm>,
    order: GateOrder,
}

impl GatedNorm {
    /// The norm has `len` weights. Without one, only the gate is left.
    pub fn bind(
        binder: &mut Binder,
        spec: Option<NormSpec>,
        len: usize,
        order: GateOrder,
    ) -> Result<Self> {
        let norm = Norm::bind_optional(binder, spec, len)?;
        Ok(Self { norm, order })
    }

    pub fn apply(&self, group: usize, y: &mut [f32], z: &[f32]) {
        if let GateOrder::SiluThenNorm = self.order {
            gate(y, z, math::silu);
        }
        if let Some(norm) = &self.norm {
            norm.apply_from(group * y.len() % norm.weight.len(), y);
        }
        match self.order {
            GateOrder::SiluThenNorm => {}
            GateOrder::NormThenSilu => gate(y, z, math::silu),
            GateOrder::NormThenSigmoid => gate(y, z, math::sigmoid),
        }
    }
}

/// Multiplies `y` by `function` of `z`, value by value.
#[inline(always)]
pub fn gate(y: &mut [f32], z: &[f32], function: impl Fn(f32) -> f32) {
    vectorized(
        #[inline(always)]
        || {
            for (y, &z) in y.iter_mut().zip(z) {
                *y *= function(z);
            }
        },
    );
}

/// Gates the heads of one token, with one of `gates` for each channel or for each head.
#[inline(always)]
pub fn gate_heads(heads: &mut [f32], gates: &[f32], function: impl Fn(f32) -> f32) {
    if gates.len() == heads.len() {
        return gate(heads, gates, function);
    }
    let head_dim = heads.len() / gates.len();
    vectorized(
        #[inline(always)]
        || {
            for (head, &gate) in heads.chunks_mut(head_dim).zip(gates) {
                math::scale(head, function(gate));
            }
        },
    );
}
