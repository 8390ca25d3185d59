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
//! Some models have no RoPE, some multiply the heads' outputs by sigmoid(attn_gate · x), and in some a layer takes c and
//! k_rope from an earlier one.

mod heads;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use self::heads::{AbsorbedHeads, ExpandedHeads, LatentHeads};
use super::gate::gate_heads;
use super::indexer::{Indexer, IndexerInputs};
use super::ssmax::Ssmax;
use super::{Mixer, bind_sharing};
use crate::kernels::{
    AttentionShape, Finish, HeadLayout, Matrix, Operand, Product, math, parallel,
};
use crate::model::layers::rope::Rope;
use crate::model::pass::{Arrangement, Multiplication};
use crate::model::spec::{KvSharing, LatentGate, MlaSpec};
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
    /// Nothing, if the layer reuses an earlier one's latent vectors.
    kv_down: Option<KvDown>,
    /// The place in `Stream::shared` of those vectors, if layers share them.
    shared_kv: Option<usize>,
    /// `attn_kv_b`. If `per_head` is there too, as in ik_llama.cpp's files, only its input is recorded.
    kv_up: Option<Weight>, // (heads · (nope_dim + value_len), kv_lora_rank)
    per_head: Option<PerHead>,
    indexer: Option<Indexer>,
    gate: Option<Weight>, // (heads or heads · value_len, width)
    output: Weight,       // (width, heads · value_len)
    rope: Option<Arc<Rope>>,
    ssmax: Option<Ssmax>,
    sinks: Option<Vec<f32>>, // (heads)
}

