//! Grouped-query attention, in which several heads share one head of keys and values.
//!
//! ```text
//! q = rope(norm(attn_q · x))    k = rope(norm(attn_k · x))    v = attn_v · x
//! y = attn_output · [softmax(scale · q · kᵀ − slope · distance) · v ⊙ gate, for each head]
//! ```
//!
//! The norms, RoPE, ALiBi's slopes and the gate are each optional.

mod heads;

use anyhow::{Result, ensure};

use self::heads::{HeadSteps, ProjectedHeads, SharedKv};
use super::gate::{gate, gate_heads};
use super::indexer::{Indexer, IndexerInputs};
use super::{Mixer, bind_sharing};
use crate::kernels::{AttentionShape, HeadLayout, Matrix, Operand, Product, math};
use crate::model::spec::{AttentionGate, AttentionSpec, Choice, KvSharing, Projections};
use crate::model::{Batch, Binder, Footprint, Halt, Normed, Pass, Shape, Site, Weight};

pub struct Attention {
    spec: AttentionSpec,
    /// The matrices whose outputs, side by side, are the queries, keys, values and gates.
    projections: Vec<Weight>,
    output: Weight, // (width, heads · value_len)
    steps: HeadSteps,
    slopes: Option<Vec<f32>>, // (heads)
    sinks: Option<Vec<f32>>,  // (heads)
    indexer: Option<Indexer>,
    /// The place in `Stream::shared` of keys and values that layers share.
    shared_kv: Option<usize>,
}

impl Attention {
    pub fn bind(binder: &mut Binder, spec: &AttentionSpec) -> Result<Self> {
        let (heads, kv_heads) = (spec.heads, spec.kv_heads);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} heads cannot share {kv_heads} KV heads evenly"
        );
        let mut projections = bind_projections(binder, spec)?;
        projections.extend(bind_gate(binder, spec)?);
        let indexer = bind_indexer(binder, spec)?;
        let kv_len = spec.keys_len() + spec.values_len();
        let mut attention = Self {
            spec: spec.clone(),
            projections,
            output: binder.out_projection("attn_output", spec.mixed_len())?,
            steps: HeadSteps::bind(binder, spec)?,
            slopes: spec
                .alibi_max_bias
                .map(|max_bias| alibi_slopes(heads, max_bias)),
            sinks: None,
            indexer,
            shared_kv: bind_sharing(
                binder,
                spec.kv_sharing,
                kv_len,
                &["attn_k", "attn_v", "attn_k_norm"],
            )?,
        };
        if spec.has_sinks {
            attention.sinks = Some(binder.vector("attn_sinks.weight", heads)?);
        }
        Ok(attention)
    }

    fn shape(&self) -> AttentionShape<'_> {
        let spec = &self.spec;
        AttentionShape {
            heads: spec.heads,
            kv_heads: spec.kv_heads,
            key_len: spec.head_dim,
            value_len: spec.value_len(),
            is_causal: spec.is_causal,
            window: spec.window,
            score_cap: spec.score_cap,
            piece_len: spec.chunk_size,
            slopes: self.slopes.as_deref(),
            sinks: self.sinks.as_deref(),
        }
    }

    fn projected_len(&self) -> usize {
        self.projections.iter().map(|weight| weight.rows).sum()
    }
}

/// With n the largest power of two up to `heads`, head i < n has the slope 2^(−max_bias · (i + 1) / n), and head n + i
/// has 2^(−max_bias · (i + ½) / n).
fn alibi_slopes(heads: usize, max_bias: f32) -> Vec<f32> {
    let n = 1_usize << heads.ilog2();
    let slope = |head: usize| {
        let steps = match head.checked_sub(n) {
            None => head as f32 + 1.0,
            Some(further) => further as f32 + 0.5,
        };
        (-max_bias * steps / n as f32).exp2()
    };
    (0..heads).map(slope).collect()
}

fn bind_projections(binder: &mut Binder, spec: &AttentionSpec) -> Result<Vec<Weight>> {
    let queries = spec.queries_len();
    let keys = spec.keys_len();
    let values = spec.values_len();
    let tensors: &[(&str, usize)] = match spec.projections {
        _ if spec.reuses_kv() => &[("attn_q", queries)],
        Projections::Separate => &[("attn_q", queries), ("attn_k", keys), ("attn_v", values)],
        Projections::Fused => &[("attn_qkv", queries + keys + values)],
        Projections::KeysAsValues => &[("attn_q", queries), ("attn_k", keys)],
    };
    let bind = |&(kind, rows): &(&str, usize)| binder.in_projection(kind, rows);
    tensors.iter().map(bind).collect()
}

impl Mixer for Attention {
    fn output(&self) -> Option<&Weight> {
        Some(&self.output)
    }

    fn work(&self, context: usize) -> f64 {
        let (mixed_len, width) = (self.output.width, self.output.rows);
        let keys_behind = self.spec.window.unwrap_or(context).min(context / 2);
        let keys_ahead = if self.spec.is_causal { 0 } else { context / 2 };
        let products = (self.projected_len() + mixed_len) * width;
        // Both q · k and the weighted sum of values are in `f32`, and so count twice.
        let per_key = self.spec.heads * self.spec.head_dim + mixed_len;
        let indexer = self
            .indexer
            .as_ref()
            .map_or(0.0, |indexer| indexer.work(context));
        (products + 2 * per_key * (keys_behind + keys_ahead)) as f64 + indexer
    }

