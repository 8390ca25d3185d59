//! Hyper-connections: a token's n streams Xᵢ give the weights that mix them.
//!
//! ```text
//! [a, b, C] = scale · (fn · rms(all streams)) + base     n, n and n² values, each part with its own scale
//! x  = Σᵢ (σ(aᵢ) + ε) · Xᵢ                               what the sublayer reads
//! Xⱼ ← 2σ(bⱼ) · y + Σᵢ Sinkhorn(C)ᵢⱼ · Xᵢ                where y is its output
//! ```
//!
//! The head only reads, so it has just a. Independent streams have no C, and keep Xⱼ + (magnitude · σ(bⱼ) + ε) · y.
//! Where the weights lag, x takes those of the sublayer before, which each row carries after its streams.

use std::iter::repeat_n;

use anyhow::Result;

use super::SublayerInput;
use crate::kernels::{Matrix, math, vectorized};
use crate::model::spec::{HyperMixing, HyperSpec};
use crate::model::{Binder, Footprint, Halt, Input, Pass, Shape, Site, Weight};

#[derive(Clone)]
pub struct HyperConnection {
    spec: HyperSpec,
    streams: usize,
    weight: Weight,   // (factors, streams · width)
    scales: Vec<f32>, // (factors)
    bases: Vec<f32>,  // (factors)
}

impl HyperConnection {
    pub fn bind_for_sublayer(
        binder: &mut Binder,
        spec: HyperSpec,
        streams: usize,
        site: Site,
    ) -> Result<Self> {
        let parts = match spec.mixing {
            HyperMixing::Sinkhorn { .. } => &[streams, streams, streams * streams][..],
            HyperMixing::None { .. } => &[streams, streams],
        };
        let mut bound = Self::bind(binder, spec, streams, parts)?;
        bound.weight = binder.give_entry(bound.weight, site);
        Ok(bound)
    }

    /// llama.cpp gives this weight no imatrix entry.
    pub fn bind_for_head(binder: &mut Binder, spec: HyperSpec, streams: usize) -> Result<Self> {
        let mut bound = Self::bind(binder, spec, streams, &[streams])?;
        bound.weight.site = Some(Site::HeadStreams);
        Ok(bound)
    }

    /// `parts` has the lengths of a, b and C, each of which has one scale.
    fn bind(binder: &mut Binder, spec: HyperSpec, streams: usize, parts: &[usize]) -> Result<Self> {
        let prefix = spec.prefix;
        let factors = parts.iter().sum();
        let shape = Shape::new(streams * binder.width, factors);
        // This is multiplied in `f32`, since an error in a factor would scale a whole stream.
        let weight = binder.biased_table(&format!("{prefix}_fn"), shape)?.exact();
        let scales = binder.vector(&format!("{prefix}_scale.weight"), parts.len())?;
        let scales = scales.into_iter().zip(parts);
        Ok(Self {
            spec,
            streams,
            weight,
            scales: scales
                .flat_map(|(scale, &len)| repeat_n(scale, len))
                .collect(),
            bases: binder.vector(&format!("{prefix}_base.weight"), factors)?,
        })
    }

    fn width(&self) -> usize {
        self.weight.width / self.streams
    }

    /// The product is in `f32`, and each factor then scales one stream.
    pub fn work(&self) -> f64 {
        2.0 * (self.weight.work() + (self.weight.rows * self.width()) as f64)
    }

    /// Workspace bytes per row of a [`SublayerInput`].
    pub fn input_row_bytes(&self) -> usize {
        Matrix::<f32>::row_bytes(self.width()) + Matrix::<f32>::row_bytes(self.weight.rows)
    }

    /// Bounds the workspace of [`Self::open`] or [`Self::read`], without its output.
    pub fn footprint(&self) -> Footprint {
        Footprint::of_products(
            self.weight.width,
            Matrix::<f32>::row_bytes(self.weight.rows),
        )
    }

    /// Makes x and the factors for all rows of `residual`.
    pub fn open(&self, pass: &mut Pass, residual: &Matrix) -> Result<SublayerInput, Halt> {
        let mut factors = pass.wave_matrix(self.weight.rows)?;
        for batch in pass.batches() {
            let rows = batch.rows;
            let normed = pass.matrix_from_rows(rows.len(), self.weight.width, |row, out| {
                self.write_normed(&residual.row(rows.start + row)[..out.len()], out);
            });
            let input = pass.input(&self.weight, normed, &rows)?;
            let found = self.factors(pass, &input)?;
            factors.update(rows, |row, out| out.copy_from_slice(found.row(row)));
        }
        let x = pass.wave_from_rows(self.width(), |row, out| {
            let (streams, carried) = residual.row(row).split_at(self.weight.width);
            write_mix(
                if self.spec.lags {
                    carried
                } else {
                    factors.row(row)
                },
                streams,
                out,
            );
        })?;
        Ok(SublayerInput { x, factors })
    }

