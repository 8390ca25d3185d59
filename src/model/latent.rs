//! deepseek2's multi-head latent attention, in its three layouts.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Site;
use super::binder::Binder;
use super::cost::Cost;
use super::input::{Input, Run};
use super::norm::Norm;
use super::pass::{Halt, Job, Pass, routes};
use super::rope::{Rope, Temperature};
use super::stream::Batch;
use super::weight::Weight;
use crate::kernels::{self, Finish, HeadLayout, HeadSource, Matrix, Operand, Product, math};

/// Heads that are computed together. Each holds a whole latent vector per token.
const HEAD_GROUP: usize = 16;

pub struct Latent {
    /// Gives the queries, or their compressed form if `query_up` follows.
    query: Weight,
    query_up: Option<(Norm, Weight)>,
    /// Gives the latent vector and then the rotated key, both common to all heads.
    compress: Weight,
    latent_norm: Norm,
    expansion: Expansion,
    output: Weight,
    heads: usize,
    latent_len: usize,
    /// The channels of a key that do not turn, and those that do.
    plain_len: usize,
    rotated_len: usize,
    value_len: usize,
    rope: Arc<Rope>,
    temperature: Temperature,
    scale: f32,
    is_causal: bool,
}

#[expect(clippy::large_enum_variant, reason = "there is one per layer")]
enum Expansion {
    /// `attn_kv_b` makes every head's key and value from the latent vector.
    Joint(Weight),
    /// `attn_k_b` takes queries into the latent space, and `attn_v_b` takes mixed latent vectors out of it.
    /// ik_llama.cpp's files have the joint tensor too, which gets an entry though it is not needed here.
    PerHead {
        key: Weight,
        value: Weight,
        joint: Option<Weight>,
    },
}

impl Latent {
    pub fn bind(binder: &mut Binder, layer: usize) -> Result<Self> {
        let (keys, width) = (binder.keys, binder.width);
        let heads = keys.size_in_layer("attention.head_count", layer, None)?;
        let latent_len = keys.size("attention.kv_lora_rank", None)?;
        let has_key = |key| anyhow::Ok(keys.count(key)?.is_some_and(|len| len > 0));
        let is_new = has_key("attention.key_length_mla")? && has_key("attention.value_length_mla")?;
        let suffix = if is_new { "_mla" } else { "" };
        let key_len = keys.size(&format!("attention.key_length{suffix}"), None)?;
        let value_len = keys.size(&format!("attention.value_length{suffix}"), None)?;
        let rotated_len = keys.size("rope.dimension_count", None)?;
        ensure!(
            rotated_len < key_len,
            "RoPE cannot turn {rotated_len} of a head's {key_len} channels"
        );
        let plain_len = key_len - rotated_len;

        let (query, query_up) = if binder.has_weight("attn_q") {
            (
                binder.matrix("attn_q", Site::Mixer, width, Some(heads * key_len))?,
                None,
            )
        } else {
            let down = binder.matrix("attn_q_a", Site::Mixer, width, None)?;
            let up = binder.matrix(
                "attn_q_b",
                Site::QueryLatent,
                down.rows,
                Some(heads * key_len),
            )?;
            (down, Some((binder.norm("attn_q_a_norm", up.width)?, up)))
        };
        let compress = binder.matrix(
            "attn_kv_a_mqa",
            Site::Mixer,
            width,
            Some(latent_len + rotated_len),
        )?;
        let joint_rows = Some(heads * (plain_len + value_len));
        let joint = (!is_new || binder.has_weight("attn_kv_b"))
            .then(|| binder.matrix("attn_kv_b", Site::KvLatent, latent_len, joint_rows))
            .transpose()?;
        let expansion = match joint {
            Some(joint) if !binder.has_weight("attn_k_b") => Expansion::Joint(joint),
            joint => Expansion::PerHead {
                key: bind_per_head(binder, "attn_k_b", [plain_len, latent_len, heads], is_new)?,
                value: bind_per_head(binder, "attn_v_b", [latent_len, value_len, heads], is_new)?,
                joint,
            },
        };
        Ok(Self {
            query,
            query_up,
            compress,
            latent_norm: binder.norm("attn_kv_a_norm", latent_len)?,
            expansion,
            output: binder.matrix("attn_output", Site::Mixed, heads * value_len, Some(width))?,
            heads,
            latent_len,
            plain_len,
            rotated_len,
            value_len,
            rope: Rope::bind(binder, rotated_len, false)?,
            temperature: Temperature::bind(binder)?,
            scale: binder.ropes.latent_score_factor() / (key_len as f32).sqrt(),
            is_causal: binder.is_causal,
        })
    }

