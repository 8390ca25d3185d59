//! A compressor, which pools every `ratio` tokens into one vector. Each channel has its own softmax.
//!
//! ```text
//! v = token_norm(values · x)
//! g = gates · x + ape[the token's place in its pool]
//! vector = pool_norm(Σ softmax(g) ⊙ v)      over the pool's tokens
//! ```
//!
//! Both norms and both terms of g are optional. Where pools overlap, v and g have two halves. A token gives the second
//! to its own pool, and the first to the next one.

use std::ops::Range;

use anyhow::Result;

use crate::kernels::{Matrix, Scratch, math, vectorized};
use crate::model::layers::rope::Rope;
use crate::model::pass::Arrangement;
use crate::model::spec::CompressorSpec;
use crate::model::{Batch, Binder, Halt, Input, Norm, Pass, Shape, Weight};

pub struct Compressor {
    spec: CompressorSpec,
    head_dim: usize,
    /// The matrix of the values, and that of the gates if there is one.
    projections: Vec<Weight>, // each (channels, width)
    ape: Option<Weight>, // (ratio, channels)
    token_norm: Option<Norm>,
    pool_norm: Option<Norm>,
}

/// One token's v and g for one pool.
struct Contribution<'a> {
    values: &'a [f32], // (head_dim)
    gates: &'a [f32],  // (head_dim)
}

/// The complete pools of a batch, sequence by sequence. A matrix of pools has a row for each.
pub struct Pools<'a> {
    batch: &'a Batch,
    ratio: usize,
    /// Each pool's first row in the batch.
    first_rows: Vec<usize>,
}

impl<'a> Pools<'a> {
    pub fn of(batch: &'a Batch, ratio: usize) -> Self {
        let mut first_rows = vec![];
        for rows in &batch.sequences {
            first_rows.extend((0..rows.len() / ratio).map(|pool| rows.start + pool * ratio));
        }
        Self {
            batch,
            ratio,
            first_rows,
        }
    }

    /// The pools of a row's sequence that end with it or before it.
    pub fn visible_from(&self, row: usize) -> Range<usize> {
        let position = self.batch.position(row);
        let first = self
            .first_rows
            .partition_point(|&first| first < row - position);
        first..first + (position + 1) / self.ratio
    }

    /// Applies RoPE at the position of each pool's first token.
    pub fn rotate(&self, vectors: &mut Matrix, rope: &Rope) {
        vectors.update(0..self.first_rows.len(), |pool, vector| {
            rope.apply(vector, self.batch.position(self.first_rows[pool]))
        });
    }

    /// The row of the wave that has a pool's last token.
    fn last_row(&self, pool: usize) -> usize {
        self.batch.rows.start + self.first_rows[pool] + self.ratio - 1
    }

    pub fn store(&self, vectors: &Matrix, by_token: &mut Matrix) {
        by_token.update(self.batch.rows.clone(), |row, out| {
            if let Some(pool) = self.visible_from(row).last() {
                out.copy_from_slice(vectors.row(pool));
            }
        });
    }

    pub fn load(&self, pass: &Pass, by_token: &Matrix) -> Matrix {
        pass.matrix_from_rows(self.first_rows.len(), by_token.columns(), |pool, out| {
            out.copy_from_slice(by_token.row(self.last_row(pool)))
        })
    }

    /// Makes a copy of the vectors the input of `weight`.
    pub fn input(&self, pass: &mut Pass, weight: &Weight, vectors: &Matrix) -> Result<Input, Halt> {
        let origins = (0..vectors.rows()).map(|pool| self.last_row(pool) as u32);
        let copy = pass.matrix(vectors.rows(), vectors.columns());
        let write = |pool: usize, out: &mut [f32]| out.copy_from_slice(vectors.row(pool));
        pass.arranged_input(weight, copy, origins.collect(), Arrangement::Tokens, &write)
    }
}

impl Compressor {
    pub fn bind(binder: &mut Binder, spec: CompressorSpec, head_dim: usize) -> Result<Self> {
        let channels = head_dim * (1 + usize::from(spec.overlaps));
        let kinds = [spec.values].into_iter().chain(spec.gates);
        let projections = kinds.map(|kind| binder.in_projection(kind, channels));
        let projections = projections.collect::<Result<_>>()?;
        let ape = spec
            .ape
            .map(|kind| binder.table(kind, Shape::new(channels, spec.ratio)));
        Ok(Self {
            spec,
            head_dim,
            projections,
            ape: ape.transpose()?,
            token_norm: Norm::bind_optional(binder, spec.token_norm, channels)?,
            pool_norm: Norm::bind_optional(binder, spec.pool_norm, head_dim)?,
        })
    }

    /// Has its matrices multiplied in `f32`.
    pub fn exact(mut self) -> Self {
        self.projections = self.projections.into_iter().map(Weight::exact).collect();
        self
    }

    pub fn work(&self) -> f64 {
        self.projections.iter().map(Weight::work).sum()
    }

    /// Workspace bytes per row of a batch, with its share of the output.
    pub fn row_bytes(&self) -> usize {
        let channels = self.projections[0].rows;
        Matrix::<f32>::row_bytes(2 * channels)
            + Matrix::<f32>::row_bytes(channels)
            + Matrix::<f32>::row_bytes(self.head_dim).div_ceil(self.spec.ratio)
    }

    pub fn run(&self, pass: &Pass, x: &Input, pools: &Pools) -> Result<Matrix, Halt> {
        let (ratio, batch) = (self.spec.ratio, pools.batch);
        let channels = self.projections[0].rows;
        let mut projected = pass.project(x, &self.projections)?; // (rows, 1 or 2, channels)
        let sequences = pass.sequences;
        let place = |row: usize| sequences.position(row) % ratio;
        let look_up = |ape| pass.look_up(ape, 0..channels, batch.rows.clone(), place);
        let ape = self.ape.as_ref().map(look_up); // (rows, channels)
        projected.update(0..batch.rows.len(), |row, both| {
            let (values, gates) = both.split_at_mut(channels);
            if let Some(norm) = &self.token_norm {
                norm.apply(values);
            }
            if let Some(ape) = &ape {
                math::add_scaled(gates, ape.row(row), 1.0);
            }
        });

        let equal_gates = vec![0.0; self.head_dim];
        let contribution = |row: usize, column: usize| {
            let part = |start: usize| projected.row(row).get(start..start + self.head_dim);
            Contribution {
                values: part(column).expect("it lies in the values"),
                gates: part(channels + column).unwrap_or(&equal_gates),
            }
        };
        let compress = |pool: usize, out: &mut [f32]| {
            let first = pools.first_rows[pool];
            let mut contributions = vec![];
            if self.spec.overlaps && batch.position(first) > 0 {
                contributions.extend((first - ratio..first).map(|row| contribution(row, 0)));
            }
            let own_half = channels - self.head_dim;
            contributions.extend((first..first + ratio).map(|row| contribution(row, own_half)));
            vectorized(
                #[inline(always)]
                || average(&contributions, out),
            );
            if let Some(norm) = &self.pool_norm {
                norm.apply(out);
            }
        };
        Ok(pass.matrix_from_rows(pools.first_rows.len(), self.head_dim, compress))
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
