//! Low-rank hyper-connections: a token's n streams Xᵢ gate their own channels. This replaces the pre-norm.
//!
//! ```text
//! N  = [normᵢ(Xᵢ), for each stream]
//! x  = mean over the streams of N ⊙ σ(up · silu(down · N / n))      what the sublayer reads
//! Xⱼ ← Xⱼ + 2σ(inject · N / n)ⱼ · y                                  where y is its output
//! ```
//!
//! The head only reads, so it has no `inject`.

use anyhow::Result;

use super::SublayerInput;
use crate::kernels::{Activation, Matrix, Operand, Product, math, vectorized};
use crate::model::spec::LowRankSpec;
use crate::model::{Binder, Footprint, Halt, Input, Norm, Pass, Shape, Site, Weight};

#[derive(Clone)]
pub struct LowRankConnection {
    streams: usize,
    norm: Norm,
    down: Weight,           // (rank, streams · width)
    up: Weight,             // (streams · width, rank)
    inject: Option<Weight>, // (streams, streams · width)
}

impl LowRankConnection {
    /// The sites are the inputs of `down` and of `up`.
    pub fn bind_for_sublayer(
        binder: &mut Binder,
        spec: LowRankSpec,
        streams: usize,
        [site, bottleneck_site]: [Site; 2],
    ) -> Result<Self> {
        let LowRankSpec { prefix, rank, .. } = spec;
        let len = streams * binder.width;
        let joint = format!("{prefix}_down_inject");
        let [down, inject] = if binder.has_weight(&joint) {
            let both = binder.weight(&joint, site, Shape::new(len, rank + streams))?;
            [both.slice(0..rank), both.slice(rank..rank + streams)]
        } else {
            let mut bind = |part: &str, rows: usize| {
                binder.weight(&format!("{prefix}_{part}"), site, Shape::new(len, rows))
            };
            [bind("down", rank)?, bind("inject", streams)?]
        };
        let mut bound = Self::bind(binder, spec, streams, down)?;
        bound.up = binder.give_entry(bound.up, bottleneck_site);
        // This is multiplied in `f32`, since an error in a factor would scale the whole output.
        bound.inject = Some(inject.exact());
        Ok(bound)
    }

    /// llama.cpp gives these weights no imatrix entries.
    pub fn bind_for_head(binder: &mut Binder, spec: LowRankSpec, streams: usize) -> Result<Self> {
        let shape = Shape::new(streams * binder.width, spec.rank);
        let down = binder.biased_table(&format!("{}_down", spec.prefix), shape)?;
        let mut bound = Self::bind(binder, spec, streams, down)?;
        bound.down.site = Some(Site::HeadStreams);
        bound.up.site = Some(Site::HeadStreamsLatent);
        Ok(bound)
    }

    fn bind(binder: &mut Binder, spec: LowRankSpec, streams: usize, down: Weight) -> Result<Self> {
        let prefix = spec.prefix;
        let norm_weights = binder.vector(&format!("{prefix}_norm.weight"), down.width)?;
        let up_shape = Shape::new(down.rows, down.width);
        Ok(Self {
            streams,
            norm: Norm::rms(norm_weights, spec.epsilon),
            up: binder.biased_table(&format!("{prefix}_up"), up_shape)?,
            down,
            inject: None,
        })
    }

    fn width(&self) -> usize {
        self.down.width / self.streams
    }

    /// The product with `inject` is in `f32`.
    pub fn work(&self) -> f64 {
        self.down.work() + self.up.work() + 2.0 * self.inject.as_ref().map_or(0.0, Weight::work)
    }

    /// Workspace bytes per row of a [`SublayerInput`].
    pub fn input_row_bytes(&self) -> usize {
        Matrix::<f32>::row_bytes(self.width()) + Matrix::<f32>::row_bytes(self.streams)
    }

    /// Bounds the workspace of [`Self::open`] or [`Self::read`], without its output.
    pub fn footprint(&self) -> Footprint {
        let (len, rank) = (self.down.width, self.down.rows);
        let gates = Matrix::<f32>::row_bytes(len);
        Footprint {
            per_wave_row: 0,
            per_batch_row: Operand::row_bytes(len) + Operand::row_bytes(rank) + gates,
            per_thread: Product::thread_bytes(len.max(rank)),
        }
    }

