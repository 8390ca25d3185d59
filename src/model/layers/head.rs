//! The last norm and the logits, which are made one span of the vocabulary at a time.
//!
//! ```text
//! logits = cap · tanh(scale · output · norm(x) / cap)
//! ```
//!
//! If the residual has several streams, x is their mean or a learned mix.

use std::ops::Range;

use anyhow::Result;

use super::residual::StreamMerge;
use crate::kernels::{Matrix, Operand, Product, math, vectorized};
use crate::model::spec::EndsSpec;
use crate::model::{Binder, Footprint, Halt, Input, Norm, Pass, Shape, Site, Weight};

/// Vocabulary entries per tile of the softmax. It is fixed, because the rounding depends on where tiles end.
const TILE_TOKENS: usize = 1024;
/// The most tiles in a span, whose logits come from one product.
const MAX_TILES: usize = 8;

pub struct Head {
    merge: StreamMerge,
    pub norm: Norm,
    /// The output matrix, or the token embedding if the two are tied.
    pub weight: Weight, // (vocabulary, width)
    cap: Option<f32>,
}

impl Head {
    pub(crate) fn bind(
        binder: &mut Binder,
        spec: &EndsSpec,
        embedding: &Weight,
        has_entry: bool,
    ) -> Result<Self> {
        let stored = if binder.has_weight("output") {
            binder.biased_table("output", Shape::new(binder.width, embedding.rows))?
        } else {
            embedding.clone()
        };
        let mut weight = Weight {
            site: Some(Site::Global),
            ..stored.scaled(spec.logit_scale)
        };
        if has_entry {
            weight = binder.give_entry(weight, Site::Global);
        }
        let norm = Norm::bind(binder, spec.output_norm, binder.width)?;
        Ok(Self {
            merge: StreamMerge::bind(binder, spec.streams)?,
            norm,
            weight,
            cap: spec.logit_cap,
        })
    }

    /// Copies the head with another norm and output matrix.
    pub(crate) fn with(&self, norm: Norm, weight: Weight) -> Self {
        Self {
            merge: self.merge.clone(),
            norm,
            weight,
            cap: self.cap,
        }
    }

    /// Counts the multiply-adds for each row that is scored.
    pub fn work(&self) -> f64 {
        self.weight.work() + self.merge.work()
    }

    pub fn footprint(&self) -> Footprint {
        let width = self.weight.width;
        let merge = self.merge.footprint();
        let logits = Matrix::<f32>::row_bytes(self.span_tokens());
        Footprint {
            // The inputs of all scored rows are held while the spans are computed.
            per_wave_row: Operand::row_bytes(width),
            per_batch_row: Operand::row_bytes(width) + logits.max(merge.per_batch_row),
            per_thread: Product::thread_bytes(width).max(merge.per_thread),
        }
    }

    /// Makes norm(x) for some rows of the stream.
    pub(crate) fn normed(
        &self,
        pass: &Pass,
        residual: &Matrix,
        rows: &[u32],
    ) -> Result<Matrix, Halt> {
        let mut x = self.merge.read(pass, residual, rows)?;
        x.update(0..rows.len(), |_, values| self.norm.apply(values));
        Ok(x)
    }

    /// Shows the observer the output matrix's input for every row, without computing logits.
    pub fn show_inputs(&self, pass: &mut Pass, residual: &Matrix) -> Result<(), Halt> {
        for batch in pass.batches() {
            let rows: Vec<_> = (batch.rows.start as u32..batch.rows.end as u32).collect();
            let values = self.normed(pass, residual, &rows)?;
            pass.input(&self.weight, values, &batch.rows)?;
        }
        Ok(())
    }

    /// Prepares some rows of the stream for [`Self::logits`], unobserved. `adjust` may change each after the norm.
    pub fn input(
        &self,
        pass: &Pass,
        residual: &Matrix,
        rows: &[u32],
        adjust: &(dyn Fn(&mut [f32]) + Sync),
    ) -> Result<Input, Halt> {
        let mut values = self.normed(pass, residual, rows)?;
        values.update(0..rows.len(), |_, values| adjust(values));
        pass.unobserved_input(&self.weight, values, rows.to_vec())
    }

    /// Vocabulary entries per span. Wider models get more: they run on more threads, and their layers take more memory
    /// anyway.
    fn span_tokens(&self) -> usize {
        (self.weight.width / 512).clamp(1, MAX_TILES) * TILE_TOKENS
    }

    /// Lists the tokens of each span.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let vocabulary = self.weight.rows;
        let len = self.span_tokens();
        (0..vocabulary)
            .step_by(len)
            .map(move |start| start..vocabulary.min(start + len))
    }

    /// Lists the columns of each tile in a span of `len` tokens.
    pub fn tiles(len: usize) -> impl Iterator<Item = Range<usize>> {
        (0..len)
            .step_by(TILE_TOKENS)
            .map(move |start| start..len.min(start + TILE_TOKENS))
    }

    pub fn logits(&self, pass: &Pass, input: &Input, span: Range<usize>) -> Result<Matrix, Halt> {
        let mut logits = pass.project(input, [&self.weight.slice(span)])?; // (rows, span)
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
