//! The gated delta net of qwen3next and qwen35.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Site;
use super::binder::Binder;
use super::cost::Cost;
use super::input::Input;
use super::norm::Norm;
use super::pass::{Halt, Pass};
use super::stream::Batch;
use super::weight::Weight;
use crate::kernels::math::{self, Activation};
use crate::kernels::{DeltaRule, DeltaStep, Matrix, Operand, Product, Scratch, vectorized};

pub struct DeltaNet {
    projections: Vec<Weight>,
    /// Where the heads start in the projections' result: all queries, then keys, then values.
    head_columns: Vec<usize>,
    value_heads: Vec<ValueHead>,
    key_heads: usize,
    head_len: usize,
    /// For each step back in time, one weight per channel of those heads.
    taps: Vec<Vec<f32>>,
    norm: Norm,
    output: Weight,
}

struct ValueHead {
    key_head: usize,
    gate_column: usize,
    rate_column: usize,
    time_column: usize,
    time_bias: f32,
    /// The logarithm of the decay over one unit of time.
    log_decay: f32,
}

impl DeltaNet {
    pub fn bind(binder: &mut Binder, in_runs: bool) -> Result<Self> {
        let (keys, width) = (binder.keys, binder.width);
        let (len, tap_count) = (
            keys.size("ssm.state_size", None)?,
            keys.size("ssm.conv_kernel", None)?,
        );
        let (key_heads, heads) = (
            keys.size("ssm.group_count", None)?,
            keys.size("ssm.time_step_rank", None)?,
        );
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} value heads cannot share {key_heads} key heads evenly"
        );
        let (run, channels) = (heads / key_heads, len * (2 * key_heads + heads));

        let is_fused = binder.has_weight("ssm_in");
        let wide: &[(&str, usize)] = match is_fused {
            true => &[("ssm_in", channels + len * heads)],
            false => &[("attn_qkv", channels), ("attn_gate", len * heads)],
        };
        let narrow: &[(&str, usize)] = if in_runs {
            &[("ssm_ba", 2 * heads)]
        } else {
            &[("ssm_beta", heads), ("ssm_alpha", heads)]
        };
        let projections = wide.iter().chain(narrow);
        let projections =
            projections.map(|&(kind, rows)| binder.matrix(kind, Site::Mixer, width, Some(rows)));
        let projections = projections.collect::<Result<_>>()?;

        // `ssm_in` holds for each key head its query, its key, its run of values and their gates.
        let fused = |key_head: usize, part: usize| len * (key_head * (2 + 2 * run) + part);
        let head_column = |head: usize| match head.checked_sub(2 * key_heads) {
            _ if !is_fused => head * len,
            None => fused(head % key_heads, head / key_heads),
            Some(value) => fused(value / run, 2 + value % run),
        };
        let (time_biases, log_decays) = (
            binder.vector("ssm_dt.bias", heads)?,
            binder.vector("ssm_a", heads)?,
        );
        let value_head = |head: usize| {
            let rate_column = channels
                + len * heads
                + if in_runs {
                    head + head / run * run
                } else {
                    head
                };
            ValueHead {
                key_head: if in_runs {
                    head / run
                } else {
                    head % key_heads
                },
                gate_column: if is_fused {
                    fused(head / run, 2 + run + head % run)
                } else {
                    channels + head * len
                },
                rate_column,
                time_column: rate_column + if in_runs { run } else { heads },
                time_bias: time_biases[head],
                log_decay: log_decays[head],
            }
        };
        let stored_taps = binder.vector("ssm_conv1d.weight", tap_count * channels)?;
        let tap = |tap: usize| {
            stored_taps
                .iter()
                .skip(tap)
                .step_by(tap_count)
                .copied()
                .collect()
        };
        Ok(Self {
            projections,
            head_columns: (0..2 * key_heads + heads).map(head_column).collect(),
            value_heads: (0..heads).map(value_head).collect(),
            key_heads,
            head_len: len,
            taps: (0..tap_count).rev().map(tap).collect(),
            norm: binder.norm("ssm_norm", len)?,
            output: binder.matrix("ssm_out", Site::Mixed, len * heads, Some(width))?,
        })
    }

    pub fn cost(&self) -> Cost {
        let Weight {
            width: mixed,
            rows: width,
            ..
        } = self.output;
        let projected = self.projections.iter().map(|weight| weight.rows).sum();
        Cost {
            work: ((projected + mixed) * width + 8 * mixed * self.head_len) as f64,
            wave_bytes: 0,
            batch_bytes: 2 * Matrix::row_bytes(projected) + Operand::row_bytes(mixed.max(width)),
            thread_bytes: Product::thread_bytes(mixed.max(width)),
        }
    }

    pub fn run(&self, pass: &mut Pass, input: Input, batch: &Batch) -> Result<Matrix, Halt> {
        let projected = pass.project(&input, &self.projections)?;
        drop(input);
        let (rows, len, heads) = (batch.rows.len(), self.head_len, self.value_heads.len());
        // Head by head, so that the recurrence reads each one's vectors in order.
        let convolved = Matrix::from_rows(self.head_columns.len() * rows, len, |index, out| {
            let row = index % rows;
            self.convolve(
                &projected,
                row - batch.position(row)..row + 1,
                index / rows,
                out,
            );
        });
        let factors = Matrix::from_rows(rows, 2 * heads, |row, out| {
            for (head, out) in self.value_heads.iter().zip(out.as_chunks_mut().0) {
                let time = projected.row(row)[head.time_column] + head.time_bias;
                let time = if time > 20.0 {
                    time
                } else {
                    time.exp().ln_1p()
                };
                *out = [
                    (head.log_decay * time).exp(),
                    math::sigmoid(projected.row(row)[head.rate_column]),
                ];
            }
        });
        let step = |row: usize, head: usize| {
            let key_head = self.value_heads[head].key_head;
            let [query, key, value] = [
                key_head,
                self.key_heads + key_head,
                2 * self.key_heads + head,
            ]
            .map(|head| convolved.row(head * rows + row));
            DeltaStep {
                query,
                key,
                value,
                decay: factors.row(row)[2 * head],
                rate: factors.row(row)[2 * head + 1],
            }
        };
        let rule = DeltaRule {
            heads,
            head_len: len,
        };
        let mut mixed = rule
            .run(&batch.sequences, step, pass.engine.stop)
            .ok_or(Halt::Stopped)?;
        mixed.update(0..rows, |row, mixed| {
            let mut gate = Scratch::new(len);
            for (head, mixed) in self.value_heads.iter().zip(mixed.chunks_exact_mut(len)) {
                self.norm.apply(mixed);
                gate.copy_from_slice(&projected.row(row)[head.gate_column..][..len]);
                vectorized(
                    #[inline(always)]
                    || {
                        Activation::Silu.apply(&mut gate);
                        math::multiply(mixed, &gate);
                    },
                );
            }
        });
        drop((projected, convolved));
        let mixed = pass.input(Site::Mixed, mixed, &batch.rows);
        pass.project(&mixed, [&self.output])
    }

    /// One head's vector for the last row of `history`.
    fn convolve(&self, projected: &Matrix, history: Range<usize>, head: usize, out: &mut [f32]) {
        let len = self.head_len;
        vectorized(
            #[inline(always)]
            || {
                out.fill(0.0);
                for (row, tap) in history.rev().zip(&self.taps) {
                    let terms = projected.row(row)[self.head_columns[head]..]
                        .iter()
                        .zip(&tap[head * len..]);
                    for (out, (value, weight)) in out.iter_mut().zip(terms) {
                        *out += value * weight;
                    }
                }
                Activation::Silu.apply(out);
                if head < 2 * self.key_heads {
                    let scale = if head < self.key_heads {
                        (len as f32).sqrt().recip()
                    } else {
                        1.0
                    };
                    math::scale(
                        out,
                        scale / math::larger(math::sum_of_squares(out).sqrt(), self.norm.epsilon),
                    );
                }
            },
        );
    }
}
