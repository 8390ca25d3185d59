//! Grouped-query attention, in which several heads share one head of keys and values.
//!
//! ```text
//! q = rope(norm(attn_q · x))    k = rope(norm(attn_k · x))    v = attn_v · x
//! y = attn_output · [softmax(scale · q · kᵀ) · v ⊙ sigmoid(gate), for each head]
//! ```
//!
//! The norms, RoPE and the gate are each optional.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::interface::Mixer;
use crate::kernels::{
    AttentionShape, HeadLayout, HeadSource, Matrix, Operand, Product, math, vectorized,
};
use crate::model::binder::{Binder, WeightShape};
use crate::model::footprint::Footprint;
use crate::model::layers::norm::Norm;
use crate::model::layers::rope::{Rope, query_scale};
use crate::model::pass::Pass;
use crate::model::pass::halt::Halt;
use crate::model::site::{Site, Unused};
use crate::model::spec::{AttentionSpec, KvSharing, Projections};
use crate::model::stream::Batch;
use crate::model::weight::Weight;

pub struct Attention {
    spec: AttentionSpec,
    /// Their results side by side are the queries, the keys and the values.
    projections: Vec<Weight>,
    output: Weight, // (width, heads · head_len)
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    rope: Option<Arc<Rope>>,
    sinks: Option<Vec<f32>>, // (heads)
}

/// These say where things lie in a row of the projections' result.
impl AttentionSpec {
    /// A gate follows its head's query, and is as long.
    fn query_stride(&self) -> usize {
        if self.is_gated {
            2 * self.head_len
        } else {
            self.head_len
        }
    }

    fn queries_len(&self) -> usize {
        self.heads * self.query_stride()
    }

    fn keys_len(&self) -> usize {
        self.kv_heads * self.head_len
    }

    fn first_value_column(&self) -> usize {
        match self.projections {
            Projections::KeysAsValues => self.queries_len(),
            Projections::Separate | Projections::Fused => self.queries_len() + self.keys_len(),
        }
    }

    fn norm_spans_heads(&self) -> bool {
        self.qk_norm.is_some_and(|norm| norm.spans_heads)
    }

    fn reuses_kv(&self) -> bool {
        matches!(self.kv_sharing, KvSharing::Reuses(_))
    }
}

impl Attention {
    pub fn bind(binder: &mut Binder, spec: &AttentionSpec) -> Result<Self> {
        let AttentionSpec {
            heads,
            kv_heads,
            head_len,
            ..
        } = *spec;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} heads cannot share {kv_heads} KV heads evenly"
        );
        let output_shape = WeightShape::new(heads * head_len, binder.width);
        let mut attention = Self {
            spec: spec.clone(),
            projections: bind_projections(binder, spec)?,
            output: binder.weight("attn_output", Site::Mixed, output_shape)?,
            query_norm: None,
            key_norm: None,
            rope: None,
            sinks: None,
        };
        if let Some(norms) = spec.qk_norm {
            let norm_len = |all_heads| {
                if norms.spans_heads {
                    all_heads
                } else {
                    head_len
                }
            };
            attention.query_norm = Some(Norm::bind(
                binder,
                norms.query,
                norm_len(spec.queries_len()),
            )?);
            if !spec.reuses_kv() {
                attention.key_norm =
                    Some(Norm::bind(binder, norms.key, norm_len(spec.keys_len()))?);
            }
        }
        if let Some(rope) = &spec.rope {
            let rotated = rope.rotated_len;
            ensure!(
                rotated <= head_len,
                "RoPE cannot turn {rotated} of a head's {head_len} channels"
            );
            attention.rope = Some(binder.rope(rope)?);
        }
        if spec.has_sinks {
            attention.sinks = Some(binder.vector("attn_sinks.weight", heads)?);
        }
        bind_sharing(binder, spec)?;
        Ok(attention)
    }

    fn shape(&self) -> AttentionShape<'_> {
        let AttentionSpec {
            heads,
            kv_heads,
            head_len,
            is_causal,
            window,
            score_cap,
            ..
        } = self.spec;
        AttentionShape {
            heads,
            kv_heads,
            key_len: head_len,
            value_len: head_len,
            is_causal,
            window,
            score_cap,
            piece_len: None,
            slopes: None,
            sinks: self.sinks.as_deref(),
        }
    }

    fn projected_len(&self) -> usize {
        self.projections.iter().map(|weight| weight.rows).sum()
    }

    fn norm_across_heads(&self, projected: &mut [f32]) {
        let (queries, rest) = projected.split_at_mut(self.spec.queries_len());
        if let Some(norm) = &self.query_norm {
            norm.apply(queries);
        }
        if let Some(norm) = &self.key_norm {
            norm.apply(&mut rest[..self.spec.keys_len()]);
        }
    }

    fn apply_gates(&self, projected: &[f32], mixed: &mut [f32]) {
        let head_len = self.spec.head_len;
        let gates = projected
            .chunks_exact(2 * head_len)
            .map(|pair| &pair[head_len..]);
        for (mixed, gates) in mixed.chunks_exact_mut(head_len).zip(gates) {
            vectorized(
                #[inline(always)]
                || {
                    for (value, &gate) in mixed.iter_mut().zip(gates) {
                        *value *= math::sigmoid(gate);
                    }
                },
            );
        }
    }
}