    fn shape(&self, heads: usize) -> kernels::Attention<'_> {
        let (kv_heads, plain_len, value_len) = match self.expansion {
            Expansion::Joint(_) => (heads, self.plain_len, self.value_len),
            Expansion::PerHead { .. } => (1, self.latent_len, self.latent_len),
        };
        let key_len = plain_len + self.rotated_len;
        kernels::Attention {
            heads,
            kv_heads,
            key_len,
            value_len,
            is_causal: self.is_causal,
            window: None,
            score_cap: None,
            sinks: None,
        }
    }

    pub fn cost(&self, context: usize) -> Cost {
        let (
            shape,
            Weight {
                width: mixed,
                rows: width,
                ..
            },
        ) = (self.shape(self.heads), &self.output);
        let expanded = self.heads * (self.plain_len + self.value_len);
        let query_up = self.query_up.as_ref().map_or(0.0, |(_, up)| up.work());
        let within_heads =
            expanded * self.latent_len + self.heads * (shape.key_len + shape.value_len) * context;
        let expansion = match self.expansion {
            Expansion::Joint(_) => Matrix::row_bytes(expanded),
            Expansion::PerHead { .. } => {
                HEAD_GROUP.min(self.heads) * 2 * Operand::row_bytes(self.latent_len)
            }
        };
        let compressed = self.query.rows + self.compress.rows;
        let queries = Matrix::row_bytes(self.heads * (self.plain_len + self.rotated_len));
        Cost {
            work: self.query.work()
                + query_up
                + self.compress.work()
                + self.output.work()
                + within_heads as f64,
            wave_bytes: 0,
            batch_bytes: 2 * Operand::row_bytes(compressed)
                + queries
                + expansion
                + Operand::row_bytes(*mixed.max(width)),
            thread_bytes: Product::thread_bytes(*mixed.max(width)).max(shape.thread_bytes(context)),
        }
    }

    pub fn run(&self, pass: &mut Pass, input: Input, batch: &Batch) -> Result<Matrix, Halt> {
        let all = 0..batch.rows.len();
        let compressed = pass.project(&input, [&self.query, &self.compress])?;
        drop(input);
        let mut expanded_queries = None;
        if let Some((norm, up)) = &self.query_up {
            let input = pass.input(
                Site::QueryLatent,
                norm.of_rows(&compressed, all.clone(), 0),
                &batch.rows,
            );
            expanded_queries = Some(pass.project(&input, [up])?);
        }
        let common = Matrix::from_rows(all.len(), self.compress.rows, |row, out| {
            out.copy_from_slice(&compressed.row(row)[self.query.rows..]);
            self.latent_norm.apply(&mut out[..self.latent_len]);
            self.rope
                .apply(&mut out[self.latent_len..], batch.position(row));
        });
        let latent_input = |pass: &mut Pass| {
            let copy =
                |row, out: &mut [f32]| out.copy_from_slice(&common.row(row)[..self.latent_len]);
            pass.input(
                Site::KvLatent,
                Matrix::from_rows(all.len(), self.latent_len, copy),
                &batch.rows,
            )
        };
        let heads = Heads {
            latent: self,
            queries: expanded_queries.as_ref().unwrap_or(&compressed),
            common: &common,
        };

        let mixed = match &self.expansion {
            Expansion::Joint(joint) => {
                let input = latent_input(pass);
                let source = Expanded {
                    heads,
                    keys_and_values: &pass.project(&input, [joint])?,
                };
                pass.attend(
                    self.shape(self.heads),
                    batch,
                    &source,
                    HeadLayout::SideBySide,
                )?
            }
            Expansion::PerHead { key, value, joint } => {
                if let Some(joint) = joint {
                    let input = latent_input(pass);
                    pass.skip(&input, joint)?;
                }
                let mut mixed = Matrix::new(all.len(), self.output.width);
                for first in (0..self.heads).step_by(HEAD_GROUP) {
                    let group = first..self.heads.min(first + HEAD_GROUP);
                    self.run_group(pass, heads, group, batch, [key, value], &mut mixed)?;
                }
                mixed
            }
        };
        drop(expanded_queries);
        let mixed = pass.input(Site::Mixed, mixed, &batch.rows);
        pass.project(&mixed, [&self.output])
    }

    fn run_group(
        &self,
        pass: &mut Pass,
        heads: Heads,
        group: Range<usize>,
        batch: &Batch,
        [key, value]: [&Weight; 2],
        mixed: &mut Matrix,
    ) -> Result<(), Halt> {
        let rows = batch.rows.len();
        let run = |(index, matrix)| Run {
            matrix,
            rows: index * rows..(index + 1) * rows,
        };
        let runs: Vec<_> = group.clone().enumerate().map(run).collect();
        let origins: Vec<_> = group
            .clone()
            .flat_map(|_| batch.rows.clone())
            .map(|row| row as u32)
            .collect();

        let plain = Matrix::from_rows(origins.len(), self.plain_len, |row, out| {
            out.copy_from_slice(
                &heads.query(row % rows, group.start + row / rows)[..self.plain_len],
            );
        });
        let plain = pass.stacked_input(Site::Heads, plain, runs.clone(), origins.clone());
        let job = |Run { matrix, rows }: &Run| Job {
            weight: key,
            up: None,
            matrix: *matrix,
            routes: routes(rows.clone(), rows.start),
            column: 0,
        };
        let mut queries = Matrix::new(origins.len(), self.latent_len);
        pass.multiply(
            &plain,
            &runs.iter().map(job).collect::<Vec<_>>(),
            Finish::Store,
            &mut queries,
        )?;

        let source = Absorbed {
            heads,
            queries: &queries,
            first_head: group.start,
        };
        let latents = pass.attend(self.shape(group.len()), batch, &source, HeadLayout::Stacked)?;
        drop((plain, queries));
        let job = |Run { matrix, rows }: &Run| {
            let (routes, column) = (routes(rows.clone(), 0), matrix * self.value_len);
            Job {
                weight: value,
                up: None,
                matrix: *matrix,
                routes,
                column,
            }
        };
        let jobs: Vec<_> = runs.iter().map(job).collect();
        let latents = pass.stacked_input(Site::Heads, latents, runs, origins);
        pass.multiply(&latents, &jobs, Finish::Store, mixed)
    }
}

