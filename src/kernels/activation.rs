//! The activation functions of MLPs. Call these inside [`super::vectorized`].
//!
//! With g from the gate and u from `up`, the result is activation(g) * u, or the variant's formula.

use super::math::{exp, gelu, larger, multiply, sigmoid, silu, smaller, soft_capped};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    Relu,
    ReluSquared,
    /// g * sigmoid(1.702 g) * (clamp(u, 7) + 1), with g = min(g, 7).
    ClampedSwish,
    /// min(silu(g), limit) * clamp(u, limit).
    ClampedSilu {
        limit: f32,
    },
    /// silu(min(g, limit)) * clamp(u, limit).
    SiluOfClamped {
        limit: f32,
    },
    /// soft_cap(g) * sigmoid(g) * soft_cap(u), where soft_cap(x) = cap * tanh(x / cap).
    Situ {
        gate_cap: f32,
        up_cap: Option<f32>,
    },
    /// alpha_p g^2 + beta g above 0, and else alpha_n (e^min(g, epsilon) - 1 - g) + beta g.
    Xielu {
        alpha_p: f32,
        alpha_n: f32,
        beta: f32,
        epsilon: f32,
    },
}

impl Activation {
    #[inline(always)]
    pub fn apply(self, values: &mut [f32]) {
        match self {
            Self::Silu => map(values, silu),
            Self::Gelu => map(values, gelu),
            Self::Relu => map(values, |x| larger(x, 0.0)),
            Self::ReluSquared => map(values, |x| larger(x, 0.0) * larger(x, 0.0)),
            Self::ClampedSwish => map(values, |x| {
                smaller(x, 7.0) * sigmoid(1.702 * smaller(x, 7.0))
            }),
            Self::ClampedSilu { limit } => map(values, |x| smaller(silu(x), limit)),
            Self::SiluOfClamped { limit } => map(values, |x| silu(smaller(x, limit))),
            Self::Situ { gate_cap, .. } => map(values, |x| soft_capped(x, gate_cap) * sigmoid(x)),
            Self::Xielu {
                alpha_p,
                alpha_n,
                beta,
                epsilon,
            } => map(values, |x| {
                let below = alpha_n * (exp(smaller(x, epsilon)) - 1.0 - x);
                beta * x + if x > 0.0 { alpha_p * x * x } else { below }
            }),
        }
    }

    /// Replaces `gate` by its activation times `up`.
    #[inline(always)]
    pub fn gate(self, gate: &mut [f32], up: &[f32]) {
        self.apply(gate);
        match self {
            Self::ClampedSwish => multiply_mapped(gate, up, |up| clamp(up, 7.0) + 1.0),
            Self::ClampedSilu { limit } | Self::SiluOfClamped { limit } => {
                multiply_mapped(gate, up, |up| clamp(up, limit))
            }
            Self::Situ {
                up_cap: Some(cap), ..
            } => multiply_mapped(gate, up, |up| soft_capped(up, cap)),
            _ => multiply(gate, up),
        }
    }
}

#[inline(always)]
fn clamp(x: f32, limit: f32) -> f32 {
    smaller(larger(x, -limit), limit)
}

#[inline(always)]
fn map(values: &mut [f32], function: impl Fn(f32) -> f32) {
    for value in values {
        *value = function(*value);
    }
}

#[inline(always)]
fn multiply_mapped(values: &mut [f32], factors: &[f32], function: impl Fn(f32) -> f32) {
    for (value, &factor) in values.iter_mut().zip(factors) {
        *value *= function(factor);
    }
}
