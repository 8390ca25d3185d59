//! Grouped-query attention, with the variations that architectures make on it.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::architectures::{Extra, MixerKind, Positions, QkNorm, ScoreScale, Windows};
use super::binder::Binder;
use super::cost::Cost;
use super::input::Input;
use super::norm::Norm;
use super::pass::{Halt, Pass};
use super::rope::{Rope, Temperature};
use super::stream::Batch;
use super::weight::Weight;
use super::{Site, Unused};
use crate::kernels::{self, HeadLayout, HeadSource, Matrix, Operand, Product, math, vectorized};

pub struct Attention {
    /// Their results side by side are the queries, the keys and the values.
    projections: Vec<Weight>,
    output: Weight,
    heads: usize,
    kv_heads: usize,
    head_len: usize,
    /// Whether each query is followed by a gate on its head's result.
    gated: bool,
    key_column: usize,
    value_column: usize,
    /// For queries and keys.
    norms: Option<[Norm; 2]>,
    norms_span_heads: bool,
    /// The epsilon of a norm on each value head.
    value_norm: Option<f32>,
    rope: Option<Arc<Rope>>,
    temperature: Temperature,
    scale: f32,
    is_causal: bool,
    window: Option<usize>,
    score_cap: Option<f32>,
    sinks: Option<Vec<f32>>,
    pub sharing: Sharing,
}

/// gemma4's last layers reuse the keys and values of an earlier one. The index is into the stream's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    None,
    Keeps(usize),
    Reuses(usize),
}

fn window(binder: &Binder, layer: usize) -> Result<Option<usize>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let Windows::Periodic {
        period,
        default_len,
        ..
    } = binder.architecture.windows
    else {
        return Ok(None);
    };
    let is_windowed = match binder.keys.flag_in_layer(PATTERN, layer)? {
        Some(is_windowed) => is_windowed,
        None => !(layer + 1).is_multiple_of(binder.keys.count(PATTERN)?.unwrap_or(period)),
    };
    let len = binder
        .keys
        .tokens("attention.sliding_window")?
        .unwrap_or(default_len);
    Ok((is_windowed && len > 0).then_some(len))
}

fn sharing(binder: &Binder, layer: usize, windowed: bool) -> Result<Sharing> {
    const KEY: &str = "attention.shared_kv_layers";
    let reusing = binder
        .keys
        .count(KEY)?
        .filter(|_| binder.architecture.has(Extra::Gemma4))
        .unwrap_or(0);
    if reusing == 0 {
        return Ok(Sharing::None);
    }
    ensure!(
        reusing + 2 <= binder.layers,
        "key {} leaves too few layers to share from",
        binder.keys.full(KEY)
    );
    Ok(match layer.checked_sub(binder.layers - reusing - 2) {
        None => Sharing::None,
        Some(index @ (0 | 1)) => Sharing::Keeps(index),
        Some(_) => Sharing::Reuses(usize::from(!windowed)),
    })
}