    fn footprint(&self, context: usize) -> Footprint {
        let (mixed_len, width) = (self.output.width, self.output.rows);
        let widest_input = width.max(mixed_len);
        Footprint {
            per_wave_row: 0,
            per_batch_row: Matrix::<f32>::row_bytes(self.projected_len())
                + self.indexer.as_ref().map_or(0, Indexer::row_bytes)
                + Operand::row_bytes(widest_input)
                + Matrix::<f32>::row_bytes(width),
            per_thread: Product::thread_bytes(widest_input).max(self.shape().thread_bytes(context)),
        }
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let rows = 0..batch.rows.len();
        let x = x.input(pass, &self.projections[0], &batch.rows)?;
        let mut projected = pass.project(&x, &self.projections)?; // (rows, queries + keys + values + gates)
        if let Some(indexer) = &self.indexer {
            let inputs = IndexerInputs {
                x: &x,
                latent: None,
                keys: None,
            };
            indexer.run(pass, inputs, batch, shared)?;
        }
        drop(x);
        self.steps.prepare(&self.spec, &mut projected);

        let mut heads = ProjectedHeads {
            spec: &self.spec,
            steps: &self.steps,
            projected: &projected,
            kept: None,
            mask: None,
        };
        if let Some(index) = self.shared_kv {
            if !self.spec.reuses_kv() {
                heads.keep(batch, &mut shared[index]);
            }
            heads.kept = Some(SharedKv {
                matrix: &shared[index],
                first_row: batch.rows.start,
            });
        }
        if let Some(indexer) = &self.indexer {
            heads.mask = indexer.mask(shared, batch, indexer.spec.ratio());
        }
        let mut mixed = pass.attend(self.shape(), batch, &heads, HeadLayout::SideBySide)?; // (rows, heads · value_len)
        if let Some(gate) = self.spec.gate {
            mixed.update(rows, |row, mixed| {
                apply_gate(&self.spec, gate, projected.row(row), mixed)
            });
        }
        drop(projected);

        let mixed = pass.input(&self.output, mixed, &batch.rows)?;
        pass.project(&mixed, [&self.output])
    }
}

/// The columns of a projected row: queries, keys, values, and then the gates of `attn_gate`.
impl AttentionSpec {
    fn value_len(&self) -> usize {
        self.value_len.unwrap_or(self.head_dim)
    }

    /// Counts the channels of one head's query, with its gate if that follows it.
    fn query_stride(&self) -> usize {
        if self.gate == Some(AttentionGate::AfterQuery) {
            2 * self.head_dim
        } else {
            self.head_dim
        }
    }

    fn queries_len(&self) -> usize {
        self.heads * self.query_stride()
    }

    fn keys_len(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    fn values_len(&self) -> usize {
        self.kv_heads * self.value_len()
    }

    /// Counts the output channels of all heads.
    fn mixed_len(&self) -> usize {
        self.heads * self.value_len()
    }

    fn first_value_column(&self) -> usize {
        match self.projections {
            Projections::KeysAsValues => self.queries_len(),
            Projections::Separate | Projections::Fused => self.queries_len() + self.keys_len(),
        }
    }

    fn first_gate_column(&self) -> usize {
        if self.reuses_kv() {
            self.queries_len()
        } else {
            self.first_value_column() + self.values_len()
        }
    }

    fn has_mask_per_head(&self) -> bool {
        self.indexer
            .as_ref()
            .is_some_and(|indexer| matches!(indexer.choice, Choice::BlocksPerHead(_)))
    }

    fn reuses_kv(&self) -> bool {
        matches!(self.kv_sharing, KvSharing::Reuses(_))
    }
}

/// Binds `attn_gate`, if the gate has a matrix of its own.
fn bind_gate(binder: &mut Binder, spec: &AttentionSpec) -> Result<Option<Weight>> {
    if matches!(spec.gate, None | Some(AttentionGate::AfterQuery)) {
        return Ok(None);
    }
    let shape = Shape::with_any_rows(binder.width);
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

/// Gates one token's `mixed`, of shape (heads, value_len), by its projected row.
fn apply_gate(spec: &AttentionSpec, kind: AttentionGate, projected: &[f32], mixed: &mut [f32]) {
    let gates = &projected[spec.first_gate_column()..];
    match kind {
        AttentionGate::Sigmoid => gate_heads(mixed, gates, math::sigmoid),
        AttentionGate::Softplus => gate_heads(mixed, gates, math::softplus),
        AttentionGate::AfterQuery => {
            let queries = projected.chunks_exact(spec.query_stride());
            for (head, query) in mixed.chunks_exact_mut(spec.value_len()).zip(queries) {
                gate(head, &query[spec.head_dim..], math::sigmoid);
            }
        }
    }
}

fn bind_indexer(binder: &mut Binder, spec: &AttentionSpec) -> Result<Option<Indexer>> {
    let Some(indexer) = &spec.indexer else {
        return Ok(None);
    };
    ensure!(
        !spec.has_mask_per_head() || indexer.heads == spec.kv_heads,
        "its indexer has {} heads, and not one for each of the {} KV heads",
        indexer.heads,
        spec.kv_heads
    );
    Indexer::bind(binder, indexer, None).map(Some)
}
