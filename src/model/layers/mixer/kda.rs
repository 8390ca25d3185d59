//! Kimi delta attention (KDA): Gated DeltaNet with a decay for each row of the state S of (head_dim, head_dim).
//!
//! ```text
//! q = silu(conv(attn_q · x)), and k and v alike     with q and k L2-normalized, and q scaled by 1 / √head_dim
//! beta   = sigmoid(ssm_beta · x)                    for each head
//! f      = decay · x + ssm_dt.bias                  for each channel of k
//! decays = exp(−a · softplus(f)),  or exp(bound · sigmoid(a · f))
//! S ← diag(decays) · S
//! S ← S + beta · k · (v − Sᵀ · k)ᵀ
//! y = attn_output · [norm(Sᵀ · q) ⊙ sigmoid(gate · x), for each head]
//! ```

use anyhow::Result;

use super::Mixer;
use super::convolution::{Convolution, History};
use super::delta_net::l2_normalize;
use super::gate::{GateOrder, GatedNorm};
use crate::kernels::{ChannelDeltaRule, ChannelDeltaStep, Matrix, Operand, math, vectorized};
use crate::model::spec::{KdaSpec, ProjectionSpec};
use crate::model::{Batch, Binder, Footprint, Halt, Input, Normed, Pass, Shape, Site, Weight};

pub struct Kda {
    spec: KdaSpec,
    query: Convolved,
    key: Convolved,
    value: Convolved,
    beta: Weight, // (heads, width)
    decay: Projection,
    dt_bias: Vec<f32>, // (heads · head_dim)
    a: Vec<f32>,       // (heads)
    gate: Projection,
    norm: GatedNorm,
    output: Weight, // (width, heads · head_dim)
}

/// The projection and convolution that give q, k or v.
struct Convolved {
    weight: Weight, // (heads · head_dim, width)
    convolution: Convolution,
}

impl Convolved {
    fn bind(binder: &mut Binder, spec: &KdaSpec, letter: char) -> Result<Self> {
        let channels = spec.heads * spec.head_dim;
        let convolution = format!("ssm_conv1d_{letter}");
        Ok(Self {
            weight: binder.in_projection(&format!("attn_{letter}"), channels)?,
            convolution: Convolution::bind(binder, &convolution, channels, spec.conv_kernel)?,
        })
    }
}

impl Kda {
    pub fn bind(binder: &mut Binder, spec: &KdaSpec) -> Result<Self> {
        let (heads, head_dim) = (spec.heads, spec.head_dim);
        let channels = heads * head_dim;
        let mut a = binder.vector("ssm_a", heads)?;
        if spec.stores_negated_a {
            math::scale(&mut a, -1.0);
        }
        let order = GateOrder::NormThenSigmoid;
        Ok(Self {
            spec: spec.clone(),
            query: Convolved::bind(binder, spec, 'q')?,
            key: Convolved::bind(binder, spec, 'k')?,
            value: Convolved::bind(binder, spec, 'v')?,
            beta: binder.in_projection("ssm_beta", heads)?,
            decay: Projection::bind(binder, spec.decay, Site::DecayLatent, channels)?,
            dt_bias: binder.vector("ssm_dt.bias", channels)?,
            a,
            gate: Projection::bind(binder, spec.gate, Site::GateLatent, channels)?,
            norm: GatedNorm::bind(binder, Some(spec.norm), head_dim, order)?,
            output: binder.out_projection("attn_output", channels)?,
        })
    }

    /// Computes q, k or v for all heads. With a `length`, each head is scaled to that L2 norm.
    fn convolve(
        &self,
        pass: &Pass,
        x: &Input,
        part: &Convolved,
        length: Option<f32>,
        batch: &Batch,
    ) -> Result<Matrix, Halt> {
        let projected = pass.project(x, [&part.weight])?;
        let convolve_row = |row: usize, out: &mut [f32]| {
            let history = History::up_to(&projected, batch, row);
            part.convolution.write_activated(&history, 0, 0, out);
            if let Some(length) = length {
                for head in out.chunks_mut(self.spec.head_dim) {
                    l2_normalize(head, length, self.spec.l2_epsilon);
                }
            }
        };
        Ok(pass.matrix_from_rows(projected.rows(), projected.columns(), convolve_row))
    }

    /// Turns one token's output of the decay projection into its decays.
    fn make_decays(&self, values: &mut [f32]) {
        let head_dim = self.spec.head_dim;
        let heads = values
            .chunks_mut(head_dim)
            .zip(self.dt_bias.chunks(head_dim));
        for ((values, biases), &a) in heads.zip(&self.a) {
            let channels = values.iter_mut().zip(biases);
            vectorized(
                #[inline(always)]
                || match self.spec.log_decay_bound {
                    Some(bound) => {
                        for (value, bias) in channels {
                            *value = math::exp(bound * math::sigmoid(a * (*value + bias)));
                        }
                    }
                    None => {
                        for (value, bias) in channels {
                            *value = math::exp(-a * math::quick_softplus(*value + bias));
                        }
                    }
                },
            );
        }
    }

