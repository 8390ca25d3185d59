//! Multi-head latent attention (MLA), in which all heads take their keys and values from one latent vector c.
//!
//! ```text
//! [q_nope, q_rope] = attn_q_b · norm(attn_q_a · x)       for each head; small models have only attn_q
//! [c, k_rope]      = attn_kv_a_mqa · x                   for all heads together, with c normed
//! [k_nope, v]      = attn_kv_b · c                       for each head
//! y = attn_output · [softmax(scale · (q_nope · k_nope + rope(q_rope) · rope(k_rope))) · v, for each head]
//! ```
//!
//! Newer files split `attn_kv_b` into `attn_k_b` and `attn_v_b`, for the absorbed form. The first projects q_nope
//! into the latent space, attention runs over c itself, and the second projects its output to the values' space.
//!
//! Some models have no RoPE, and some multiply the heads' outputs by sigmoid(attn_gate · x).

mod heads;
mod indexer;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use self::heads::{AbsorbedHeads, ExpandedHeads, LatentHeads};
use self::indexer::{Indexer, TOP_K_MASK};
use super::Mixer;
use super::gate::gate_heads;
use crate::kernels::{
    AttentionShape, Finish, HeadLayout, Matrix, Operand, Product, math, parallel,
};
use crate::model::layers::rope::Rope;
use crate::model::pass::{Arrangement, Multiplication};
use crate::model::spec::{LatentGate, MlaSpec};
use crate::model::{
    Batch, Binder, Footprint, Halt, Norm, Normed, Pass, RowRun, Shape, Site, Weight,
};

/// Heads computed at once in the absorbed form, where each holds a whole latent vector per token.
const HEAD_GROUP: usize = 16;

pub struct LatentAttention {
    spec: MlaSpec,
    /// `attn_q`, or `attn_q_a` if `query_up` follows.
    query: Weight,
    query_up: Option<QueryUp>,
    kv_down: Weight, // (kv_lora_rank + rope_dim, width)
    latent_norm: Norm,
    /// `attn_kv_b`. If `per_head` is there too, as in ik_llama.cpp's files, only its input is recorded.
    kv_up: Option<Weight>, // (heads · (nope_dim + value_len), kv_lora_rank)
    per_head: Option<PerHead>,
    indexer: Option<Indexer>,
    gate: Option<Weight>, // (heads or heads · value_len, width)
    output: Weight,       // (width, heads · value_len)
    rope: Option<Arc<Rope>>,
}

struct QueryUp {
    norm: Norm,
    weight: Weight, // (heads · key_len, query rank)
}

struct PerHead {
    key: Weight,   // (heads, kv_lora_rank, nope_dim)
    value: Weight, // (heads, value_len, kv_lora_rank)
}

impl MlaSpec {
    fn expanded_len(&self) -> usize {
        self.heads * (self.nope_dim + self.value_len)
    }
}

impl LatentAttention {
    pub fn bind(binder: &mut Binder, spec: &MlaSpec) -> Result<Self> {
        let MlaSpec {
            heads,
            kv_lora_rank,
            nope_dim,
            value_len,
            ..
        } = *spec;
        let width = binder.width;
        let queries_len = heads * spec.key_len();

        let query;
        let mut query_up = None;
        if binder.has_weight("attn_q") {
            query = binder.in_projection("attn_q", queries_len)?;
        } else {
            query = binder.weight("attn_q_a", Site::Mixer, Shape::with_any_rows(width))?;
            let shape = Shape::new(query.rows, queries_len);
            query_up = Some(QueryUp {
                weight: binder.weight("attn_q_b", Site::QueryLatent, shape)?,
                norm: Norm::bind(binder, spec.query_norm, query.rows)?,
            });
        }
        let kv_down = binder.in_projection("attn_kv_a_mqa", kv_lora_rank + spec.rope_dim)?;

        let mut kv_up = None;
        if !spec.has_stacked_heads || binder.has_weight("attn_kv_b") {
            let shape = Shape::new(kv_lora_rank, spec.expanded_len());
            kv_up = Some(binder.weight("attn_kv_b", Site::KvLatent, shape)?);
        }
        let mut per_head = None;
        if kv_up.is_none() || binder.has_weight("attn_k_b") {
            ensure!(
                nope_dim > 0,
                "attn_k_b needs channels that RoPE does not turn, but a head has none"
            );
            // ik_llama.cpp stores the rows of all heads as one matrix.
            let mut bind = |kind, site, width, rows| {
                let shape = Shape::new(width, rows).stacked(heads);
                binder.per_head_weight(kind, site, shape, spec.has_stacked_heads)
            };
            let key = bind("attn_k_b", Site::HeadQuery, nope_dim, kv_lora_rank)?;
            let value = bind("attn_v_b", Site::HeadLatent, kv_lora_rank, value_len)?;
            per_head = Some(PerHead { key, value });
        }
        let query_rank = query_up.as_ref().map(|up| up.weight.width);
        let indexer = Indexer::bind(binder, spec, query_rank)?;
        let rope = spec.rope.as_ref().map(|rope| binder.rope(rope));
        Ok(Self {
            spec: spec.clone(),
            query,
            query_up,
            kv_down,
            latent_norm: Norm::bind(binder, spec.latent_norm, kv_lora_rank)?,
            kv_up,
            per_head,
            indexer,
            gate: bind_gate(binder, spec)?,
            output: binder.out_projection("attn_output", heads * value_len)?,
            rope: rope.transpose()?,
        })
    }