/// ik_llama.cpp stores all heads' rows as one matrix.
fn bind_per_head(
    binder: &mut Binder,
    kind: &str,
    [width, rows, heads]: [usize; 3],
    is_stacked: bool,
) -> Result<Weight> {
    if is_stacked {
        return binder.stack(kind, Site::Heads, width, Some(rows), heads);
    }
    let flat = binder.factor(kind, width, Some(rows * heads), 1)?;
    Ok(binder.record(
        Weight {
            rows,
            matrix_rows: rows,
            matrices: heads,
            ..flat
        },
        Site::Heads,
    ))
}

#[derive(Clone, Copy)]
struct Heads<'a> {
    latent: &'a Latent,
    queries: &'a Matrix,
    /// The normed latent vector, then the rotated key.
    common: &'a Matrix,
}

impl Heads<'_> {
    fn query(&self, row: usize, head: usize) -> &[f32] {
        let len = self.latent.plain_len + self.latent.rotated_len;
        &self.queries.row(row)[head * len..][..len]
    }

    /// Joins `plain` to the head's rotated channels.
    fn write_query(
        &self,
        plain: &[f32],
        row: usize,
        position: usize,
        head: usize,
        out: &mut [f32],
    ) {
        let Latent {
            plain_len,
            rope,
            scale,
            temperature,
            ..
        } = self.latent;
        let (front, rotated) = out.split_at_mut(plain.len());
        front.copy_from_slice(plain);
        rotated.copy_from_slice(&self.query(row, head)[*plain_len..]);
        rope.apply(rotated, position);
        math::scale(out, scale * temperature.factor(position));
    }
}

struct Expanded<'a> {
    heads: Heads<'a>,
    keys_and_values: &'a Matrix,
}

impl Expanded<'_> {
    fn key_and_value(&self, row: usize, head: usize) -> (&[f32], &[f32]) {
        let Latent {
            plain_len,
            value_len,
            ..
        } = *self.heads.latent;
        self.keys_and_values.row(row)[head * (plain_len + value_len)..][..plain_len + value_len]
            .split_at(plain_len)
    }
}

impl HeadSource for Expanded<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let plain = &self.heads.query(row, head)[..self.heads.latent.plain_len];
        self.heads.write_query(plain, row, position, head, out);
    }

    fn key(&self, row: usize, _: usize, head: usize, out: &mut [f32]) {
        let (plain, rotated) = out.split_at_mut(self.heads.latent.plain_len);
        plain.copy_from_slice(self.key_and_value(row, head).0);
        rotated.copy_from_slice(&self.heads.common.row(row)[self.heads.latent.latent_len..]);
    }

    fn value(&self, row: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(self.key_and_value(row, head).1);
    }
}

struct Absorbed<'a> {
    heads: Heads<'a>,
    /// The group's queries in the latent space, head by head.
    queries: &'a Matrix,
    first_head: usize,
}

impl HeadSource for Absorbed<'_> {
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]) {
        let plain = self.queries.row(head * self.heads.common.rows() + row);
        self.heads
            .write_query(plain, row, position, self.first_head + head, out);
    }

    fn key(&self, row: usize, _: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(self.heads.common.row(row));
    }

    fn value(&self, row: usize, _: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.heads.common.row(row)[..out.len()]);
    }
}
