//! The first Mamba, in which each channel keeps a state s of (state_len).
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
use crate::kernels::{
    Matrix, Operand, Product, SelectiveScan, SelectiveStep, math, quick_softplus, vectorized,
};
use crate::model::spec::MambaSpec;
use crate::model::{Batch, Binder, Footprint, Halt, Norm, Normed, Pass, Shape, Site, Weight};

pub struct Mamba {
    spec: MambaSpec,
    input: Weight, // (2 · inner_len, width)
    convolution: Convolution,
    selection: Weight, // (step_rank + 2 · state_len, inner_len)
    /// There are none, or those of t, B and C.
    selection_norms: Vec<Norm>,
    steps: Weight, // (inner_len, step_rank)
    /// These are the logarithms of the decays over a dt of 1.
    a: Vec<Vec<f32>>, // (state_len, inner_len)
    /// This much of u goes past the state.
    d: Vec<f32>, // (inner_len)
    output: Weight, // (width, inner_len)
}

impl Mamba {
    pub fn bind(binder: &mut Binder, spec: &MambaSpec) -> Result<Self> {
        let MambaSpec {
            inner_len,
            state_len,
            step_rank,
            conv_len,
            ..
        } = *spec;
        // The file has the shape (inner_len, state_len).
        let a = binder.vector("ssm_a", inner_len * state_len)?;
        let a_row = |index: usize| a[index..].iter().step_by(state_len).copied().collect();
        let selection_shape = Shape::new(inner_len, step_rank + 2 * state_len);
        let steps_shape = Shape::new(step_rank, inner_len);
        Ok(Self {
            spec: spec.clone(),
            input: binder.in_projection("ssm_in", 2 * inner_len)?,
            convolution: Convolution::bind(binder, "ssm_conv1d", inner_len, conv_len)?,
            selection: binder.weight("ssm_x", Site::ScanInput, selection_shape)?,
            selection_norms: bind_selection_norms(binder, spec)?,
            steps: binder.weight("ssm_dt", Site::DecayLatent, steps_shape)?,
            a: (0..state_len).map(a_row).collect(),
            d: binder.vector("ssm_d", inner_len)?,
            output: binder.out_projection("ssm_out", inner_len)?,
        })
    }

    fn norm_selection(&self, selection: &mut [f32]) {
        let (t, b_and_c) = selection.split_at_mut(self.spec.step_rank);
        let (b, c) = b_and_c.split_at_mut(self.spec.state_len);
        for (norm, values) in self.selection_norms.iter().zip([t, b, c]) {
            norm.apply(values);
        }
    }

    /// Returns s · C + ssm_d · u of all channels.
    fn scan(&self, pass: &mut Pass, u: Matrix, batch: &Batch) -> Result<Matrix, Halt> {
        let MambaSpec {
            inner_len,
            state_len,
            step_rank,
            ..
        } = self.spec;
        let rows = batch.rows.len();
        let u = pass.input(&self.selection, u, &batch.rows)?;
        let mut selection = pass.project(&u, [&self.selection])?; // (rows, t + B + C)
        selection.update(0..rows, |_, values| self.norm_selection(values));

        let t = pass.matrix_from_rows(rows, step_rank, |row, out| {
            out.copy_from_slice(&selection.row(row)[..step_rank]);
        });
        let t = pass.input(&self.steps, t, &batch.rows)?;
        let mut dt = pass.project(&t, [&self.steps])?; // (rows, inner_len)
        dt.update(0..rows, |_, dt| {
            vectorized(
                #[inline(always)]
                || {
                    for dt in dt {
                        *dt = quick_softplus(*dt);
                    }
                },
            );
        });

        let u = u.values();
        let step = |row: usize| {
            let (b, c) = selection.row(row)[step_rank..].split_at(state_len);
            SelectiveStep {
                input: u.row(row),
                dt: dt.row(row),
                b,
                c,
            }
        };
        let scan = SelectiveScan {
            channels: inner_len,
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

fn bind_selection_norms(binder: &mut Binder, spec: &MambaSpec) -> Result<Vec<Norm>> {
    let Some(norms) = spec.selection_norms else {
        return Ok(vec![]);
    };
    let tensors = [
        ("ssm_dt_norm.weight", spec.step_rank),
        ("ssm_b_norm.weight", spec.state_len),
        ("ssm_c_norm.weight", spec.state_len),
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
    fn work(&self, _: usize) -> f64 {
        // With its exponential, each value of the state takes about twelve multiply-adds in `f32`.
        let scan = 24 * self.spec.inner_len * self.spec.state_len;
        let weights = [&self.input, &self.selection, &self.steps, &self.output];
        weights.map(Weight::work).iter().sum::<f64>() + scan as f64
    }

    fn footprint(&self, _: usize) -> Footprint {
        let (inner_len, step_rank) = (self.spec.inner_len, self.spec.step_rank);
        let widest_input = inner_len.max(step_rank).max(self.input.width);
        let projected = Matrix::<f32>::row_bytes(self.input.rows);
        let selection =
            Matrix::<f32>::row_bytes(self.selection.rows) + Operand::row_bytes(step_rank);
        let dt_and_result = 2 * Matrix::<f32>::row_bytes(inner_len);
        Footprint {
            per_wave_row: 0,
            per_batch_row: projected + selection + dt_and_result + Operand::row_bytes(widest_input),
            per_thread: Product::thread_bytes(widest_input),
        }
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let inner_len = self.spec.inner_len;
        let rows = batch.rows.len();
        let x = x.input(pass, &self.input, &batch.rows)?;
        let projected = pass.project(&x, [&self.input])?; // (rows, u + z)
        drop(x);

        let u = pass.matrix_from_rows(rows, inner_len, |row, out| {
            let history = History::up_to(&projected, batch, row);
            self.convolution.write_activated(&history, 0, 0, out);
        });
        let mut mixed = self.scan(pass, u, batch)?; // (rows, inner_len)
        mixed.update(0..rows, |row, y| {
            gate(y, &projected.row(row)[inner_len..], math::silu)
        });
        drop(projected);

        let mixed = pass.input(&self.output, mixed, &batch.rows)?;
        pass.project(&mixed, [&self.output])
    }
}
