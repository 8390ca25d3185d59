//! DeepSeek-V4's attention, over a sliding window and over compressed pools of earlier tokens.
//! All heads share one vector as both key and value.
//!
//! ```text
//! q  = rope(rms(attn_q_b · norm(attn_q_a · x)))      for each head; V4.1 has no rms
//! kv = rope(norm(attn_kv · x))
//! o  = rope⁻¹(softmax(q · kv / √head_dim) · kv)      over the window's tokens, whole pools, and a sink
//! y  = attn_output_b · [attn_output_a · the o of a group's heads, for each group]
//! ```
//!
//! The values carry RoPE too. Undoing the query's rotation leaves each with its relative position.

mod pools;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use self::pools::CompressedKeys;
use super::Mixer;
use super::indexer::Mask;
use crate::kernels::{
    AttentionShape, Finish, HeadLayout, HeadSource, Matrix, Operand, PooledKeys, Product, math,
    vectorized,
};
use crate::model::layers::rope::Rope;
use crate::model::pass::{Arrangement, Multiplication};
use crate::model::spec::{CompressedSpec, GroupedOutputSpec};
use crate::model::{
    Batch, Binder, Footprint, Halt, Norm, Normed, Pass, RowRun, Shape, Site, Weight,
};

struct CompressedAttention {
    spec: CompressedSpec,
    query_down: Weight, // (query rank, width)
    query_norm: Norm,
    query_up: Weight, // (heads · head_dim, query rank)
    kv: Weight,       // (head_dim, width)
    kv_norm: Norm,
    sinks: Vec<f32>, // (heads)
    pools: Option<CompressedKeys>,
    output: GroupedOutput,
    rope: Arc<Rope>,
}

pub fn bind(binder: &mut Binder, spec: &CompressedSpec) -> Result<Box<dyn Mixer>> {
    let (heads, head_dim) = (spec.heads, spec.head_dim);
    let width = binder.width;
    let query_down = binder.weight("attn_q_a", Site::Mixer, Shape::with_any_rows(width))?;
    let rank = query_down.rows;
    let pools = spec
        .pools
        .as_ref()
        .map(|pools| CompressedKeys::bind(binder, spec, pools, rank));
    let pools = pools.transpose()?;
    let query_shape = Shape::new(rank, heads * head_dim);
    Ok(Box::new(CompressedAttention {
        spec: spec.clone(),
        query_down,
        query_norm: Norm::bind(binder, spec.query_norm, rank)?,
        query_up: binder.weight("attn_q_b", Site::QueryLatent, query_shape)?,
        kv: binder.in_projection("attn_kv", head_dim)?,
        kv_norm: Norm::bind(binder, spec.kv_norm, head_dim)?,
        sinks: binder.vector("attn_sinks.weight", heads)?,
        pools,
        output: GroupedOutput::bind(binder, spec.output, heads, head_dim)?,
        rope: binder.rope(&spec.rope, head_dim)?,
    }))
}

impl CompressedAttention {
    /// Describes the attention of one group's heads.
    fn shape(&self, group: usize) -> AttentionShape<'_> {
        let heads = self.spec.heads / self.spec.output.groups;
        AttentionShape {
            heads,
            kv_heads: 1,
            key_len: self.spec.head_dim,
            value_len: self.spec.head_dim,
            is_causal: true,
            window: Some(self.spec.window),
            piece_len: None,
            score_cap: None,
            slopes: None,
            sinks: Some(&self.sinks[group * heads..][..heads]),
        }
    }

    /// Computes the o of the formula for one group's heads, side by side.
    fn attend(
        &self,
        pass: &Pass,
        heads: &GroupHeads,
        pools: Option<PooledKeys>,
        group: usize,
        batch: &Batch,
    ) -> Result<Matrix, Halt> {
        let layout = HeadLayout::SideBySide;
        let mut mixed = self
            .shape(group)
            .run_with_pools(pass.compute, &batch.sequences, heads, pools, layout)
            .ok_or(Halt::Stopped)?;
        mixed.update(0..batch.rows.len(), |row, heads| {
            let position = batch.position(row);
            for head in heads.chunks_exact_mut(self.spec.head_dim) {
                self.rope.apply_inverse(head, position);
            }
        });
        Ok(mixed)
    }
}

