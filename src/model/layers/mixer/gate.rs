//! Gates on the output of a mixer's heads, alone or together with a norm.

use anyhow::Result;

use crate::kernels::{math, vectorized};
use crate::model::spec::NormSpec;
use crate::model::{Binder, Norm};

#[derive(Clone, Copy)]
pub enum GateOrder {
    /// The result is norm(y ⊙ silu(z)).
    SiluThenNorm,
    /// The result is norm(y) ⊙ silu(z).
    NormThenSilu,
    /// The result is norm(y) ⊙ sigmoid(z).
    NormThenSigmoid,
}

pub struct GatedNorm {
    /// There is none, one for all groups, or one for each.
    norms: Vec<Norm>,
    order: GateOrder,
}

impl GatedNorm {
    /// The norm's tensor holds `count` sets of `group_len` weights. Without a norm, only the gate is left.
    pub fn bind(
        binder: &mut Binder,
        spec: Option<NormSpec>,
        count: usize,
        group_len: usize,
        order: GateOrder,
    ) -> Result<Self> {
        let mut norms = vec![];
        if let Some(all) = Norm::bind_optional(binder, spec, count * group_len)? {
            for weight in all.weight.chunks(group_len) {
                norms.push(Norm::rms(weight.to_vec(), all.epsilon));
            }
        }
        Ok(Self { norms, order })
    }

    pub fn apply(&self, group: usize, y: &mut [f32], z: &[f32]) {
        match self.order {
            GateOrder::SiluThenNorm => {
                gate(y, z, math::silu);
                self.norm(group, y);
            }
            GateOrder::NormThenSilu => {
                self.norm(group, y);
                gate(y, z, math::silu);
            }
            GateOrder::NormThenSigmoid => {
                self.norm(group, y);
                gate(y, z, math::sigmoid);
            }
        }
    }

    fn norm(&self, group: usize, y: &mut [f32]) {
        if !self.norms.is_empty() {
            self.norms[group % self.norms.len()].apply(y);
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