    /// Returns Sᵀ · q of all heads, side by side.
    fn scan(&self, pass: &mut Pass, x: &Input, batch: &Batch) -> Result<Matrix, Halt> {
        let (heads, head_dim) = (self.spec.heads, self.spec.head_dim);
        let rows = batch.rows.len();
        let query_length = (head_dim as f32).sqrt().recip();
        // These four have the shape (rows, heads, head_dim).
        let queries = self.convolve(pass, x, &self.query, Some(query_length), batch)?;
        let keys = self.convolve(pass, x, &self.key, Some(1.0), batch)?;
        let values = self.convolve(pass, x, &self.value, None, batch)?;
        let mut decays = self.decay.run(pass, x, batch)?;
        decays.update(0..rows, |_, values| self.make_decays(values));
        let mut betas = pass.project(x, [&self.beta])?; // (rows, heads)
        betas.update(0..rows, |_, betas| {
            for beta in betas {
                *beta = math::sigmoid(*beta);
            }
        });

        let step = |row: usize, head: usize| {
            let channels = head * head_dim..(head + 1) * head_dim;
            ChannelDeltaStep {
                query: &queries.row(row)[channels.clone()],
                key: &keys.row(row)[channels.clone()],
                value: &values.row(row)[channels.clone()],
                decays: &decays.row(row)[channels],
                beta: betas.row(row)[head],
            }
        };
        ChannelDeltaRule {
            heads,
            head_len: head_dim,
        }
        .run(pass.compute, &batch.sequences, step)
        .ok_or(Halt::Stopped)
    }
}

impl Mixer for Kda {
    fn output(&self) -> Option<&Weight> {
        Some(&self.output)
    }

    fn work(&self, _: usize) -> f64 {
        // Each value of the state takes four multiply-adds in `f32`.
        let scan = 8 * self.output.width * self.spec.head_dim;
        3.0 * self.query.weight.work()
            + self.beta.work()
            + self.decay.work()
            + self.gate.work()
            + self.output.work()
            + scan as f64
    }

    fn footprint(&self, _: usize) -> Footprint {
        let widest_rank = self.decay.rank().max(self.gate.rank());
        let widest_input = self.output.width.max(self.output.rows).max(widest_rank);
        let convolved = 3 * Matrix::<f32>::row_bytes(self.output.width);
        // The decays are freed before the gates are computed.
        let chain = self.decay.row_bytes().max(self.gate.row_bytes());
        let betas = Matrix::<f32>::row_bytes(self.spec.heads);
        Footprint::of_products(widest_input, convolved + chain + betas)
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let head_dim = self.spec.head_dim;
        let x = x.input(pass, &self.query.weight, &batch.rows)?;
        let mixed = self.scan(pass, &x, batch)?; // (rows, heads, head_dim)
        let gates = self.gate.run(pass, &x, batch)?; // (rows, heads, head_dim)
        drop(x);

        let mixed = pass.prepared_input(&self.output, mixed, &batch.rows, &|row, mixed| {
            let heads = mixed
                .chunks_mut(head_dim)
                .zip(gates.row(row).chunks(head_dim));
            for (head, (y, z)) in heads.enumerate() {
                self.norm.apply(head, y, z);
            }
        })?;
        drop(gates);
        pass.project(&mixed, [&self.output])
    }
}

/// A projection by one matrix, or by a low-rank pair: y = second · first · x.
struct Projection {
    first: Weight,          // (rank or len, width)
    second: Option<Weight>, // (len, rank)
}

impl Projection {
    /// The output has `len` channels. `site` is the input of the second matrix.
    fn bind(binder: &mut Binder, spec: ProjectionSpec, site: Site, len: usize) -> Result<Self> {
        let width = binder.width;
        let Some(second) = spec.second else {
            return Ok(Self {
                first: binder.in_projection(spec.first, len)?,
                second: None,
            });
        };
        let first = binder.weight(spec.first, Site::Mixer, Shape::with_any_rows(width))?;
        Ok(Self {
            second: Some(binder.weight(second, site, Shape::new(first.rows, len))?),
            first,
        })
    }

    fn work(&self) -> f64 {
        self.first.work() + self.second.as_ref().map_or(0.0, Weight::work)
    }

    /// Gives the rank of a low-rank pair, or 0 for one matrix.
    fn rank(&self) -> usize {
        self.second.as_ref().map_or(0, |second| second.width)
    }

    /// Workspace bytes per row, with the output.
    fn row_bytes(&self) -> usize {
        match &self.second {
            Some(second) => {
                Operand::row_bytes(second.width) + Matrix::<f32>::row_bytes(second.rows)
            }
            None => Matrix::<f32>::row_bytes(self.first.rows),
        }
    }

    fn run(&self, pass: &mut Pass, x: &Input, batch: &Batch) -> Result<Matrix, Halt> {
        let projected = pass.project(x, [&self.first])?;
        let Some(second) = &self.second else {
            return Ok(projected);
        };
        let bottleneck = pass.input(second, projected, &batch.rows)?;
        pass.project(&bottleneck, [second])
    }
}