    /// Makes x and the factors on y for all rows of `residual`.
    pub fn open(&self, pass: &mut Pass, residual: &Matrix) -> Result<SublayerInput, Halt> {
        let inject = self.inject.as_ref().expect("a sublayer's result is joined");
        let mut x = pass.wave_matrix(self.width())?;
        let mut factors = pass.wave_matrix(self.streams)?;
        for batch in pass.batches() {
            let rows = batch.rows;
            let normed = self.normed(pass, rows.len(), |row| residual.row(rows.start + row));
            let normed = pass.input(&self.down, normed, &rows)?;

            let injected = pass.project(&normed, [inject])?; // (batch rows, streams)
            factors.update(rows.clone(), |row, out| {
                for (factor, value) in out.iter_mut().zip(injected.row(row)) {
                    *factor = 2.0 * math::sigmoid(value / self.streams as f32);
                }
            });
            drop(injected);

            let bottleneck = self.bottleneck(pass, &normed)?;
            let bottleneck = pass.input(&self.up, bottleneck, &rows)?;
            let gates = pass.project(&bottleneck, [&self.up])?; // (batch rows, streams · width)
            x.update(rows, |row, out| {
                write_mix(normed.values().row(row), gates.row(row), out);
            });
        }
        Ok(SublayerInput { x, factors })
    }

    /// Makes x for some rows of `residual`, unobserved.
    pub fn read(&self, pass: &Pass, residual: &Matrix, rows: &[u32]) -> Result<Matrix, Halt> {
        let normed = self.normed(pass, rows.len(), |index| residual.row(rows[index] as usize));
        let normed = pass.unobserved_input(&self.down, normed, rows.to_vec())?;
        let bottleneck =
            pass.unobserved_input(&self.up, self.bottleneck(pass, &normed)?, rows.to_vec())?;
        let gates = pass.project(&bottleneck, [&self.up])?; // (rows, streams · width)
        Ok(pass.matrix_from_rows(rows.len(), self.width(), |row, out| {
            write_mix(normed.values().row(row), gates.row(row), out);
        }))
    }

    /// Computes the N of the formula.
    fn normed<'a>(
        &self,
        pass: &Pass,
        rows: usize,
        streams: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Matrix {
        pass.matrix_from_rows(rows, self.down.width, |row, out| {
            out.copy_from_slice(streams(row));
            self.norm.apply_to_each(self.width(), out);
        })
    }

    /// Computes silu(down · N / n).
    fn bottleneck(&self, pass: &Pass, normed: &Input) -> Result<Matrix, Halt> {
        let mut bottleneck = pass.project(normed, [&self.down])?; // (rows, rank)
        bottleneck.update(0..normed.rows(), |_, values| {
            vectorized(
                #[inline(always)]
                || {
                    math::scale(values, (self.streams as f32).recip());
                    Activation::Silu.apply(values);
                },
            );
        });
        Ok(bottleneck)
    }
}

/// Computes one row's new streams from the old `streams` and the sublayer's output `y`.
pub fn join(factors: &[f32], y: &[f32], streams: &[f32], out: &mut [f32]) {
    out.copy_from_slice(streams);
    vectorized(
        #[inline(always)]
        || {
            for (stream, &factor) in out.chunks_exact_mut(y.len()).zip(factors) {
                math::add_scaled(stream, y, factor);
            }
        },
    );
}

/// Computes one row of x. `gates` is the output of `up`, before the sigmoid.
fn write_mix(normed: &[f32], gates: &[f32], out: &mut [f32]) {
    let width = out.len();
    out.fill(0.0);
    vectorized(
        #[inline(always)]
        || {
            for (stream, gates) in normed.chunks_exact(width).zip(gates.chunks_exact(width)) {
                for (out, (value, &gate)) in out.iter_mut().zip(stream.iter().zip(gates)) {
                    *out += value * math::sigmoid(gate);
                }
            }
            math::scale(out, width as f32 / normed.len() as f32);
        },
    );
}