impl Mixer for CompressedAttention {
    fn work(&self, context: usize) -> f64 {
        // A query sees half of the pools on average.
        let pools = self
            .pools
            .as_ref()
            .map_or(0, |pools| context / pools.ratio / 2);
        let keys = self.spec.window.min(context / 2) + pools;
        // Two products in `f32`, each of which counts twice.
        let attention = 4.0 * self.query_up.rows as f64 * keys as f64;
        self.query_down.work()
            + self.query_up.work()
            + self.kv.work()
            + self.pools.as_ref().map_or(0.0, |pools| pools.work(context))
            + attention
            + self.output.work()
    }

    fn footprint(&self, context: usize) -> Footprint {
        let rank = self.query_down.rows;
        let head_dim = self.spec.head_dim;
        let compressed = Matrix::<f32>::row_bytes(rank + head_dim)
            + Operand::row_bytes(rank)
            + Matrix::<f32>::row_bytes(head_dim);
        let pools = self.pools.as_ref().map_or(0, CompressedKeys::row_bytes);
        let queries = Matrix::<f32>::row_bytes(self.output.group_width());
        let attention = match &self.pools {
            Some(pools) => self.shape(0).thread_bytes_with_pools(context, pools.ratio),
            None => self.shape(0).thread_bytes(context),
        };
        let output = self.output.footprint();
        Footprint {
            per_wave_row: 0,
            per_batch_row: compressed + pools + queries + output.per_batch_row,
            per_thread: Product::thread_bytes(self.kv.width.max(rank))
                .max(attention)
                .max(output.per_thread),
        }
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let rows = batch.rows.len();
        let rank = self.query_down.rows;
        let x = x.input(pass, &self.query_down, &batch.rows)?;
        let compressed = pass.project(&x, [&self.query_down, &self.kv])?; // (rows, rank + head_dim)
        let kv = pass.matrix_from_rows(rows, self.spec.head_dim, |row, out| {
            self.kv_norm.write(&compressed.row(row)[rank..], out);
            self.rope.apply(out, batch.position(row));
        });
        let latent = pass.matrix_from_rows(rows, rank, |row, out| {
            self.query_norm.write(&compressed.row(row)[..rank], out);
        });
        drop(compressed);
        let latent = pass.input(&self.query_up, latent, &batch.rows)?;

        let mut pooled = None; // (pools, head_dim)
        let mut mask = None;
        if let Some(pools) = &self.pools {
            pooled = Some((
                pools.ratio,
                pools.run(pass, [&x, &latent], &self.rope, batch, shared)?,
            ));
            mask = pools
                .indexer
                .as_ref()
                .and_then(|indexer| indexer.mask(shared, batch, 1));
        }
        drop(x);

        let pools = pooled.as_ref().map(|(pool_len, vectors)| PooledKeys {
            pool_len: *pool_len,
            vectors,
        });
        let group_width = self.output.group_width();
        // All heads together are many times as wide as the stream, so one group is computed at a time.
        self.output.run(pass, &batch.rows, |pass, group| {
            let weight = self
                .query_up
                .slice(group * group_width..(group + 1) * group_width);
            let heads = GroupHeads {
                attention: self,
                queries: &pass.project(&latent, [&weight])?,
                kv: &kv,
                mask,
            };
            self.attend(pass, &heads, pools, group, batch)
        })
    }
}