    /// Makes x for some rows of `residual`, unobserved.
    pub fn read(&self, pass: &Pass, residual: &Matrix, rows: &[u32]) -> Result<Matrix, Halt> {
        let streams = |index: usize| residual.row(rows[index] as usize);
        let normed = pass.matrix_from_rows(rows.len(), self.weight.width, |index, out| {
            self.write_normed(streams(index), out);
        });
        let input = pass.unobserved_input(&self.weight, normed, rows.to_vec())?;
        let factors = self.factors(pass, &input)?;
        Ok(pass.matrix_from_rows(rows.len(), self.width(), |row, out| {
            write_mix(factors.row(row), streams(row), out);
        }))
    }

    /// Computes one row's new streams from the old `streams` and the sublayer's output `y`.
    pub fn join(&self, factors: &[f32], y: &[f32], streams: &[f32], out: &mut [f32]) {
        let (on_result, mixing) = factors[self.streams..].split_at(self.streams);
        let streams = &streams[..self.weight.width];
        let (out, carried) = out.split_at_mut(self.weight.width);
        carried.copy_from_slice(&factors[..carried.len()]);
        vectorized(
            #[inline(always)]
            || {
                for (to, out) in out.chunks_exact_mut(y.len()).enumerate() {
                    out.copy_from_slice(y);
                    math::scale(out, on_result[to]);
                    for (from, stream) in streams.chunks_exact(y.len()).enumerate() {
                        match mixing.get(from * self.streams + to) {
                            Some(&factor) => math::add_scaled(out, stream, factor),
                            None if from == to => math::add_scaled(out, stream, 1.0),
                            None => {}
                        }
                    }
                }
            },
        );
    }

    fn write_normed(&self, streams: &[f32], out: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || {
                let factor = math::inverse_rms(streams, self.spec.norm_epsilon);
                for (out, value) in out.iter_mut().zip(streams) {
                    *out = factor * value;
                }
            },
        );
    }

    fn factors(&self, pass: &Pass, normed: &Input) -> Result<Matrix, Halt> {
        let epsilon = self.spec.epsilon;
        let mut factors = pass.project(normed, [&self.weight])?; // (rows, factors)
        factors.update(0..normed.rows(), |_, factors| {
            math::multiply(factors, &self.scales);
            math::add_scaled(factors, &self.bases, 1.0);
            let (a, rest) = factors.split_at_mut(self.streams);
            a.iter_mut().for_each(|a| *a = math::sigmoid(*a) + epsilon);
            let Some((b, mixing)) = rest.split_at_mut_checked(self.streams) else {
                return;
            };
            match self.spec.mixing {
                HyperMixing::Sinkhorn { iterations } => {
                    b.iter_mut().for_each(|b| *b = 2.0 * math::sigmoid(*b));
                    sinkhorn(mixing, self.streams, iterations, epsilon);
                }
                HyperMixing::None { magnitude } => {
                    b.iter_mut()
                        .for_each(|b| *b = magnitude * math::sigmoid(*b) + epsilon);
                }
            }
        });
        Ok(factors)
    }
}

/// Computes Σᵢ factorsᵢ · Xᵢ.
pub fn write_mix(factors: &[f32], streams: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    vectorized(
        #[inline(always)]
        || {
            for (stream, &factor) in streams.chunks_exact(out.len()).zip(factors) {
                math::add_scaled(out, stream, factor);
            }
        },
    );
}

/// Sinkhorn-Knopp: turns square logits into a matrix whose rows and columns each sum to about 1.
///
/// Each row gets a softmax, plus ε. Then columns and rows are divided in turn by their sums + ε. The columns come
/// first and last, `iterations` times in all.
#[inline(always)]
fn sinkhorn(matrix: &mut [f32], size: usize, iterations: usize, epsilon: f32) {
    for row in matrix.chunks_exact_mut(size) {
        let total = math::exponentiate(row, math::max(row));
        for value in row {
            *value = *value / total + epsilon;
        }
    }
    divide_columns(matrix, size, epsilon);
    for _ in 1..iterations {
        for row in matrix.chunks_exact_mut(size) {
            let total: f32 = row.iter().sum();
            math::scale(row, 1.0 / (total + epsilon));
        }
        divide_columns(matrix, size, epsilon);
    }
}

#[inline(always)]
fn divide_columns(matrix: &mut [f32], size: usize, epsilon: f32) {
    for column in 0..size {
        let total: f32 = (0..size).map(|row| matrix[row * size + column]).sum();
        let factor = 1.0 / (total + epsilon);
        for row in 0..size {
            matrix[row * size + column] *= factor;
        }
    }
}
