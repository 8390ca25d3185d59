//! Gated DeltaNet, a linear attention in which each value head keeps a state S of (head_dim, head_dim).
//!
//! ```text
//! [q, k, v] = silu(conv(attn_qkv · x))     with q and k L2-normalized, and q scaled by 1 / √head_dim
//! beta  = sigmoid(ssm_beta · x)
//! decay = exp(ssm_a · softplus(ssm_alpha · x + dt_bias))
//! S ← decay · S + beta · k · (v − decay · Sᵀ · k)ᵀ
//! y = ssm_out · [norm(Sᵀ · q) ⊙ silu(z), for each head]      with z = attn_gate · x
//! ```
//!
//! conv is a short causal convolution of each channel over the tokens. Some models have sigmoid(z) for silu(z).

use anyhow::{Result, ensure};

use super::Mixer;
use super::convolution::{Convolution, History};
use super::gate::{GateOrder, GatedNorm};
use crate::kernels::{DeltaRule, DeltaStep, Matrix, math, vectorized};
use crate::model::spec::{DeltaNetSpec, HeadOrder};
use crate::model::{Batch, Binder, Footprint, Halt, Normed, Pass, Weight};

pub struct DeltaNet {
    spec: DeltaNetSpec,
    projections: Vec<Weight>,
    /// The first column of each q, k and v in a projected row: all q, then all k, then all v.
    conv_columns: Vec<usize>,
    convolution: Convolution,
    value_heads: Vec<ValueHead>,
    norm: GatedNorm,
    output: Weight, // (width, value_heads · head_dim)
}

/// One value head's key head, its columns in a projected row, and its decay parameters.
struct ValueHead {
    key_head: usize,
    z_column: usize,
    beta_column: usize,
    dt_column: usize,
    dt_bias: f32,
    /// The log decay per unit of dt.
    a: f32,
}

/// The columns of a projected row, which depend on the file's layout.
struct DeltaColumns<'a> {
    spec: &'a DeltaNetSpec,
    /// Whether the file has the old fused `ssm_in`, in which each key head's q, k, v and z lie together.
    is_grouped: bool,
}

impl DeltaNetSpec {
    /// Counts the value heads that share one key head.
    fn group_len(&self) -> usize {
        self.value_heads / self.key_heads
    }

    fn conv_vectors(&self) -> usize {
        2 * self.key_heads + self.value_heads
    }
}

impl DeltaColumns<'_> {
    fn in_group(&self, key_head: usize, vector: usize) -> usize {
        let group_vectors = 2 + 2 * self.spec.group_len();
        (key_head * group_vectors + vector) * self.spec.head_dim
    }

    fn of_conv_vector(&self, vector: usize) -> usize {
        let (key_heads, head_dim) = (self.spec.key_heads, self.spec.head_dim);
        if !self.is_grouped {
            return vector * head_dim;
        }
        match vector.checked_sub(2 * key_heads) {
            None => self.in_group(vector % key_heads, vector / key_heads),
            Some(head) => self.in_group(
                head / self.spec.group_len(),
                2 + head % self.spec.group_len(),
            ),
        }
    }

    fn value_head(&self, head: usize, dt_bias: f32, a: f32) -> ValueHead {
        let DeltaNetSpec {
            key_heads,
            value_heads,
            head_dim,
            ..
        } = *self.spec;
        let group_len = self.spec.group_len();
        let z_column = if self.is_grouped {
            self.in_group(head / group_len, 2 + group_len + head % group_len)
        } else {
            (self.spec.conv_vectors() + head) * head_dim
        };
        // Beta and dt follow all q, k, v and z.
        let first_scalar = (self.spec.conv_vectors() + value_heads) * head_dim;
        let (key_head, beta_column, dt_offset) = match self.spec.head_order {
            // Each key head has the betas of its value heads, and then their dts.
            HeadOrder::Grouped => {
                let key_head = head / group_len;
                (
                    key_head,
                    first_scalar + key_head * group_len + head,
                    group_len,
                )
            }
            HeadOrder::Tiled => (head % key_heads, first_scalar + head, value_heads),
        };
        ValueHead {
            key_head,
            z_column,
            beta_column,
            dt_column: beta_column + dt_offset,
            dt_bias,
            a,
        }
    }
}

