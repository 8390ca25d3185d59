//! DeepSeek-V4's compressor, which pools every `ratio` tokens into one vector. Each channel has its own softmax.
//!
//! ```text
//! v = attn_compressor_kv · x
//! g = attn_compressor_gate · x + attn_compressor_ape[the token's place in its pool]
//! vector = rope(norm(Σ softmax(g) ⊙ v))      over the pool's tokens, at the position of the first
//! ```
//!
//! Where pools overlap, v and g have two halves. A token gives the second to its own pool, and the first to
//! the next one.

use anyhow::Result;

use crate::kernels::{Matrix, Scratch, math, vectorized};
use crate::model::spec::CompressorSpec;
use crate::model::{Batch, Binder, Halt, Input, Norm, Pass, Shape, Weight};

pub struct Compressor {
    pub spec: CompressorSpec,
    head_dim: usize,
    values: Weight, // (channels, width)
    gates: Weight,  // (channels, width)
    ape: Weight,    // (pool ratio, channels)
    norm: Norm,
}

/// One token's v and g for one pool.
struct Contribution<'a> {
    values: &'a [f32], // (head_dim)
    gates: &'a [f32],  // (head_dim)
}

impl CompressorSpec {
    /// Counts the channels of v, and of g.
    pub(super) fn channels(&self, head_dim: usize) -> usize {
        head_dim * (1 + usize::from(self.overlaps))
    }
}

impl Compressor {
    pub fn bind(binder: &mut Binder, spec: CompressorSpec, head_dim: usize) -> Result<Self> {
        let channels = spec.channels(head_dim);
        Ok(Self {
            spec,
            head_dim,
            values: binder.in_projection("attn_compressor_kv", channels)?,
            gates: binder.in_projection("attn_compressor_gate", channels)?,
            ape: binder.table("attn_compressor_ape", Shape::new(channels, spec.ratio))?,
            norm: Norm::bind(binder, spec.norm, head_dim)?,
        })
    }

    pub fn work(&self) -> f64 {
        self.values.work() + self.gates.work()
    }

    /// Workspace bytes per row of a batch, with its share of the output.
    pub fn row_bytes(&self) -> usize {
        let channels = self.values.rows;
        Matrix::<f32>::row_bytes(2 * channels)
            + Matrix::<f32>::row_bytes(channels)
            + Matrix::<f32>::row_bytes(self.head_dim).div_ceil(self.spec.ratio)
    }

    /// Returns a row for each complete pool, sequence by sequence. `rotate` applies RoPE at a position.
    pub fn run(
        &self,
        pass: &Pass,
        x: &Input,
        batch: &Batch,
        rotate: impl Fn(&mut [f32], usize) + Sync,
    ) -> Result<Matrix, Halt> {
        let ratio = self.spec.ratio;
        let channels = self.values.rows;
        let mut projected = pass.project(x, [&self.values, &self.gates])?; // (rows, 2 · channels)
        let sequences = pass.sequences;
        let place = |row: usize| sequences.position(row) % ratio;
        let ape = pass.look_up(&self.ape, 0..channels, batch.rows.clone(), place); // (rows, channels)
        projected.update(0..batch.rows.len(), |row, both| {
            math::add_scaled(&mut both[channels..], ape.row(row), 1.0);
        });

        let mut first_rows = vec![];
        for rows in &batch.sequences {
            first_rows.extend((0..rows.len() / ratio).map(|pool| rows.start + pool * ratio));
        }
        let compress = |pool: usize, out: &mut [f32]| {
            let first = first_rows[pool];
            let position = batch.position(first);
            let contribution = |row: usize, column: usize| Contribution {
                values: &projected.row(row)[column..][..self.head_dim],
                gates: &projected.row(row)[channels + column..][..self.head_dim],
            };
            let mut contributions = vec![];
            if self.spec.overlaps && position > 0 {
                contributions.extend((first - ratio..first).map(|row| contribution(row, 0)));
            }
            let own_half = channels - self.head_dim;
            contributions.extend((first..first + ratio).map(|row| contribution(row, own_half)));
            vectorized(
                #[inline(always)]
                || average(&contributions, out),
            );
            self.norm.apply(out);
            rotate(out, position);
        };
        Ok(pass.matrix_from_rows(first_rows.len(), self.head_dim, compress))
    }
}

/// Computes Σ softmax(gates) ⊙ values, channel by channel.
#[inline(always)]
fn average(contributions: &[Contribution], out: &mut [f32]) {
    let mut scratch = Scratch::new(2 * out.len());
    let (tops, totals) = scratch.split_at_mut(out.len());
    tops.fill(f32::NEG_INFINITY);
    for Contribution { gates, .. } in contributions {
        for (top, &gate) in tops.iter_mut().zip(*gates) {
            *top = math::larger(*top, gate);
        }
    }
    totals.fill(0.0);
    out.fill(0.0);
    for Contribution { values, gates } in contributions {
        for channel in 0..out.len() {
            let weight = math::exp(gates[channel] - tops[channel]);
            totals[channel] += weight;
            out[channel] += weight * values[channel];
        }
    }
    for (out, total) in out.iter_mut().zip(totals) {
        *out /= *total;
    }
}
