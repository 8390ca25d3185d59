//! Gemma's per-layer input: a small embedding of the token for each layer, gated by the residual stream.
//!
//! ```text
//! e = (norm(model_proj · embedding / √width) + √len · table[token]) / √2
//! y = proj · (gelu(inp_gate · x) ⊙ e)
//! ```
//!
//! Each layer computes its own e from the tokens, which costs less than keeping those of all layers in the stream.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use anyhow::Result;

use super::embedding::Embedding;
use crate::kernels::{Activation, Matrix, Operand, Product, math, vectorized};
use crate::model::spec::PerLayerInputSpec;
use crate::model::{Binder, Footprint, Halt, Norm, Normed, Pass, Shape, Site, Weight};

pub struct PerLayerInput {
    embedding: Embedding,
    table: Weight, // (vocabulary, layers · len)
    /// This layer's columns of the table.
    columns: Range<usize>,
    from_embedding: Weight, // (len, width)
    norm: Norm,
    gate: Weight,       // (len, width)
    projection: Weight, // (width, len)
}

impl PerLayerInput {
    pub fn bind(
        binder: &mut Binder,
        spec: PerLayerInputSpec,
        embedding: &Embedding,
    ) -> Result<Self> {
        let len = spec.len;
        let width = binder.width;
        let all_layers = binder.layers * len;
        let columns = binder.stage() * len..(binder.stage() + 1) * len;

        let table_shape = Shape::new(all_layers, embedding.tokens.rows);
        let table = binder.globally(|binder| binder.table("per_layer_token_embd", table_shape))?;
        let projection_shape = Shape::new(width, all_layers);
        let for_all =
            binder.globally(|binder| binder.table("per_layer_model_proj", projection_shape))?;
        // llama.cpp gives this tensor no imatrix entry.
        let for_all = Weight {
            site: Some(Site::Global),
            ..for_all
        };
        Ok(Self {
            embedding: embedding.clone(),
            table,
            from_embedding: for_all
                .slice(columns.clone())
                .scaled((width as f32).sqrt().recip()),
            columns,
            norm: binder.globally(|binder| Norm::bind(binder, spec.norm, len))?,
            gate: binder.weight("inp_gate", Site::Residual, Shape::new(width, len))?,
            projection: binder.weight("proj", Site::LayerInput, Shape::new(len, width))?,
        })
    }

    pub fn work(&self) -> f64 {
        self.from_embedding.work() + self.gate.work() + self.projection.work()
    }

    pub fn footprint(&self) -> Footprint {
        let (width, len) = (self.gate.width, self.gate.rows);
        Footprint {
            per_wave_row: 0,
            per_batch_row: Operand::row_bytes(width) + 3 * Operand::row_bytes(len),
            per_thread: Product::thread_bytes(width.max(len)),
        }
    }

    pub fn run(&self, pass: &mut Pass, x: Normed, rows: &Range<usize>) -> Result<Matrix, Halt> {
        let x = x.input(pass, &self.gate, rows)?;
        let mut gates = pass.project(&x, [&self.gate])?; // (rows, len)
        drop(x);

        let second_embedding = self.embed(pass, rows)?; // (rows, len)
        gates.update(0..rows.len(), |row, gates| {
            vectorized(
                #[inline(always)]
                || Activation::Gelu.gate(gates, second_embedding.row(row)),
            );
        });
        let gated = pass.input(&self.projection, gates, rows)?;
        pass.project(&gated, [&self.projection])
    }

    /// Computes the e of the formula.
    fn embed(&self, pass: &mut Pass, rows: &Range<usize>) -> Result<Matrix, Halt> {
        let embedded = self.embedding.run(pass, rows.clone()); // (rows, width)
        let embedded = pass.input(&self.from_embedding, embedded, rows)?;
        let mut result = pass.project(&embedded, [&self.from_embedding])?; // (rows, len)
        drop(embedded);

        let tokens = &pass.sequences.tokens;
        let own = pass.look_up(&self.table, self.columns.clone(), rows.clone(), |row| {
            tokens[row] as usize
        });
        let root_len = (self.columns.len() as f32).sqrt();
        result.update(0..rows.len(), |row, values| {
            self.norm.apply(values);
            math::add_scaled(values, own.row(row), root_len);
            math::scale(values, FRAC_1_SQRT_2);
        });
        Ok(result)
    }
}
