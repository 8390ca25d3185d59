//! The queries, keys and values of MLA for the attention kernel, in the expanded and the absorbed form.

use crate::kernels::{HeadSource, Matrix, math};
use crate::model::layers::mixer::indexer::Mask;
use crate::model::layers::mixer::ssmax::Ssmax;
use crate::model::layers::rope::{Rope, query_scale};
use crate::model::spec::MlaSpec;

/// The inputs of both forms.
#[derive(Clone, Copy)]
pub struct LatentHeads<'a> {
    pub spec: &'a MlaSpec,
    pub rope: Option<&'a Rope>,
    pub queries: &'a Matrix, // (rows, heads, key_len)
    /// The normed latent c, followed by k_rope after RoPE.
    pub common: &'a Matrix, // (rows, kv_lora_rank + rope_dim)
    pub ssmax: Option<&'a Ssmax>,
    pub mask: Option<Mask<'a>>,
}

impl LatentHeads<'_> {
    pub fn query(&self, row: usize, head: usize) -> &[f32] {
        let len = self.spec.key_len();
        self.queries.part_going_down(row, head * len, len)
    }

    fn hide(&self, row: usize, scores: &mut [f32]) {
        if let Some(mask) = self.mask {
            mask.hide(row, 0, scores);
        }
    }

    /// Writes `nope` followed by the head's q_rope after RoPE, both scaled.
    fn write_query(&self, nope: &[f32], row: usize, position: usize, head: usize, out: &mut [f32]) {
        let spec = self.spec;
        let (front, rotated) = out.split_at_mut(nope.len());
        front.copy_from_slice(nope);
        rotated.copy_from_slice(&self.query(row, head)[spec.nope_dim..]);
        if let Some(rope) = self.rope {
            rope.apply(rotated, position);
        }
        let scale = query_scale(spec.score_scale, spec.temperature, position);
        let growth = self.ssmax.map_or(1.0, |ssmax| ssmax.factor(head, position));
        math::scale(out, scale * growth);
    }
}

/// The expanded form, in which each head has its own keys and values.
pub struct ExpandedHeads<'a> {
    pub heads: LatentHeads<'a>,
    pub keys_and_values: &'a Matrix, // (rows, heads, nope_dim + value_len)
}

impl ExpandedHeads<'_> {
    fn key_and_value(&self, row: usize, head: usize) -> (&[f32], &[f32]) {
        let (nope_dim, value_len) = (self.heads.spec.nope_dim, self.heads.spec.value_len);
        let len = nope_dim + value_len;
        self.keys_and_values
            .part_going_down(row, head * len, len)
            .split_at(nope_dim)
    }
}

impl HeadSource for ExpandedHeads<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let nope = &self.heads.query(row, head)[..self.heads.spec.nope_dim];
        self.heads.write_query(nope, row, position, head, out);
    }

    fn key(&self, row: usize, _: usize, head: usize, out: &mut [f32]) {
        let spec = self.heads.spec;
        let (nope, rotated) = out.split_at_mut(spec.nope_dim);
        nope.copy_from_slice(self.key_and_value(row, head).0);
        rotated.copy_from_slice(&self.heads.common.row(row)[spec.kv_lora_rank..]);
    }

    fn value(&self, row: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(self.key_and_value(row, head).1);
    }

    fn hide(&self, row: usize, _: usize, scores: &mut [f32], _: &mut [f32]) {
        self.heads.hide(row, scores);
    }
}

/// The absorbed form, in which all heads have [c, k_rope] as their key and c as their value.
pub struct AbsorbedHeads<'a> {
    pub heads: LatentHeads<'a>,
    pub queries: &'a Matrix, // (group, rows, kv_lora_rank)
    pub first_head: usize,
}

impl HeadSource for AbsorbedHeads<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let nope = self.queries.row(head * self.heads.common.rows() + row);
        self.heads
            .write_query(nope, row, position, self.first_head + head, out);
    }

    fn key(&self, row: usize, _: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(self.heads.common.row(row));
    }

    fn value(&self, row: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.heads.common.row(row)[..out.len()]);
    }

    fn hide(&self, row: usize, _: usize, scores: &mut [f32], _: &mut [f32]) {
        self.heads.hide(row, scores);
    }
}