impl Attention {
    pub fn bind(binder: &mut Binder, layer: usize) -> Result<Self> {
        let (keys, architecture, width) = (binder.keys, binder.architecture, binder.width);
        let is_gemma4 = architecture.has(Extra::Gemma4);
        let window = window(binder, layer)?;
        let heads = keys.size_in_layer("attention.head_count", layer, None)?;
        let kv_heads = keys.size_in_layer("attention.head_count_kv", layer, Some(heads))?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} heads cannot share {kv_heads} KV heads evenly"
        );
        let mut head_len = keys.size("attention.key_length", Some(width / heads))?;
        let mut rotated = keys.count("rope.dimension_count")?;
        if is_gemma4 && window.is_some() {
            head_len = keys.size("attention.key_length_swa", None)?;
            rotated = keys.count("rope.dimension_count_swa")?.or(rotated);
        }
        let rotated = rotated.unwrap_or(head_len);
        if window.is_some() {
            // llama.cpp reads these for every architecture, but only gemma4 gives them a meaning by layer.
            keys.check_agrees("attention.key_length_swa", head_len)?;
            keys.check_agrees("rope.dimension_count_swa", rotated)?;
        }

        let gated = matches!(architecture.mixer, MixerKind::Hybrid { .. });
        let (query_len, kv_len) = (
            heads * head_len * (1 + usize::from(gated)),
            kv_heads * head_len,
        );
        let sharing = sharing(binder, layer, window.is_some())?;
        let reuses = matches!(sharing, Sharing::Reuses(_));
        let values_are_keys = is_gemma4 && !binder.has_weight("attn_v");
        let is_fused = binder.has_weight("attn_qkv") || architecture.biased.contains(&"attn_qkv");
        let parts: &[(&str, usize)] = match (reuses, is_fused, values_are_keys) {
            (true, ..) => &[("attn_q", query_len)],
            (_, true, _) => &[("attn_qkv", query_len + 2 * kv_len)],
            (.., true) => &[("attn_q", query_len), ("attn_k", kv_len)],
            _ => &[
                ("attn_q", query_len),
                ("attn_k", kv_len),
                ("attn_v", kv_len),
            ],
        };
        let projections = parts
            .iter()
            .map(|&(kind, rows)| binder.matrix(kind, Site::Mixer, width, Some(rows)));
        let projections = projections.collect::<Result<_>>()?;
        let output = binder.matrix("attn_output", Site::Mixed, heads * head_len, Some(width))?;

        let norm_lens = match architecture.qk_norm {
            QkNorm::None => None,
            QkNorm::PerHeadIfPresent if !binder.has_weight("attn_q_norm") => None,
            QkNorm::PerHead | QkNorm::PerHeadIfPresent => Some([head_len; 2]),
            QkNorm::AcrossHeads => Some([query_len, kv_len]),
        };
        let key_norm = if reuses { "attn_q_norm" } else { "attn_k_norm" };
        let norms = norm_lens.map(|[query, key]| {
            anyhow::Ok([
                binder.norm("attn_q_norm", query)?,
                binder.norm(key_norm, key)?,
            ])
        });
        if reuses {
            ["attn_k", "attn_v", "attn_k_norm"]
                .iter()
                .for_each(|kind| binder.leave(kind, Unused::SharedKv));
        }

        let is_granite = architecture.has(Extra::GraniteScales);
        let rope_is_off = is_granite && keys.flag("rope.scaling.finetuned")? == Some(false);
        let rotates = architecture.positions != Positions::Learned && !rope_is_off;
        ensure!(
            !rotates || rotated <= head_len,
            "RoPE cannot turn {rotated} of a head's {head_len} channels"
        );
        let scale = match architecture.score_scale {
            ScoreScale::One => 1.0,
            ScoreScale::WidthPerHeadAt(layers) if layers == binder.layers => {
                (heads as f32 / width as f32).sqrt()
            }
            _ => (head_len as f32).sqrt().recip(),
        };
        let stored_cap = keys.number("attn_logit_softcapping")?;
        let sinks = architecture
            .has(Extra::Sinks)
            .then(|| binder.vector("attn_sinks.weight", heads));
        Ok(Self {
            projections,
            output,
            heads,
            kv_heads,
            head_len,
            gated,
            key_column: query_len,
            value_column: query_len
                + if values_are_keys && !is_fused {
                    0
                } else {
                    kv_len
                },
            norms: norms.transpose()?,
            norms_span_heads: architecture.qk_norm == QkNorm::AcrossHeads,
            value_norm: is_gemma4.then_some(binder.epsilon),
            rope: rotates
                .then(|| Rope::bind(binder, rotated, window.is_some()))
                .transpose()?,
            temperature: Temperature::bind(binder)?,
            scale: keys
                .nonzero("attention.scale")?
                .filter(|_| is_granite)
                .unwrap_or(scale),
            is_causal: binder.is_causal,
            window,
            score_cap: architecture
                .score_cap
                .map(|default| stored_cap.unwrap_or(default))
                .filter(|&cap| cap > 0.0),
            sinks: sinks.transpose()?,
            sharing,
        })
    }

    /// The width of a row of keys and values in the stream.
    pub fn shared_width(&self) -> usize {
        2 * self.kv_heads * self.head_len
    }

    fn shape(&self) -> kernels::Attention<'_> {
        let Self {
            heads,
            kv_heads,
            head_len,
            is_causal,
            window,
            score_cap,
            ..
        } = *self;
        let sinks = self.sinks.as_deref();
        kernels::Attention {
            heads,
            kv_heads,
            key_len: head_len,
            value_len: head_len,
            is_causal,
            window,
            score_cap,
            sinks,
        }
    }

    pub fn cost(&self, context: usize) -> Cost {
        let Weight {
            width: mixed,
            rows: width,
            ..
        } = self.output;
        let keys_ahead = if self.is_causal { 0 } else { context / 2 };
        let keys_seen = self.window.unwrap_or(context).min(context / 2) + keys_ahead;
        let projected = self.projections.iter().map(|weight| weight.rows).sum();
        Cost {
            work: ((projected + mixed) * width + 4 * mixed * keys_seen) as f64,
            wave_bytes: 0,
            batch_bytes: Matrix::row_bytes(projected)
                + Operand::row_bytes(width.max(mixed))
                + Matrix::row_bytes(width),
            thread_bytes: Product::thread_bytes(width.max(mixed))
                .max(self.shape().thread_bytes(context)),
        }
    }

    pub fn run(
        &self,
        pass: &mut Pass,
        input: Input,
        batch: &Batch,
        shared: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let mut projected = pass.project(&input, &self.projections)?;
        drop(input);
        if let Some([query_norm, key_norm]) = self.norms.as_ref().filter(|_| self.norms_span_heads)
        {
            projected.update(0..batch.rows.len(), |_, row| {
                query_norm.apply(&mut row[..self.key_column]);
                key_norm.apply(&mut row[self.key_column..self.value_column]);
            });
        }
        let mut heads = Heads {
            attention: self,
            projected: &projected,
            shared: None,
        };
        if let Sharing::Keeps(index) = self.sharing {
            shared[index].update(batch.rows.clone(), |row, kept| {
                for (head, pair) in kept.chunks_exact_mut(2 * self.head_len).enumerate() {
                    heads.key(row, batch.position(row), head, &mut pair[..self.head_len]);
                    heads.value(row, head, &mut pair[self.head_len..]);
                }
            });
        }
        if let Sharing::Keeps(index) | Sharing::Reuses(index) = self.sharing {
            heads.shared = Some((&shared[index], batch.rows.start));
        }
        let mut mixed = pass.attend(self.shape(), batch, &heads, HeadLayout::SideBySide)?;
        if self.gated {
            mixed.update(0..batch.rows.len(), |row, mixed| {
                self.apply_gates(projected.row(row), mixed)
            });
        }
        drop(projected);
        let mixed = pass.input(Site::Mixed, mixed, &batch.rows);
        pass.project(&mixed, [&self.output])
    }

    fn apply_gates(&self, projected: &[f32], mixed: &mut [f32]) {
        for (mixed, query) in mixed
            .chunks_exact_mut(self.head_len)
            .zip(projected.chunks_exact(2 * self.head_len))
        {
            vectorized(
                #[inline(always)]
                || {
                    for (value, &gate) in mixed.iter_mut().zip(&query[self.head_len..]) {
                        *value *= math::sigmoid(gate);
                    }
                },
            );
        }
    }
}