fn bind_projections(binder: &mut Binder, spec: &AttentionSpec) -> Result<Vec<Weight>> {
    let queries = spec.queries_len();
    let keys = spec.keys_len();
    let tensors: &[(&str, usize)] = match spec.projections {
        _ if spec.reuses_kv() => &[("attn_q", queries)],
        Projections::Separate => &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)],
        Projections::Fused => &[("attn_qkv", queries + 2 * keys)],
        Projections::KeysAsValues => &[("attn_q", queries), ("attn_k", keys)],
    };
    let width = binder.width;
    let bind = |&(kind, rows): &(&str, usize)| {
        binder.weight(kind, Site::Mixer, WeightShape::new(width, rows))
    };
    tensors.iter().map(bind).collect()
}

fn bind_sharing(binder: &mut Binder, spec: &AttentionSpec) -> Result<()> {
    let keys_and_values = 2 * spec.keys_len();
    match spec.kv_sharing {
        KvSharing::None => {}
        KvSharing::Keeps(_) => binder.share(keys_and_values),
        KvSharing::Reuses(index) => {
            ensure!(
                binder.shared_width(index) == Some(keys_and_values),
                "layer {} reuses keys and values of another size than its own",
                binder.stage()
            );
            for kind in ["attn_k", "attn_v", "attn_k_norm"] {
                binder.leave(kind, Unused::SharedKv);
            }
        }
    }
    Ok(())
}

impl Mixer for Attention {
    fn work(&self, context: usize) -> f64 {
        let Weight {
            width: mixed_len,
            rows: width,
            ..
        } = self.output;
        let keys_behind = self.spec.window.unwrap_or(context).min(context / 2);
        let keys_ahead = if self.spec.is_causal { 0 } else { context / 2 };
        let products = (self.projected_len() + mixed_len) * width;
        // The scores and the sum of values are both in `f32`.
        (products + 4 * mixed_len * (keys_behind + keys_ahead)) as f64
    }

