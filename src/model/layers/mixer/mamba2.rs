//! Mamba-2, in which each head keeps a state S of (state_size, head_dim).
//!
//! ```text
//! [z, uBC, t] = ssm_in · x
//! [u, B, C]   = silu(conv(uBC))            with one u for each head, and one B and C for each group
//! dt = softplus(t + ssm_dt.bias)           for each head
//! S ← exp(dt · ssm_a) · S + dt · B · uᵀ
//! y = ssm_out · [norm((Sᵀ · C + ssm_d · u) ⊙ silu(z)), for each group]
//! ```

use anyhow::{Result, ensure};

use super::Mixer;
use super::convolution::{Convolution, History};
use super::gate::{GateOrder, GatedNorm};
use crate::kernels::{Matrix, StateSpaceScan, StateSpaceStep, math, vectorized};
use crate::model::spec::Mamba2Spec;
use crate::model::{Batch, Binder, Footprint, Halt, Normed, Pass, Shape, Site, Weight};

pub struct Mamba2 {
    spec: Mamba2Spec,
    input: Weight, // (inner_size + conv_channels + heads, width)
    convolution: Convolution,
    dt_bias: Vec<f32>, // (heads)
    /// The log decay per unit of dt.
    a: Vec<f32>, // (heads)
    /// The weight of the skip connection.
    d: Vec<f32>, // (heads)
    norm: GatedNorm,
    output: Weight, // (width, inner_size)
}

impl Mamba2Spec {
    fn head_dim(&self) -> usize {
        self.inner_size / self.heads
    }

    fn group_len(&self) -> usize {
        self.inner_size / self.groups
    }

    /// Counts the channels of all u, B and C.
    fn conv_channels(&self) -> usize {
        self.inner_size + 2 * self.groups * self.state_size
    }
}

impl Mamba2 {
    pub fn bind(binder: &mut Binder, spec: &Mamba2Spec) -> Result<Self> {
        let Mamba2Spec {
            heads,
            inner_size,
            groups,
            conv_kernel,
            ..
        } = *spec;
        ensure!(
            inner_size.is_multiple_of(heads),
            "{inner_size} channels cannot form {heads} equal heads"
        );
        ensure!(
            heads.is_multiple_of(groups),
            "{heads} heads cannot form {groups} equal groups"
        );
        let (input_site, output_site) = if spec.is_beside_attention {
            (Site::Recurrent, Site::RecurrentMixed)
        } else {
            (Site::Mixer, Site::Mixed)
        };
        let input_shape = Shape::new(binder.width, inner_size + spec.conv_channels() + heads);
        let output_shape = Shape::new(inner_size, binder.width);
        let order = GateOrder::SiluThenNorm;
        Ok(Self {
            spec: spec.clone(),
            input: binder.weight("ssm_in", input_site, input_shape)?,
            convolution: Convolution::bind(
                binder,
                "ssm_conv1d",
                spec.conv_channels(),
                conv_kernel,
            )?,
            dt_bias: binder.vector("ssm_dt.bias", heads)?,
            a: binder.vector("ssm_a", heads)?,
            d: binder.vector("ssm_d", heads)?,
            norm: GatedNorm::bind(binder, spec.norm, inner_size, order)?,
            output: binder.weight("ssm_out", output_site, output_shape)?,
        })
    }

    /// Writes the dt and the decay of each head for one token.
    fn steps_and_decays(&self, t: &[f32], out: &mut [f32]) {
        for (head, [dt, decay]) in out.as_chunks_mut().0.iter_mut().enumerate() {
            *dt = math::softplus(t[head] + self.dt_bias[head]);
            *decay = math::exp(*dt * self.a[head]);
        }
    }

    /// Returns Sᵀ · C of all heads, side by side.
    fn scan(
        &self,
        pass: &Pass,
        projected: &Matrix,
        convolved: &Matrix,
        batch: &Batch,
    ) -> Result<Matrix, Halt> {
        let Mamba2Spec {
            heads,
            inner_size,
            state_size,
            groups,
            ..
        } = self.spec;
        let head_dim = self.spec.head_dim();
        // The shape is (rows, heads, 2).
        let scalars = pass.matrix_from_rows(batch.rows.len(), 2 * heads, |row, out| {
            self.steps_and_decays(&projected.row(row)[self.input.rows - heads..], out);
        });
        let group_heads = heads / groups;
        let step = |row: usize, head: usize| {
            let (u, b_and_c) = convolved.row(row).split_at(inner_size);
            let group = head / group_heads;
            let scalars = &scalars.row(row)[2 * head..];
            StateSpaceStep {
                input: &u[head * head_dim..][..head_dim],
                b: &b_and_c[group * state_size..][..state_size],
                c: &b_and_c[(groups + group) * state_size..][..state_size],
                dt: scalars[0],
                decay: scalars[1],
            }
        };
        let scan = StateSpaceScan {
            heads,
            head_len: head_dim,
            state_len: state_size,
        };
        scan.run(pass.compute, &batch.sequences, step)
            .ok_or(Halt::Stopped)
    }

    /// Adds the skip connection to one token's scan output, gates it and norms it.
    fn skip_gate_and_norm(&self, u: &[f32], z: &[f32], mixed: &mut [f32]) {
        let head_dim = self.spec.head_dim();
        let group_len = self.spec.group_len();
        vectorized(
            #[inline(always)]
            || {
                let heads = mixed.chunks_mut(head_dim).zip(u.chunks(head_dim));
                for ((y, u), &d) in heads.zip(&self.d) {
                    math::add_scaled(y, u, d);
                }
            },
        );
        let groups = mixed.chunks_mut(group_len).zip(z.chunks(group_len));
        for (group, (y, z)) in groups.enumerate() {
            self.norm.apply(group, y, z);
        }
    }
}

impl Mixer for Mamba2 {
    fn output(&self) -> Option<&Weight> {
        Some(&self.output)
    }

    fn work(&self, _: usize) -> f64 {
        // Each value of the state takes three multiply-adds in `f32`.
        let scan = 6 * self.spec.inner_size * self.spec.state_size;
        self.input.work() + self.output.work() + scan as f64
    }

    fn footprint(&self, _: usize) -> Footprint {
        let widest_input = self.output.width.max(self.output.rows);
        let projected = Matrix::<f32>::row_bytes(self.input.rows);
        let convolved = Matrix::<f32>::row_bytes(self.spec.conv_channels());
        let scalars = Matrix::<f32>::row_bytes(2 * self.spec.heads);
        Footprint::of_products(widest_input, projected + convolved + scalars)
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let rows = batch.rows.len();
        let x = x.input(pass, &self.input, &batch.rows)?;
        let projected = pass.project(&x, [&self.input])?; // (rows, z + u + B + C + t)
        drop(x);

        // The shape is (rows, u + B + C).
        let convolved = pass.matrix_from_rows(rows, self.spec.conv_channels(), |row, out| {
            let history = History::up_to(&projected, batch, row);
            self.convolution
                .write_activated(&history, self.spec.inner_size, 0, out);
        });
        let mixed = self.scan(pass, &projected, &convolved, batch)?; // (rows, inner_size)
        let mixed = pass.prepared_input(&self.output, mixed, &batch.rows, &|row, mixed| {
            self.skip_gate_and_norm(convolved.row(row), projected.row(row), mixed)
        })?;
        drop((convolved, projected));
        pass.project(&mixed, [&self.output])
    }
}
