//! From a projected row to each head's query, key and value.
//!
//! ```text
//! q = scale · rope(norm(clamp(q)))    k = rope(norm(clamp(k)))    v = norm(clamp(v))
//! ```
//!
//! Every step is optional, and some models norm after RoPE.

use std::sync::Arc;

use anyhow::Result;

use crate::kernels::{HeadSource, Matrix, math};
use crate::model::layers::mixer::indexer::Mask;
use crate::model::layers::rope::{Rope, query_scale};
use crate::model::spec::{AttentionSpec, QkNormSpan};
use crate::model::{Batch, Binder, Norm};

/// QK norms and RoPE.
#[derive(Default)]
pub struct HeadSteps {
    span: Option<QkNormSpan>,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    rope: Option<Arc<Rope>>,
}

impl HeadSteps {
    pub fn bind(binder: &mut Binder, spec: &AttentionSpec) -> Result<Self> {
        let head_dim = spec.head_dim;
        let mut steps = Self::default();
        if let Some(norms) = spec.qk_norm {
            let norm_len = |all_heads| match norms.span {
                QkNormSpan::Head | QkNormSpan::HeadAfterRope => head_dim,
                QkNormSpan::HeadWithOwnWeights | QkNormSpan::AllHeads => all_heads,
            };
            steps.span = Some(norms.span);
            let query_len = norm_len(spec.queries_len());
            steps.query_norm = Some(Norm::bind(binder, norms.query, query_len)?);
            if !spec.reuses_kv() {
                steps.key_norm = Some(Norm::bind(binder, norms.key, norm_len(spec.keys_len()))?);
            }
        }
        if let Some(rope) = &spec.rope {
            steps.rope = Some(binder.rope(rope, head_dim)?);
        }
        Ok(steps)
    }

    /// Applies the steps that span all heads: the clamp, and a norm over all heads.
    pub fn prepare(&self, spec: &AttentionSpec, projected: &mut Matrix) {
        let rows = 0..projected.rows();
        if let Some(limit) = spec.clamp {
            projected.update(rows.clone(), |_, row| {
                for value in &mut row[..spec.first_gate_column()] {
                    *value = value.clamp(-limit, limit);
                }
            });
        }
        if self.span == Some(QkNormSpan::AllHeads) {
            projected.update(rows, |_, row| {
                let (queries, rest) = row.split_at_mut(spec.queries_len());
                if let Some(norm) = &self.query_norm {
                    norm.apply(queries);
                }
                if let Some(norm) = &self.key_norm {
                    norm.apply(&mut rest[..spec.keys_len()]);
                }
            });
        }
    }

    fn norm_and_rotate(
        &self,
        norm: Option<&Norm>,
        position: usize,
        head: usize,
        values: &mut [f32],
    ) {
        match (norm, self.span) {
            (Some(norm), Some(QkNormSpan::Head)) => norm.apply(values),
            (Some(norm), Some(QkNormSpan::HeadWithOwnWeights)) => {
                norm.apply_from(head * values.len(), values);
            }
            _ => {}
        }
        if let Some(rope) = &self.rope {
            rope.apply(values, position);
        }
        if let (Some(norm), Some(QkNormSpan::HeadAfterRope)) = (norm, self.span) {
            norm.apply(values);
        }
    }
}

/// A batch's projected rows. Norms and RoPE are applied when the attention kernel asks for a head.
pub struct ProjectedHeads<'a> {
    pub spec: &'a AttentionSpec,
    pub steps: &'a HeadSteps,
    pub projected: &'a Matrix,
    pub kept: Option<SharedKv<'a>>,
    pub mask: Option<Mask<'a>>,
}

/// Keys and values after their norms and RoPE, which several layers share.
pub struct SharedKv<'a> {
    pub matrix: &'a Matrix, // (wave rows, kv_heads, head_dim + value_len)
    /// The batch's first row in the wave.
    pub first_row: usize,
}

impl SharedKv<'_> {
    fn copy(&self, row: usize, column: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.matrix.row(self.first_row + row)[column..][..out.len()]);
    }
}

impl ProjectedHeads<'_> {
    /// Stores the batch's keys and values for later layers.
    pub fn keep(&self, batch: &Batch, kept: &mut Matrix) {
        kept.update(batch.rows.clone(), |row, kept| {
            for (head, pair) in kept.chunks_exact_mut(self.pair_len()).enumerate() {
                let (key, value) = pair.split_at_mut(self.spec.head_dim);
                self.key(row, batch.position(row), head, key);
                self.value(row, head, value);
            }
        });
    }

    /// Counts the channels of one head's key and value.
    fn pair_len(&self) -> usize {
        self.spec.head_dim + self.spec.value_len()
    }

    fn copy(&self, row: usize, column: usize, out: &mut [f32]) {
        out.copy_from_slice(self.projected.part_going_down(row, column, out.len()));
    }
}

impl HeadSource for ProjectedHeads<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let Self { spec, steps, .. } = self;
        self.copy(row, head * spec.query_stride(), out);
        steps.norm_and_rotate(steps.query_norm.as_ref(), position, head, out);
        let counted = position + spec.temperature_offset;
        let scale = query_scale(spec.score_scale, spec.temperature, counted);
        math::scale(out, scale);
    }

    fn key(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let Self { spec, steps, .. } = self;
        if let Some(kept) = &self.kept {
            return kept.copy(row, head * self.pair_len(), out);
        }
        self.copy(row, spec.queries_len() + head * spec.head_dim, out);
        steps.norm_and_rotate(steps.key_norm.as_ref(), position, head, out);
    }

    fn value(&self, row: usize, head: usize, out: &mut [f32]) {
        let spec = self.spec;
        if let Some(kept) = &self.kept {
            return kept.copy(row, head * self.pair_len() + spec.head_dim, out);
        }
        let column = spec.first_value_column() + head * spec.value_len();
        self.copy(row, column, out);
        if let Some(epsilon) = spec.value_norm_epsilon {
            math::scale(out, math::inverse_rms(out, epsilon));
        }
    }

    fn hide(&self, row: usize, kv_head: usize, of_tokens: &mut [f32], _: &mut [f32]) {
        if let Some(mask) = self.mask {
            let index = if self.spec.has_mask_per_head() {
                kv_head
            } else {
                0
            };
            mask.hide(row, index, of_tokens);
        }
    }
}