struct Heads<'a> {
    attention: &'a Attention,
    projected: &'a Matrix,
    /// Finished keys and values, and the batch's first row in them.
    shared: Option<(&'a Matrix, usize)>,
}

impl Heads<'_> {
    fn read(&self, row: usize, column: usize, norm: usize, position: usize, out: &mut [f32]) {
        let Attention {
            norms,
            norms_span_heads,
            rope,
            ..
        } = self.attention;
        out.copy_from_slice(&self.projected.row(row)[column..][..out.len()]);
        if let Some(norms) = norms.as_ref().filter(|_| !norms_span_heads) {
            norms[norm].apply(out);
        }
        if let Some(rope) = rope {
            rope.apply(out, position);
        }
    }
}

impl HeadSource for Heads<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let Attention {
            gated,
            scale,
            temperature,
            ..
        } = *self.attention;
        self.read(
            row,
            head * out.len() * (1 + usize::from(gated)),
            0,
            position,
            out,
        );
        math::scale(out, scale * temperature.factor(position));
    }

    fn key(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        match self.shared {
            Some((kept, first)) => {
                out.copy_from_slice(&kept.row(first + row)[2 * head * out.len()..][..out.len()])
            }
            None => self.read(
                row,
                self.attention.key_column + head * out.len(),
                1,
                position,
                out,
            ),
        }
    }

    fn value(&self, row: usize, head: usize, out: &mut [f32]) {
        if let Some((kept, first)) = self.shared {
            return out.copy_from_slice(
                &kept.row(first + row)[(2 * head + 1) * out.len()..][..out.len()],
            );
        }
        out.copy_from_slice(
            &self.projected.row(row)[self.attention.value_column + head * out.len()..][..out.len()],
        );
        if let Some(epsilon) = self.attention.value_norm {
            math::scale(out, math::inverse_rms(out, epsilon));
        }
    }
}
