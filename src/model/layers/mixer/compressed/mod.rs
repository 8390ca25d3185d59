//! DeepSeek-V4's attention, over a sliding window and over compressed pools of earlier tokens.
//! All heads share one vector as both key and value.
//!
//! ```text
//! q  = rope(rms(attn_q_b · norm(attn_q_a · x)))      for each head
//! kv = rope(norm(attn_kv · x))
//! o  = rope⁻¹(softmax(q · kv / √head_dim) · kv)      over the window's tokens, all whole pools, and a sink
//! y  = attn_output_b · [attn_output_a · the o of a group's heads, for each group]
//! ```
//!
//! The values carry RoPE too. Undoing the query's rotation leaves each with its relative position.

mod compressor;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use self::compressor::Compressor;
use super::Mixer;
use crate::kernels::{
    AttentionShape, Finish, HeadLayout, HeadSource, Matrix, Operand, PooledKeys, Product, math,
    vectorized,
};
use crate::model::layers::rope::Rope;
use crate::model::pass::{Arrangement, Multiplication};
use crate::model::spec::{
    CompressedIndexerSpec, CompressedSpec, CompressorSpec, GroupedOutputSpec, RopeType,
};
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
    compressor: Option<Compressor>,
    output: GroupedOutput,
    rope: Arc<Rope>,
}

pub fn bind(binder: &mut Binder, spec: &CompressedSpec) -> Result<Box<dyn Mixer>> {
    let (heads, head_dim) = (spec.heads, spec.head_dim);
    let width = binder.width;
    let rotary_dim = spec.rope.rotary_dim;
    assert_eq!(spec.rope.rope_type, RopeType::Normal);
    ensure!(
        rotary_dim <= head_dim,
        "RoPE cannot turn {rotary_dim} of a head's {head_dim} channels"
    );
    let query_down = binder.weight("attn_q_a", Site::Mixer, Shape::with_any_rows(width))?;
    let rank = query_down.rows;
    let mut compressor = None;
    if let Some(pools) = spec.compressor {
        compressor = Some(Compressor::bind(binder, pools, head_dim)?);
        if let Some(indexer) = pools.indexer {
            bind_indexer(binder, indexer, pools, rank)?;
        }
    }
    let query_shape = Shape::new(rank, heads * head_dim);
    Ok(Box::new(CompressedAttention {
        spec: spec.clone(),
        query_down,
        query_norm: Norm::bind(binder, spec.query_norm, rank)?,
        query_up: binder.weight("attn_q_b", Site::QueryLatent, query_shape)?,
        kv: binder.in_projection("attn_kv", head_dim)?,
        kv_norm: Norm::bind(binder, spec.kv_norm, head_dim)?,
        sinks: binder.vector("attn_sinks.weight", heads)?,
        compressor,
        output: GroupedOutput::bind(binder, spec.output, heads, head_dim)?,
        rope: binder.rope(&spec.rope)?,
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

    fn rotated<'a>(&self, head: &'a mut [f32]) -> &'a mut [f32] {
        &mut head[self.spec.head_dim - self.spec.rope.rotary_dim..]
    }

    fn rotate(&self, head: &mut [f32], position: usize) {
        self.rope.apply(self.rotated(head), position);
    }

    /// Applies the inverse of RoPE, which is RoPE between two negations of each pair's second channel.
    fn rotate_back(&self, head: &mut [f32], position: usize) {
        let mirror = |channels: &mut [f32]| {
            for [_, second] in channels.as_chunks_mut().0 {
                *second = -*second;
            }
        };
        let rotated = self.rotated(head);
        mirror(rotated);
        self.rope.apply(rotated, position);
        mirror(rotated);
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
                self.rotate_back(head, position);
            }
        });
        Ok(mixed)
    }
}