impl DeltaNet {
    pub fn bind(binder: &mut Binder, spec: &DeltaNetSpec) -> Result<Self> {
        let DeltaNetSpec {
            key_heads,
            value_heads,
            head_dim,
            conv_kernel,
            ..
        } = *spec;
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "{value_heads} value heads cannot share {key_heads} key heads evenly"
        );
        let columns = DeltaColumns {
            spec,
            is_grouped: binder.has_weight("ssm_in"),
        };
        let projections = bind_projections(binder, &columns)?;

        let dt_biases = binder.vector("ssm_dt.bias", value_heads)?;
        let a = binder.vector("ssm_a", value_heads)?;
        let value_head = |head: usize| columns.value_head(head, dt_biases[head], a[head]);
        let conv_channels = spec.conv_vectors() * head_dim;
        let order = if spec.has_sigmoid_gate {
            GateOrder::NormThenSigmoid
        } else {
            GateOrder::NormThenSilu
        };
        Ok(Self {
            spec: spec.clone(),
            projections,
            conv_columns: (0..spec.conv_vectors())
                .map(|vector| columns.of_conv_vector(vector))
                .collect(),
            convolution: Convolution::bind(binder, "ssm_conv1d", conv_channels, conv_kernel)?,
            value_heads: (0..value_heads).map(value_head).collect(),
            norm: GatedNorm::bind(binder, Some(spec.norm), head_dim, order)?,
            output: binder.out_projection("ssm_out", value_heads * head_dim)?,
        })
    }

    fn projected_len(&self) -> usize {
        self.projections.iter().map(|weight| weight.rows).sum()
    }

    /// Computes one q, k or v of a token.
    fn convolve(&self, history: &History, vector: usize, out: &mut [f32]) {
        let DeltaNetSpec {
            key_heads,
            head_dim,
            l2_epsilon,
            ..
        } = self.spec;
        let column = self.conv_columns[vector];
        self.convolution
            .write_activated(history, column, vector * head_dim, out);
        if vector < key_heads {
            l2_normalize(out, (head_dim as f32).sqrt().recip(), l2_epsilon);
        } else if vector < 2 * key_heads {
            l2_normalize(out, 1.0, l2_epsilon);
        }
    }

    /// Writes the decay and beta of each value head for one token.
    fn decays_and_betas(&self, projected: &[f32], out: &mut [f32]) {
        for (head, [decay, beta]) in self.value_heads.iter().zip(out.as_chunks_mut().0) {
            let dt = math::softplus(projected[head.dt_column] + head.dt_bias);
            *decay = (head.a * dt).exp();
            *beta = math::sigmoid(projected[head.beta_column]);
        }
    }

    /// Applies norm(y) ⊙ gate(z) to each head of one token.
    fn norm_and_gate(&self, projected: &[f32], mixed: &mut [f32]) {
        let head_dim = self.spec.head_dim;
        for (index, y) in mixed.chunks_exact_mut(head_dim).enumerate() {
            let z = &projected[self.value_heads[index].z_column..][..head_dim];
            self.norm.apply(index, y, z);
        }
    }

    /// Returns Sᵀ · q of all value heads, side by side.
    fn mix(&self, pass: &Pass, projected: &Matrix, batch: &Batch) -> Result<Matrix, Halt> {
        let DeltaNetSpec {
            key_heads,
            value_heads,
            head_dim,
            ..
        } = self.spec;
        let rows = batch.rows.len();
        // The shape is (vectors, rows, head_dim), so that the recurrence reads each head's tokens in order.
        let convolved =
            pass.matrix_from_rows(self.conv_columns.len() * rows, head_dim, |index, out| {
                let row = index % rows;
                self.convolve(&History::up_to(projected, batch, row), index / rows, out);
            });
        // The shape is (rows, value_heads, 2).
        let scalars = pass.matrix_from_rows(rows, 2 * value_heads, |row, out| {
            self.decays_and_betas(projected.row(row), out);
        });
        let step = |row: usize, head: usize| {
            let key_head = self.value_heads[head].key_head;
            let vector = |index: usize| convolved.row(index * rows + row);
            DeltaStep {
                query: vector(key_head),
                key: vector(key_heads + key_head),
                value: vector(2 * key_heads + head),
                decay: scalars.row(row)[2 * head],
                beta: scalars.row(row)[2 * head + 1],
            }
        };
        let rule = DeltaRule {
            heads: value_heads,
            head_len: head_dim,
        };
        rule.run(pass.compute, &batch.sequences, step)
            .ok_or(Halt::Stopped)
    }
}