    fn shape(&self, heads: usize) -> AttentionShape<'_> {
        let expanded = AttentionShape {
            heads,
            kv_heads: heads,
            key_len: self.spec.key_len(),
            value_len: self.spec.value_len,
            is_causal: self.spec.is_causal,
            window: None,
            score_cap: None,
            piece_len: None,
            slopes: None,
            sinks: None,
        };
        if self.per_head.is_none() {
            return expanded;
        }
        AttentionShape {
            kv_heads: 1,
            key_len: self.kv_down.rows,
            value_len: self.spec.kv_lora_rank,
            ..expanded
        }
    }

    /// Returns the attention output of all heads, side by side.
    fn mix(&self, pass: &mut Pass, heads: LatentHeads, batch: &Batch) -> Result<Matrix, Halt> {
        if let Some(kv_up) = &self.kv_up {
            let latents = pass.matrix_from_rows(batch.rows.len(), kv_up.width, |row, out| {
                out.copy_from_slice(&heads.common.row(row)[..kv_up.width]);
            });
            let latents = pass.input(kv_up, latents, &batch.rows)?;
            if self.per_head.is_none() {
                let keys_and_values = pass.project(&latents, [kv_up])?;
                let source = ExpandedHeads {
                    heads,
                    keys_and_values: &keys_and_values,
                };
                let shape = self.shape(self.spec.heads);
                return pass.attend(shape, batch, &source, HeadLayout::SideBySide);
            }
        }
        let weights = self
            .per_head
            .as_ref()
            .expect("one of the two layouts is bound");
        let mut mixed = pass.matrix(batch.rows.len(), self.output.width);
        for first in (0..self.spec.heads).step_by(HEAD_GROUP) {
            let group = first..self.spec.heads.min(first + HEAD_GROUP);
            self.mix_in_latent_space(pass, weights, heads, group, batch, &mut mixed)?;
        }
        Ok(mixed)
    }

    /// Runs the absorbed form for one group of heads, and writes their columns of `mixed`.
    fn mix_in_latent_space(
        &self,
        pass: &mut Pass,
        PerHead { key, value }: &PerHead,
        heads: LatentHeads,
        group: Range<usize>,
        batch: &Batch,
        mixed: &mut Matrix,
    ) -> Result<(), Halt> {
        let MlaSpec {
            nope_dim,
            kv_lora_rank,
            value_len,
            ..
        } = self.spec;
        let rows = batch.rows.len();
        let mut runs = vec![];
        let mut origins = vec![];
        for head in group.clone() {
            runs.push(RowRun {
                matrix: head,
                rows: origins.len()..origins.len() + rows,
            });
            origins.extend(batch.rows.start as u32..batch.rows.end as u32);
        }

        let write_nope = |index: usize, out: &mut [f32]| {
            out.copy_from_slice(&heads.query(index % rows, group.start + index / rows)[..nope_dim]);
        };
        let nope = pass.matrix(origins.len(), nope_dim); // (group, rows, nope_dim)
        let by_head = || Arrangement::Heads(runs.clone());
        let nope = pass.arranged_input(key, nope, origins.clone(), by_head(), &write_nope)?;
        let into_latent = |run: &RowRun| Multiplication {
            matrix: run.matrix,
            ..Multiplication::of_rows(key, run.rows.clone(), run.rows.start)
        };
        let inward = parallel::map(&runs, into_latent);
        let mut queries = pass.matrix(origins.len(), kv_lora_rank); // (group, rows, kv_lora_rank)
        pass.multiply(&nope, &inward, Finish::Store, &mut queries)?;
        drop(nope);

        let source = AbsorbedHeads {
            heads,
            queries: &queries,
            first_head: group.start,
        };
        let latents = pass.attend(self.shape(group.len()), batch, &source, HeadLayout::Stacked)?;
        drop(queries);

        let out_of_latent = |run: &RowRun| Multiplication {
            matrix: run.matrix,
            column: run.matrix * value_len,
            ..Multiplication::of_rows(value, run.rows.clone(), 0)
        };
        let outward = parallel::map(&runs, out_of_latent);
        let latents = pass.arranged_input(value, latents, origins, by_head(), &|_, _| {})?;
        pass.multiply(&latents, &outward, Finish::Store, mixed)
    }
}

