//! The last norm and the logits, which are made one tile of the vocabulary at a time.

use std::ops::Range;

use anyhow::Result;

use super::Site;
use super::architectures::Extra;
use super::binder::Binder;
use super::cost::Cost;
use super::input::{Input, Run};
use super::norm::Norm;
use super::pass::{Halt, Pass};
use super::weight::Weight;
use crate::kernels::{Matrix, Operand, Product, math, vectorized};

/// Fixed, because the rounding of a softmax taken in tiles depends on where they end.
const TILE: usize = 1024;

pub struct Head {
    pub norm: Norm,
    /// The embedding, if the model ties the two.
    pub weight: Weight,
    cap: Option<f32>,
}

impl Head {
    pub(super) fn bind(
        binder: &mut Binder,
        embedding: &Weight,
        recorded: Option<&str>,
    ) -> Result<Self> {
        let (keys, architecture) = (binder.keys, binder.architecture);
        let mut weight = match binder.has_weight("output") {
            true => binder.factor("output", binder.width, Some(embedding.rows), 1)?,
            false => embedding.clone(),
        };
        if let Some(divisor) = keys
            .nonzero("logit_scale")?
            .filter(|_| architecture.has(Extra::GraniteScales))
        {
            weight = weight.scaled(divisor.recip());
        }
        if recorded == Some(&weight.name) {
            weight = binder.record(weight, Site::Global);
        }
        let stored_cap = keys.number("final_logit_softcapping")?;
        let cap = architecture
            .logit_cap
            .map(|default| stored_cap.unwrap_or(default))
            .filter(|&cap| cap > 0.0);
        Ok(Self {
            norm: binder.norm("output_norm", binder.width)?,
            weight,
            cap,
        })
    }

    /// For each row that is scored.
    pub fn cost(&self) -> Cost {
        let width = self.weight.width;
        let batch_bytes = Operand::row_bytes(width) + Matrix::row_bytes(TILE);
        Cost {
            work: self.weight.work(),
            wave_bytes: 0,
            batch_bytes,
            thread_bytes: Product::thread_bytes(width),
        }
    }

    /// Records the input of all rows, if the output has an entry.
    pub fn record(&self, pass: &mut Pass, residual: &Matrix) -> Result<(), Halt> {
        for batch in pass.batches().iter().filter(|_| self.weight.slot.is_some()) {
            let input = self.input(
                pass,
                residual,
                batch.rows.clone().map(|row| row as u32).collect(),
                None,
            );
            pass.skip(&input, &self.weight)?;
        }
        Ok(())
    }

    /// With `rounding`, the values are rounded to 8 bits in blocks of that length.
    pub fn input(
        &self,
        pass: &Pass,
        residual: &Matrix,
        rows: Vec<u32>,
        rounding: Option<usize>,
    ) -> Input {
        let normed = |index: usize, out: &mut [f32]| {
            self.norm.write(residual.row(rows[index] as usize), out);
            rounding
                .into_iter()
                .for_each(|len| out.chunks_mut(len).for_each(round_to_8_bits));
        };
        let values = Matrix::from_rows(rows.len(), residual.columns(), normed);
        pass.stacked_input(
            Site::Global,
            values,
            vec![Run {
                matrix: 0,
                rows: 0..rows.len(),
            }],
            rows,
        )
    }

    pub fn tiles(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let vocabulary = self.weight.rows;
        (0..vocabulary)
            .step_by(TILE)
            .map(move |start| start..vocabulary.min(start + TILE))
    }

    pub fn logits(
        &self,
        pass: &mut Pass,
        input: &Input,
        tile: Range<usize>,
    ) -> Result<Matrix, Halt> {
        let mut logits = pass.project(
            input,
            [&Weight {
                is_recorded: false,
                ..self.weight.slice(tile)
            }],
        )?;
        if let Some(cap) = self.cap {
            logits.update(0..input.rows(), |_, logits| {
                vectorized(
                    #[inline(always)]
                    || math::soft_cap(logits, cap),
                );
            });
        }
        Ok(logits)
    }
}

fn round_to_8_bits(block: &mut [f32]) {
    let step = math::max_magnitude(block).max(f32::MIN_POSITIVE) / 127.0;
    block
        .iter_mut()
        .for_each(|value| *value = (*value / step).round() * step);
}
