//! Tokens to the first residual stream, and gemma4's further input for each layer.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Site;
use super::architectures::{Extra, Positions};
use super::binder::Binder;
use super::cost::Cost;
use super::norm::Norm;
use super::pass::{Halt, Pass};
use super::weight::Weight;
use crate::kernels::math::{self, Activation};
use crate::kernels::{Matrix, Operand, Product, vectorized};

#[derive(Clone)]
pub struct Embedding {
    pub tokens: Weight,
    positions: Option<Weight>,
    scale: f32,
}

impl Embedding {
    pub fn bind(binder: &mut Binder, context: usize) -> Result<Self> {
        let (architecture, width) = (binder.architecture, binder.width);
        let tokens = binder.table("token_embd", width, None, 1)?;
        let positions = (architecture.positions == Positions::Learned)
            .then(|| binder.table("position_embd", width, None, 1));
        let positions = positions.transpose()?;
        if let Some(Weight { rows, .. }) = positions {
            ensure!(
                context <= rows,
                "it has {rows} positions, too few for chunks of {context} tokens; lower -c"
            );
        }
        let stored_scale = binder
            .keys
            .nonzero("embedding_scale")?
            .filter(|_| architecture.has(Extra::GraniteScales));
        let scale = if architecture.has(Extra::RootEmbeddingScale) {
            (width as f32).sqrt()
        } else {
            1.0
        };
        Ok(Self {
            tokens,
            positions,
            scale: stored_scale.unwrap_or(scale),
        })
    }

    pub fn run(&self, pass: &mut Pass, rows: Range<usize>) -> Matrix {
        let (sequences, columns) = (pass.sequences, 0..self.tokens.width);
        let mut result = pass.look_up(&self.tokens, columns.clone(), rows.clone(), |row| {
            sequences.tokens[row] as usize
        });
        if self.scale != 1.0 {
            result.update(0..rows.len(), |_, values| math::scale(values, self.scale));
        }
        if let Some(table) = &self.positions {
            let positions =
                pass.look_up(table, columns, rows.clone(), |row| sequences.position(row));
            result.update(0..rows.len(), |row, values| {
                math::add_scaled(values, positions.row(row), 1.0)
            });
        }
        result
    }
}

/// Made anew from the tokens in each layer, which costs less than carrying all layers' inputs along.
pub struct LayerInput {
    embedding: Embedding,
    table: Weight,
    /// This layer's columns of the table.
    columns: Range<usize>,
    from_embedding: Weight,
    norm: Norm,
    gate: Weight,
    projection: Weight,
    post_norm: Norm,
}

impl LayerInput {
    pub fn bind(binder: &mut Binder, layer: usize, embedding: &Embedding) -> Result<Option<Self>> {
        let len = binder.keys.count("embedding_length_per_layer_input")?;
        let Some(len) = len.filter(|&len| len > 0 && binder.architecture.has(Extra::Gemma4)) else {
            return Ok(None);
        };
        let (width, all_layers, columns) = (
            binder.width,
            len * binder.layers,
            layer * len..(layer + 1) * len,
        );
        let (table, from_embedding, norm) = binder.globally(|binder| {
            anyhow::Ok((
                binder.table(
                    "per_layer_token_embd",
                    all_layers,
                    Some(embedding.tokens.rows),
                    1,
                )?,
                binder.table("per_layer_model_proj", width, Some(all_layers), 1)?,
                binder.norm("per_layer_proj_norm", len)?,
            ))
        })?;
        Ok(Some(Self {
            embedding: embedding.clone(),
            table,
            from_embedding: from_embedding
                .slice(columns.clone())
                .scaled((width as f32).sqrt().recip()),
            columns,
            norm,
            gate: binder.matrix("inp_gate", Site::Residual, width, Some(len))?,
            projection: binder.matrix("proj", Site::LayerInput, len, Some(width))?,
            post_norm: binder.norm("post_norm", width)?,
        }))
    }

    pub fn cost(&self) -> Cost {
        let Weight {
            width, rows: len, ..
        } = self.gate;
        let batch_bytes = 2 * Operand::row_bytes(width) + 3 * Operand::row_bytes(len);
        Cost {
            work: 3.0 * self.gate.work(),
            wave_bytes: 0,
            batch_bytes,
            thread_bytes: Product::thread_bytes(width.max(len)),
        }
    }

    pub fn add_to(
        &self,
        pass: &mut Pass,
        stream: &mut Matrix,
        rows: &Range<usize>,
    ) -> Result<(), Halt> {
        let (sequences, len, all) = (pass.sequences, self.columns.len(), 0..rows.len());
        let embedded = self.embedding.run(pass, rows.clone());
        let embedded = pass.input(Site::Global, embedded, rows);
        let mut gated = pass.project(&embedded, [&self.from_embedding])?;
        drop(embedded);
        let own = pass.look_up(&self.table, self.columns.clone(), rows.clone(), |row| {
            sequences.tokens[row] as usize
        });
        let residual = Matrix::from_rows(rows.len(), stream.columns(), |row, out| {
            out.copy_from_slice(stream.row(rows.start + row))
        });
        let residual = pass.input(Site::Residual, residual, rows);
        let mut gates = pass.project(&residual, [&self.gate])?;
        gated.update(all.clone(), |row, values| {
            self.norm.apply(values);
            math::add_scaled(values, own.row(row), (len as f32).sqrt());
            math::scale(values, std::f32::consts::FRAC_1_SQRT_2);
        });
        gates.update(all.clone(), |row, gates| {
            vectorized(
                #[inline(always)]
                || Activation::Gelu.gate(gates, gated.row(row)),
            );
        });
        let gates = pass.input(Site::LayerInput, gates, rows);
        let mut added = pass.project(&gates, [&self.projection])?;
        added.update(all, |_, values| self.post_norm.apply(values));
        stream.update(rows.clone(), |row, values| {
            math::add_scaled(values, added.row(row), 1.0)
        });
        Ok(())
    }
}