fn bind_gate(binder: &mut Binder, spec: &MlaSpec) -> Result<Option<Weight>> {
    let rows = match spec.gate {
        None => return Ok(None),
        Some(LatentGate::PerHead) => spec.heads,
        Some(LatentGate::PerChannel) => spec.heads * spec.value_len,
    };
    binder.in_projection("attn_gate", rows).map(Some)
}

impl Mixer for LatentAttention {
    fn output(&self) -> Option<&Weight> {
        Some(&self.output)
    }

    fn work(&self, context: usize) -> f64 {
        let shape = self.shape(self.spec.heads);
        let query_up = self.query_up.as_ref().map_or(0.0, |up| up.weight.work());
        let expansion = self.spec.expanded_len() * self.spec.kv_lora_rank;
        // A query sees half of the context on average, in `f32`.
        let attention = shape.heads * (shape.key_len + shape.value_len) * context;
        self.query.work()
            + query_up
            + self.kv_down.work()
            + self.gate.as_ref().map_or(0.0, Weight::work)
            + self
                .indexer
                .as_ref()
                .map_or(0.0, |indexer| indexer.work(context))
            + self.output.work()
            + (expansion + attention) as f64
    }

    fn footprint(&self, context: usize) -> Footprint {
        let MlaSpec {
            heads,
            kv_lora_rank,
            nope_dim,
            ..
        } = self.spec;
        let widest_input = self.output.width.max(self.output.rows);
        let compressed = 2 * Operand::row_bytes(self.query.rows + self.kv_down.rows);
        let queries = Matrix::<f32>::row_bytes(heads * self.spec.key_len());
        let gates = self
            .gate
            .as_ref()
            .map_or(0, |gate| Matrix::<f32>::row_bytes(gate.rows));
        let expansion = match self.per_head {
            None => Matrix::<f32>::row_bytes(self.spec.expanded_len()),
            Some(_) => HEAD_GROUP.min(heads) * 2 * Operand::row_bytes(kv_lora_rank.max(nope_dim)),
        };
        Footprint {
            per_wave_row: 0,
            per_batch_row: compressed
                + gates
                + self.indexer.as_ref().map_or(0, Indexer::row_bytes)
                + queries
                + expansion
                + Operand::row_bytes(widest_input),
            per_thread: Product::thread_bytes(widest_input)
                .max(self.shape(heads).thread_bytes(context)),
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
        let query_len = self.query.rows;
        let x = x.input(pass, &self.query, &batch.rows)?;
        let compressed = pass.project(&x, [&self.query, &self.kv_down])?; // (rows, query_len + kv_lora_rank + rope_dim)
        let gates = self.gate.as_ref().map(|gate| pass.project(&x, [gate]));
        let gates = gates.transpose()?;
        let mut indexing = None;
        if let Some(indexer) = &self.indexer {
            indexing = Some((indexer, indexer.keys(pass, &x, batch)?));
        }
        drop(x);

        let mut expanded_queries = None; // (rows, heads, key_len)
        if let Some(QueryUp { norm, weight }) = &self.query_up {
            let normed = pass.matrix_from_rows(rows, query_len, |row, out| {
                norm.write(&compressed.row(row)[..query_len], out);
            });
            let normed = pass.input(weight, normed, &batch.rows)?;
            if let Some((indexer, keys)) = indexing {
                indexer.choose(pass, &normed, &keys, batch, &mut shared[TOP_K_MASK])?;
            }
            expanded_queries = Some(pass.project(&normed, [weight])?);
        }
        let common = pass.matrix_from_rows(rows, self.kv_down.rows, |row, out| {
            out.copy_from_slice(&compressed.row(row)[query_len..]);
            let (latent, rope_key) = out.split_at_mut(self.spec.kv_lora_rank);
            self.latent_norm.apply(latent);
            if let Some(rope) = &self.rope {
                rope.apply(rope_key, batch.position(row));
            }
        });

        let queries = expanded_queries.as_ref().unwrap_or(&compressed);
        let heads = LatentHeads {
            spec: &self.spec,
            rope: self.rope.as_deref(),
            queries,
            common: &common,
            choices: self.spec.selection.as_ref().map(|_| &shared[TOP_K_MASK]),
            first_row: batch.rows.start,
        };
        let mut mixed = self.mix(pass, heads, batch)?; // (rows, heads · value_len)
        drop(expanded_queries);
        if let Some(gates) = gates {
            mixed.update(0..rows, |row, mixed| {
                gate_heads(mixed, gates.row(row), math::sigmoid)
            });
        }

        let mixed = pass.input(&self.output, mixed, &batch.rows)?;
        pass.project(&mixed, [&self.output])
    }
}