/// The heads of one group.
struct GroupHeads<'a> {
    attention: &'a CompressedAttention,
    queries: &'a Matrix, // (rows, heads in a group, head_dim)
    /// The keys, which are also the values, after their norm and RoPE.
    kv: &'a Matrix, // (rows, head_dim)
    mask: Option<Mask<'a>>,
}

impl HeadSource for GroupHeads<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let len = out.len();
        let epsilon = self.attention.spec.head_norm_epsilon;
        out.copy_from_slice(&self.queries.row(row)[head * len..][..len]);
        vectorized(
            #[inline(always)]
            || {
                let norm = epsilon.map_or(1.0, |epsilon| math::inverse_rms(out, epsilon));
                math::scale(out, norm / (len as f32).sqrt())
            },
        );
        self.attention.rope.apply(out, position);
    }

    fn key(&self, row: usize, _: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(self.kv.row(row));
    }

    fn value(&self, row: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(self.kv.row(row));
    }

    fn hide(&self, row: usize, _: usize, _: &mut [f32], of_pools: &mut [f32]) {
        if let Some(mask) = self.mask {
            mask.hide(row, 0, of_pools);
        }
    }
}

/// The output projection: a matrix for each group of heads, and then one for all groups.
struct GroupedOutput {
    per_group: Weight, // (groups, rank, group width)
    joint: Weight,     // (width, groups · rank)
}

impl GroupedOutput {
    fn bind(
        binder: &mut Binder,
        spec: GroupedOutputSpec,
        heads: usize,
        head_dim: usize,
    ) -> Result<Self> {
        let (groups, rank) = (spec.groups, spec.rank);
        ensure!(
            heads.is_multiple_of(groups),
            "{heads} heads cannot form {groups} groups"
        );
        let shape = Shape::new(heads / groups * head_dim, rank).stacked(groups);
        let per_group =
            binder.per_head_weight("attn_output_a", Site::HeadGroup, shape, spec.is_stacked)?;
        Ok(Self {
            per_group,
            joint: binder.out_projection("attn_output_b", groups * rank)?,
        })
    }

    /// Counts the channels of one group's heads.
    fn group_width(&self) -> usize {
        self.per_group.width
    }

    fn work(&self) -> f64 {
        self.per_group.work() * self.per_group.matrices as f64 + self.joint.work()
    }

    /// Bounds the workspace, with one group's attention output and y.
    fn footprint(&self) -> Footprint {
        let group = Operand::row_bytes(self.group_width());
        let y = Matrix::<f32>::row_bytes(self.joint.rows);
        Footprint {
            per_wave_row: 0,
            per_batch_row: Operand::row_bytes(self.joint.width) + group.max(y),
            per_thread: Product::thread_bytes(self.group_width().max(self.joint.width)),
        }
    }

    /// `results_of` computes the attention output of one group's heads for the stream's `rows`.
    fn run(
        &self,
        pass: &mut Pass,
        rows: &Range<usize>,
        results_of: impl Fn(&Pass, usize) -> Result<Matrix, Halt>,
    ) -> Result<Matrix, Halt> {
        let weight = &self.per_group;
        let mut narrowed = pass.matrix(rows.len(), self.joint.width); // (rows, groups, rank)
        for group in 0..weight.matrices {
            let results = results_of(pass, group)?; // (rows, group width)
            let origins = (rows.start as u32..rows.end as u32).collect();
            let run = RowRun {
                matrix: group,
                rows: 0..rows.len(),
            };
            let arrangement = Arrangement::Heads(vec![run]);
            let results = pass.arranged_input(weight, results, origins, arrangement, &|_, _| {})?;
            let multiplication = Multiplication {
                matrix: group,
                column: group * weight.rows,
                ..Multiplication::of_rows(weight, 0..rows.len(), 0)
            };
            pass.multiply(&results, &[multiplication], Finish::Store, &mut narrowed)?;
        }
        let narrowed = pass.input(&self.joint, narrowed, rows)?;
        pass.project(&narrowed, [&self.joint])
    }
}
