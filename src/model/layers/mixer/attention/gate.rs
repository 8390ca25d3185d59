//! A gate on the heads' results.
//!
//! ```text
//! mixed ← mixed ⊙ sigmoid(g)   or   mixed ⊙ softplus(g)
//! ```
//!
//! g has one value for each channel or for each head.

use anyhow::{Result, ensure};

use crate::kernels::{math, vectorized};
use crate::model::binder::{Binder, WeightShape};
use crate::model::site::Site;
use crate::model::spec::{AttentionGate, AttentionSpec};
use crate::model::weight::Weight;

/// Binds `attn_gate`, if the gate has a matrix of its own.
pub fn bind(binder: &mut Binder, spec: &AttentionSpec) -> Result<Option<Weight>> {
    if matches!(spec.gate, None | Some(AttentionGate::AfterQuery)) {
        return Ok(None);
    }
    let shape = WeightShape::with_any_rows(binder.width);
    let gate = binder.weight("attn_gate", Site::Mixer, shape)?;
    ensure!(
        gate.rows == spec.heads || gate.rows == spec.mixed_len(),
        "tensor {} has {} rows, but there are {} heads with {} channels in all",
        gate.name,
        gate.rows,
        spec.heads,
        spec.mixed_len()
    );
    Ok(Some(gate))
}

/// Gates one token's `mixed`, of shape (heads, value_len), by its row of the projections' result.
pub fn apply(spec: &AttentionSpec, gate: AttentionGate, projected: &[f32], mixed: &mut [f32]) {
    for (head, mixed) in mixed.chunks_exact_mut(spec.value_len()).enumerate() {
        let gates = if gate == AttentionGate::AfterQuery {
            &projected[head * spec.query_stride() + spec.head_len..][..spec.head_len]
        } else {
            let all_gates = &projected[spec.first_gate_column()..];
            let per_head = all_gates.len() / spec.heads;
            &all_gates[head * per_head..][..per_head]
        };
        vectorized(
            #[inline(always)]
            || match gate {
                AttentionGate::Softplus => multiply(mixed, gates, math::softplus),
                _ => multiply(mixed, gates, math::sigmoid),
            },
        );
    }
}

#[inline(always)]
fn multiply(head: &mut [f32], gates: &[f32], function: impl Fn(f32) -> f32) {
    if let [gate] = *gates {
        return math::scale(head, function(gate));
    }
    for (value, &gate) in head.iter_mut().zip(gates) {
        *value *= function(gate);
    }
}
