//! Mamba, in which each channel keeps a state s of (state_size).
//!
//! ```text
//! [u, z]    = ssm_in · x
//! u         ← silu(conv(u))
//! [t, B, C] = ssm_x · u                    each through a norm, in some models
//! dt = softplus(ssm_dt · t)                for each channel
//! s ← exp(dt · ssm_a) ⊙ s + dt · u · B
//! y = ssm_out · [(s · C + ssm_d · u) · silu(z), for each channel]
//! ```

use anyhow::Result;

use super::Mixer;
use super::convolution::{Convolution, History};
use super::gate::gate;
use crate::kernels::{Matrix, Operand, SelectiveScan, SelectiveStep, math, vectorized};
use crate::model::spec::MambaSpec;
use crate::model::{Batch, Binder, Footprint, Halt, Norm, Normed, Pass, Shape, Site, Weight};

pub struct Mamba {
    spec: MambaSpec,
    input: Weight, // (2 · inner_size, width)
    convolution: Convolution,
    x_proj: Weight, // (dt_rank + 2 · state_size, inner_size)
    /// The norms of t, B and C, or none.
    dt_b_c_norms: Vec<Norm>,
    dt_proj: Weight, // (inner_size, dt_rank)
    /// The log decays per unit of dt.
    a: Vec<Vec<f32>>, // (state_size, inner_size)
    /// The weights of the skip connection.
    d: Vec<f32>, // (inner_size)
    output: Weight,  // (width, inner_size)
}

impl Mamba {
    pub fn bind(binder: &mut Binder, spec: &MambaSpec) -> Result<Self> {
        let MambaSpec {
            inner_size,
            state_size,
            dt_rank,
            conv_kernel,
            ..
        } = *spec;
        // The file has the shape (inner_size, state_size).
        let a = binder.vector("ssm_a", inner_size * state_size)?;
        let a_row = |index: usize| a[index..].iter().step_by(state_size).copied().collect();
        let x_shape = Shape::new(inner_size, dt_rank + 2 * state_size);
        let dt_shape = Shape::new(dt_rank, inner_size);
        Ok(Self {
            spec: spec.clone(),
            input: binder.in_projection("ssm_in", 2 * inner_size)?,
            convolution: Convolution::bind(binder, "ssm_conv1d", inner_size, conv_kernel)?,
            x_proj: binder.weight("ssm_x", Site::ScanInput, x_shape)?,
            dt_b_c_norms: bind_dt_b_c_norms(binder, spec)?,
            dt_proj: binder.weight("ssm_dt", Site::DecayLatent, dt_shape)?,
            a: (0..state_size).map(a_row).collect(),
            d: binder.vector("ssm_d", inner_size)?,
            output: binder.out_projection("ssm_out", inner_size)?,
        })
    }

    fn norm_dt_b_c(&self, dt_b_c: &mut [f32]) {
        let (t, b_and_c) = dt_b_c.split_at_mut(self.spec.dt_rank);
        let (b, c) = b_and_c.split_at_mut(self.spec.state_size);
        for (norm, values) in self.dt_b_c_norms.iter().zip([t, b, c]) {
            norm.apply(values);
        }
    }

    /// Returns s · C + ssm_d · u of all channels.
    fn scan(&self, pass: &mut Pass, u: Matrix, batch: &Batch) -> Result<Matrix, Halt> {
        let MambaSpec {
            inner_size,
            state_size,
            dt_rank,
            ..
        } = self.spec;
        let rows = batch.rows.len();
        let u = pass.input(&self.x_proj, u, &batch.rows)?;
        let mut dt_b_c = pass.project(&u, [&self.x_proj])?; // (rows, t + B + C)
        dt_b_c.update(0..rows, |_, values| self.norm_dt_b_c(values));

        let t = pass.matrix_from_rows(rows, dt_rank, |row, out| {
            out.copy_from_slice(&dt_b_c.row(row)[..dt_rank]);
        });
        let t = pass.input(&self.dt_proj, t, &batch.rows)?;
        let mut dt = pass.project(&t, [&self.dt_proj])?; // (rows, inner_size)
        dt.update(0..rows, |_, dt| {
            vectorized(
                #[inline(always)]
                || {
                    for dt in dt {
                        *dt = math::quick_softplus(*dt);
                    }
                },
            );
        });

        let u = u.values();
        let step = |row: usize| {
            let (b, c) = dt_b_c.row(row)[dt_rank..].split_at(state_size);
            SelectiveStep {
                input: u.row(row),
                dt: dt.row(row),
                b,
                c,
            }
        };
        let scan = SelectiveScan {
            channels: inner_size,
            a: &self.a,
        };
        let scanned = scan.run(pass.compute, &batch.sequences, step);
        let mut scanned = scanned.ok_or(Halt::Stopped)?;
        scanned.update(0..rows, |row, y| {
            for (y, (u, d)) in y.iter_mut().zip(u.row(row).iter().zip(&self.d)) {
                *y += d * u;
            }
        });
        Ok(scanned)
    }
}

fn bind_dt_b_c_norms(binder: &mut Binder, spec: &MambaSpec) -> Result<Vec<Norm>> {
    let Some(norms) = spec.dt_b_c_norms else {
        return Ok(vec![]);
    };
    let tensors = [
        ("ssm_dt_norm.weight", spec.dt_rank),
        ("ssm_b_norm.weight", spec.state_size),
        ("ssm_c_norm.weight", spec.state_size),
    ];
    let bind = |(name, len)| {
        let weight = if norms.has_weights {
            binder.vector(name, len)?
        } else {
            vec![1.0; len]
        };
        Ok(Norm::rms(weight, norms.epsilon))
    };
    tensors.into_iter().map(bind).collect()
}

impl Mixer for Mamba {
    fn output(&self) -> Option<&Weight> {
        Some(&self.output)
    }

    fn work(&self, _: usize) -> f64 {
        // With its exponential, each value of the state takes about twelve multiply-adds in `f32`.
        let scan = 24 * self.spec.inner_size * self.spec.state_size;
        let weights = [&self.input, &self.x_proj, &self.dt_proj, &self.output];
        weights.map(Weight::work).iter().sum::<f64>() + scan as f64
    }

    fn footprint(&self, _: usize) -> Footprint {
        let (inner_size, dt_rank) = (self.spec.inner_size, self.spec.dt_rank);
        let widest_input = inner_size.max(dt_rank).max(self.input.width);
        let projected = Matrix::<f32>::row_bytes(self.input.rows);
        let dt_b_c = Matrix::<f32>::row_bytes(self.x_proj.rows) + Operand::row_bytes(dt_rank);
        let dt_and_result = 2 * Matrix::<f32>::row_bytes(inner_size);
        Footprint::of_products(widest_input, projected + dt_b_c + dt_and_result)
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let inner_size = self.spec.inner_size;
        let rows = batch.rows.len();
        let x = x.input(pass, &self.input, &batch.rows)?;
        let projected = pass.project(&x, [&self.input])?; // (rows, u + z)
        drop(x);

        let u = pass.matrix_from_rows(rows, inner_size, |row, out| {
            let history = History::up_to(&projected, batch, row);
            self.convolution.write_activated(&history, 0, 0, out);
        });
        let mut mixed = self.scan(pass, u, batch)?; // (rows, inner_size)
        mixed.update(0..rows, |row, y| {
            gate(y, &projected.row(row)[inner_size..], math::silu)
        });
        drop(projected);

        let mixed = pass.input(&self.output, mixed, &batch.rows)?;
        pass.project(&mixed, [&self.output])
    }
}