    fn footprint(&self, context: usize) -> Footprint {
        let Weight {
            width: mixed_len,
            rows: width,
            ..
        } = self.output;
        let widest_input = width.max(mixed_len);
        Footprint {
            per_wave_row: 0,
            per_batch_row: Matrix::<f32>::row_bytes(self.projected_len())
                + Operand::row_bytes(widest_input)
                + Matrix::<f32>::row_bytes(width),
            per_thread: Product::thread_bytes(widest_input).max(self.shape().thread_bytes(context)),
        }
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Matrix,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let rows = 0..batch.rows.len();
        let x = pass.input(&self.projections[0], x, &batch.rows)?;
        let mut projected = pass.project(&x, &self.projections)?; // (rows, queries + keys + values)
        drop(x);
        if self.spec.norm_spans_heads() {
            projected.update(rows.clone(), |_, row| self.norm_across_heads(row));
        }

        let mut heads = ProjectedHeads {
            attention: self,
            projected: &projected,
            kept: None,
        };
        if let KvSharing::Keeps(index) = self.spec.kv_sharing {
            heads.keep(batch, &mut shared[index]);
        }
        if let KvSharing::Keeps(index) | KvSharing::Reuses(index) = self.spec.kv_sharing {
            heads.kept = Some(KeptHeads {
                matrix: &shared[index],
                first_row: batch.rows.start,
            });
        }
        let mut mixed = pass.attend(self.shape(), batch, &heads, HeadLayout::SideBySide)?; // (rows, heads · head_len)
        if self.spec.is_gated {
            mixed.update(rows, |row, mixed| {
                self.apply_gates(projected.row(row), mixed)
            });
        }
        drop(projected);

        let mixed = pass.input(&self.output, mixed, &batch.rows)?;
        pass.project(&mixed, [&self.output])
    }
}

/// Finishes each head's vectors at the moment that the kernel asks for them.
struct ProjectedHeads<'a> {
    attention: &'a Attention,
    projected: &'a Matrix,
    kept: Option<KeptHeads<'a>>,
}

/// Finished keys and values in the stream.
struct KeptHeads<'a> {
    matrix: &'a Matrix, // (wave rows, kv_heads, 2, head_len)
    /// The batch starts at this row of the wave.
    first_row: usize,
}

impl KeptHeads<'_> {
    /// Copies the vector with this index. Each head has its key and then its value.
    fn copy(&self, row: usize, index: usize, out: &mut [f32]) {
        out.copy_from_slice(
            &self.matrix.row(self.first_row + row)[index * out.len()..][..out.len()],
        );
    }
}

impl ProjectedHeads<'_> {
    /// Writes the batch's finished keys and values for later layers.
    fn keep(&self, batch: &Batch, kept: &mut Matrix) {
        let head_len = self.attention.spec.head_len;
        kept.update(batch.rows.clone(), |row, kept| {
            for (head, pair) in kept.chunks_exact_mut(2 * head_len).enumerate() {
                let (key, value) = pair.split_at_mut(head_len);
                self.key(row, batch.position(row), head, key);
                self.value(row, head, value);
            }
        });
    }

    fn copy(&self, row: usize, column: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.projected.row(row)[column..][..out.len()]);
    }

    fn norm_and_turn(&self, norm: Option<&Norm>, position: usize, head: &mut [f32]) {
        if let Some(norm) = norm
            && !self.attention.spec.norm_spans_heads()
        {
            norm.apply(head);
        }
        if let Some(rope) = &self.attention.rope {
            rope.apply(head, position);
        }
    }
}

impl HeadSource for ProjectedHeads<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let Attention {
            spec, query_norm, ..
        } = self.attention;
        self.copy(row, head * spec.query_stride(), out);
        self.norm_and_turn(query_norm.as_ref(), position, out);
        math::scale(
            out,
            query_scale(spec.score_scale, spec.temperature, position),
        );
    }

    fn key(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        if let Some(kept) = &self.kept {
            return kept.copy(row, 2 * head, out);
        }
        let Attention { spec, key_norm, .. } = self.attention;
        self.copy(row, spec.queries_len() + head * spec.head_len, out);
        self.norm_and_turn(key_norm.as_ref(), position, out);
    }

    fn value(&self, row: usize, head: usize, out: &mut [f32]) {
        if let Some(kept) = &self.kept {
            return kept.copy(row, 2 * head + 1, out);
        }
        let spec = &self.attention.spec;
        self.copy(row, spec.first_value_column() + head * spec.head_len, out);
        if let Some(epsilon) = spec.value_norm_epsilon {
            math::scale(out, math::inverse_rms(out, epsilon));
        }
    }
}