impl Mixer for CompressedAttention {
    fn work(&self, context: usize) -> f64 {
        // A query sees half of the pools on average.
        let pools = self
            .spec
            .compressor
            .map_or(0, |pools| context / pools.ratio / 2);
        let keys = self.spec.window.min(context / 2) + pools;
        // Two products in `f32`, each of which counts twice.
        let attention = 4.0 * self.query_up.rows as f64 * keys as f64;
        self.query_down.work()
            + self.query_up.work()
            + self.kv.work()
            + self.compressor.as_ref().map_or(0.0, Compressor::work)
            + attention
            + self.output.work()
    }

    fn footprint(&self, context: usize) -> Footprint {
        let rank = self.query_down.rows;
        let head_dim = self.spec.head_dim;
        let compressed = Matrix::<f32>::row_bytes(rank + head_dim)
            + Operand::row_bytes(rank)
            + Matrix::<f32>::row_bytes(head_dim);
        let pools = self.compressor.as_ref().map_or(0, Compressor::row_bytes);
        let queries = Matrix::<f32>::row_bytes(self.output.group_width());
        let attention = match self.spec.compressor {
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
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let rows = batch.rows.len();
        let rank = self.query_down.rows;
        let x = x.input(pass, &self.query_down, &batch.rows)?;
        let compressed = pass.project(&x, [&self.query_down, &self.kv])?; // (rows, rank + head_dim)
        let mut pooled = None; // (pools, head_dim)
        if let Some(compressor) = &self.compressor {
            let rotate = |vector: &mut [f32], position| self.rotate(vector, position);
            pooled = Some((
                compressor.spec.ratio,
                compressor.run(pass, &x, batch, rotate)?,
            ));
        }
        drop(x);

        let kv = pass.matrix_from_rows(rows, self.spec.head_dim, |row, out| {
            self.kv_norm.write(&compressed.row(row)[rank..], out);
            self.rotate(out, batch.position(row));
        });
        let latent = pass.matrix_from_rows(rows, rank, |row, out| {
            self.query_norm.write(&compressed.row(row)[..rank], out);
        });
        drop(compressed);
        let latent = pass.input(&self.query_up, latent, &batch.rows)?;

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
}

impl HeadSource for GroupHeads<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let len = out.len();
        let epsilon = self.attention.spec.head_norm_epsilon;
        out.copy_from_slice(&self.queries.row(row)[head * len..][..len]);
        vectorized(
            #[inline(always)]
            || math::scale(out, math::inverse_rms(out, epsilon) / (len as f32).sqrt()),
        );
        self.attention.rotate(out, position);
    }

    fn key(&self, row: usize, _: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(self.kv.row(row));
    }

    fn value(&self, row: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(self.kv.row(row));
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

/// Binds the indexer, which is never run: the context must be so short that it would select every compressed key.
/// Its matrices share the attention's inputs, so their imatrix entries are exact anyway.
fn bind_indexer(
    binder: &mut Binder,
    spec: CompressedIndexerSpec,
    pools: CompressorSpec,
    query_rank: usize,
) -> Result<()> {
    let (heads, head_dim, top_k) = (spec.heads, spec.head_dim, spec.top_k);
    let longest = (top_k + 1) * pools.ratio - 1;
    ensure!(
        binder.context <= longest,
        "in chunks of {} tokens its indexer would choose among the keys, which is not supported; use -c \
         {longest} or less",
        binder.context
    );
    let queries = Shape::new(query_rank, heads * head_dim);
    binder.weight("indexer.attn_q_b", Site::QueryLatent, queries)?;
    binder.in_projection("indexer.proj", heads)?;

    let channels = pools.channels(head_dim);
    for kind in ["indexer_compressor_kv", "indexer_compressor_gate"] {
        binder.in_projection(kind, channels)?;
    }
    binder.table("indexer_compressor_ape", Shape::new(channels, pools.ratio))?;
    binder.vector("indexer_compressor_norm.weight", head_dim)?;
    Ok(())
}