struct KvDown {
    weight: Weight, // (kv_lora_rank + rope_dim, width)
    latent_norm: Norm,
    rope_key_norm: Option<Norm>,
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
    /// Counts the channels of c and k_rope.
    fn common_len(&self) -> usize {
        self.kv_lora_rank + self.rope_dim
    }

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
        let mut kv_down = None;
        if !matches!(spec.kv_sharing, KvSharing::Reuses(_)) {
            kv_down = Some(KvDown {
                weight: binder.in_projection("attn_kv_a_mqa", spec.common_len())?,
                latent_norm: Norm::bind(binder, spec.latent_norm, kv_lora_rank)?,
                rope_key_norm: Norm::bind_optional(binder, spec.rope_key_norm, spec.rope_dim)?,
            });
        }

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
        let indexer = spec
            .indexer
            .as_ref()
            .map(|indexer| Indexer::bind(binder, indexer, query_rank));
        let sinks = spec
            .has_sinks
            .then(|| binder.vector("attn_sinks.weight", heads));
        let rope = spec
            .rope
            .as_ref()
            .map(|rope| binder.rope(rope, spec.rope_dim));
        Ok(Self {
            spec: spec.clone(),
            query,
            query_up,
            kv_down,
            shared_kv: bind_sharing(binder, spec.kv_sharing, spec.common_len(), &[])?,
            kv_up,
            per_head,
            indexer: indexer.transpose()?,
            gate: bind_gate(binder, spec)?,
            output: binder.out_projection("attn_output", heads * value_len)?,
            rope: rope.transpose()?,
            ssmax: Ssmax::bind_if(spec.has_ssmax, binder, "attn_ssmax", heads)?,
            sinks: sinks.transpose()?,
        })
    }

    fn shape(&self, heads: Range<usize>) -> AttentionShape<'_> {
        let expanded = AttentionShape {
            heads: heads.len(),
            kv_heads: heads.len(),
            key_len: self.spec.key_len(),
            value_len: self.spec.value_len,
            is_causal: self.spec.is_causal,
            window: self.spec.window,
            score_cap: None,
            piece_len: None,
            slopes: None,
            sinks: self.sinks.as_ref().map(|sinks| &sinks[heads]),
        };
        if self.per_head.is_none() {
            return expanded;
        }
        AttentionShape {
            kv_heads: 1,
            key_len: self.spec.common_len(),
            value_len: self.spec.kv_lora_rank,
            ..expanded
        }
    }

    /// Makes c and k_rope from the end of each row of `compressed`, or takes those of an earlier layer.
    fn common(
        &self,
        pass: &Pass,
        compressed: &Matrix,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Matrix {
        let kept = self.shared_kv.map(|place| &mut shared[place]);
        let (rows, len) = (batch.rows.len(), self.spec.common_len());
        let Some(down) = &self.kv_down else {
            let kept = kept.expect("an earlier layer has stored them");
            return pass.matrix_from_rows(rows, len, |row, out| {
                out.copy_from_slice(kept.row(batch.rows.start + row))
            });
        };
        let common = pass.matrix_from_rows(rows, len, |row, out| {
            out.copy_from_slice(&compressed.row(row)[self.query.rows..]);
            let (latent, rope_key) = out.split_at_mut(self.spec.kv_lora_rank);
            down.latent_norm.apply(latent);
            if let Some(norm) = &down.rope_key_norm {
                norm.apply(rope_key);
            }
            if let Some(rope) = &self.rope {
                rope.apply(rope_key, batch.position(row));
            }
        });
        if let Some(kept) = kept {
            kept.update(batch.rows.clone(), |row, out| {
                out.copy_from_slice(common.row(row))
            });
        }
        common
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
                let shape = self.shape(0..self.spec.heads);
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
        let latents = pass.attend(self.shape(group), batch, &source, HeadLayout::Stacked)?;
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
        let shape = self.shape(0..self.spec.heads);
        let query_up = self.query_up.as_ref().map_or(0.0, |up| up.weight.work());
        let expansion = self.spec.expanded_len() * self.spec.kv_lora_rank;
        // A query sees half of the context on average, in `f32`.
        let twice_keys = self
            .spec
            .window
            .map_or(context, |window| context.min(window.saturating_mul(2)));
        let attention = shape.heads * (shape.key_len + shape.value_len) * twice_keys;
        self.query.work()
            + query_up
            + self.kv_down.as_ref().map_or(0.0, |down| down.weight.work())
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
        let compressed = 2 * Operand::row_bytes(self.query.rows + self.spec.common_len());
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
                .max(self.shape(0..heads).thread_bytes(context)),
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
        let kv_down = self.kv_down.as_ref().map(|down| &down.weight);
        let compressed = pass.project(&x, [&self.query].into_iter().chain(kv_down))?; // (rows, query_len + kv_lora_rank + rope_dim)
        let gates = self.gate.as_ref().map(|gate| pass.project(&x, [gate]));
        let gates = gates.transpose()?;

        let mut latent = None; // (rows, query rank)
        let mut expanded_queries = None; // (rows, heads, key_len)
        if let Some(QueryUp { norm, weight }) = &self.query_up {
            let normed = pass.matrix_from_rows(rows, query_len, |row, out| {
                norm.write(&compressed.row(row)[..query_len], out);
            });
            let normed = latent.insert(pass.input(weight, normed, &batch.rows)?);
            expanded_queries = Some(pass.project(normed, [weight])?);
        }
        if let Some(indexer) = &self.indexer {
            let inputs = IndexerInputs {
                x: &x,
                latent: latent.as_ref(),
                keys: None,
            };
            indexer.run(pass, inputs, batch, shared)?;
        }
        drop((x, latent));
        let common = self.common(pass, &compressed, batch, shared);

        let queries = expanded_queries.as_ref().unwrap_or(&compressed);
        let heads = LatentHeads {
            spec: &self.spec,
            rope: self.rope.as_deref(),
            queries,
            common: &common,
            ssmax: self.ssmax.as_ref(),
            mask: self
                .indexer
                .as_ref()
                .and_then(|indexer| indexer.mask(shared, batch, indexer.spec.ratio())),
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