/// Scales a query or key to the L2 norm `length`.
pub fn l2_normalize(vector: &mut [f32], length: f32, epsilon: f32) {
    vectorized(
        #[inline(always)]
        || {
            let old_length = (math::sum_of_squares(vector) + epsilon).sqrt();
            math::scale(vector, length / old_length);
        },
    );
}

fn bind_projections(binder: &mut Binder, columns: &DeltaColumns) -> Result<Vec<Weight>> {
    let DeltaNetSpec {
        value_heads,
        head_dim,
        head_order,
        ..
    } = *columns.spec;
    let qkv_len = columns.spec.conv_vectors() * head_dim;
    let z_len = value_heads * head_dim;
    let vectors: &[(&str, usize)] = if columns.is_grouped {
        &[("ssm_in", qkv_len + z_len)]
    } else if binder.has_weight("attn_qkv_gate") {
        &[("attn_qkv_gate", qkv_len + z_len)]
    } else {
        &[("attn_qkv", qkv_len), ("attn_gate", z_len)]
    };
    let scalars: &[(&str, usize)] = match head_order {
        HeadOrder::Grouped => &[("ssm_ba", 2 * value_heads)],
        HeadOrder::Tiled if binder.has_weight("ssm_beta_alpha") => {
            &[("ssm_beta_alpha", 2 * value_heads)]
        }
        HeadOrder::Tiled => &[("ssm_beta", value_heads), ("ssm_alpha", value_heads)],
    };
    let bind = |&(kind, rows): &(&str, usize)| binder.in_projection(kind, rows);
    vectors.iter().chain(scalars).map(bind).collect()
}

impl Mixer for DeltaNet {
    fn output(&self) -> Option<&Weight> {
        Some(&self.output)
    }

    fn work(&self, _: usize) -> f64 {
        let (mixed_len, width) = (self.output.width, self.output.rows);
        let products = (self.projected_len() + mixed_len) * width;
        // Each value of the state takes four multiply-adds in `f32`.
        (products + 8 * mixed_len * self.spec.head_dim) as f64
    }

    fn footprint(&self, _: usize) -> Footprint {
        let widest_input = self.output.width.max(self.output.rows);
        let projected = Matrix::<f32>::row_bytes(self.projected_len());
        let convolved = self.conv_columns.len() * Matrix::<f32>::row_bytes(self.spec.head_dim);
        let scalars = Matrix::<f32>::row_bytes(2 * self.spec.value_heads);
        Footprint::of_products(widest_input, projected + convolved + scalars)
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let x = x.input(pass, &self.projections[0], &batch.rows)?;
        let projected = pass.project(&x, &self.projections)?; // (rows, q + k + v + z + beta + dt)
        drop(x);

        let mixed = self.mix(pass, &projected, batch)?; // (rows, value_heads · head_dim)
        let mixed = pass.prepared_input(&self.output, mixed, &batch.rows, &|row, mixed| {
            self.norm_and_gate(projected.row(row), mixed)
        })?;
        drop(projected);
        pass.project(&mixed, [&self.output])
    }
}
