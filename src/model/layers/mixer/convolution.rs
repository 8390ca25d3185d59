//! A short causal convolution of each channel over the tokens.
//!
//! ```text
//! yₜ = bias + Σᵢ tapᵢ ⊙ xₜ₋ᵢ        with zeros before the start of the sequence
//! ```
//!
//! The taps of a dilated one lie several tokens apart.

use std::convert::identity;
use std::ops::Range;

use anyhow::Result;

use super::Mixer;
use super::gate::gate;
use crate::kernels::{Activation, Matrix, vectorized};
use crate::model::spec::ShortConvSpec;
use crate::model::{Batch, Binder, Footprint, Halt, Normed, Pass, Weight};

pub struct Convolution {
    /// The weights for the current token first, and then for each earlier one.
    taps: Vec<Vec<f32>>, // (conv_kernel, channels)
    bias: Option<Vec<f32>>, // (channels)
    dilation: usize,
}

/// One token's row of a matrix, and the earlier rows of its sequence.
#[derive(Clone)]
pub struct History<'a> {
    values: &'a Matrix,
    /// The rows from the start of the sequence to the token itself.
    rows: Range<usize>,
}

impl<'a> History<'a> {
    /// `values` has one row per token of the batch.
    pub fn up_to(values: &'a Matrix, batch: &Batch, row: usize) -> Self {
        Self {
            values,
            rows: row - batch.position(row)..row + 1,
        }
    }
}

impl Convolution {
    pub fn bind(
        binder: &mut Binder,
        kind: &str,
        channels: usize,
        conv_kernel: usize,
    ) -> Result<Self> {
        // The file has the shape (channels, conv_kernel), with the oldest token first.
        let len = channels.saturating_mul(conv_kernel);
        let stored = binder.vector(&format!("{kind}.weight"), len)?;
        let tap = |index: usize| {
            stored[index..]
                .iter()
                .step_by(conv_kernel)
                .copied()
                .collect()
        };
        Ok(Self {
            taps: (0..conv_kernel).rev().map(tap).collect(),
            bias: binder.optional_vector(&format!("{kind}.bias"), channels)?,
            dilation: 1,
        })
    }

    pub fn dilated(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// Fills `out` with the output channels from `first_channel` on, whose inputs start at `column` of the history.
    pub fn write(&self, history: &History, column: usize, first_channel: usize, out: &mut [f32]) {
        match &self.bias {
            Some(bias) => out.copy_from_slice(&bias[first_channel..][..out.len()]),
            None => out.fill(0.0),
        }
        vectorized(
            #[inline(always)]
            || {
                let rows = history.rows.clone().rev().step_by(self.dilation);
                for (row, tap) in rows.zip(&self.taps) {
                    let values = &history.values.row(row)[column..];
                    let weights = &tap[first_channel..];
                    for (out, (value, weight)) in out.iter_mut().zip(values.iter().zip(weights)) {
                        *out += value * weight;
                    }
                }
            },
        );
    }

    /// Does the same as [`Self::write`], and then applies silu.
    pub fn write_activated(
        &self,
        history: &History,
        column: usize,
        first_channel: usize,
        out: &mut [f32],
    ) {
        self.write(history, column, first_channel, out);
        vectorized(
            #[inline(always)]
            || Activation::Silu.apply(out),
        );
    }
}

/// LFM2's mixer, a convolution between two gates.
///
/// ```text
/// [b, c, u] = shortconv.in_proj · x
/// y = shortconv.out_proj · (c ⊙ conv(b ⊙ u))
/// ```
pub struct ShortConv {
    input: Weight, // (3 · width, width)
    convolution: Convolution,
    output: Weight, // (width, width)
}

impl ShortConv {
    pub fn bind(binder: &mut Binder, spec: &ShortConvSpec) -> Result<Self> {
        let width = binder.width;
        Ok(Self {
            input: binder.in_projection("shortconv.in_proj", 3 * width)?,
            convolution: Convolution::bind(binder, "shortconv.conv", width, spec.conv_kernel)?,
            output: binder.out_projection("shortconv.out_proj", width)?,
        })
    }
}

impl Mixer for ShortConv {
    fn output(&self) -> Option<&Weight> {
        Some(&self.output)
    }

    fn work(&self, _: usize) -> f64 {
        self.input.work() + self.output.work()
    }

    fn footprint(&self, _: usize) -> Footprint {
        let width = self.input.width;
        Footprint::of_products(width, Matrix::<f32>::row_bytes(self.input.rows))
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let width = self.input.width;
        let rows = batch.rows.len();
        let x = x.input(pass, &self.input, &batch.rows)?;
        let mut projected = pass.project(&x, [&self.input])?; // (rows, b + c + u)
        drop(x);

        // b ⊙ u takes the place of b.
        projected.update(0..rows, |_, values| {
            let (b, c_and_u) = values.split_at_mut(width);
            gate(b, &c_and_u[width..], identity);
        });
        let mixed = pass.matrix_from_rows(rows, width, |row, out| {
            let history = History::up_to(&projected, batch, row);
            self.convolution.write(&history, 0, 0, out);
            gate(out, &projected.row(row)[width..], identity);
        });
        drop(projected);

        let mixed = pass.input(&self.output, mixed, &batch.rows)?;
        pass.project(&mixed, [&self.output])
    }
}
