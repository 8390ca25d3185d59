//! From tokens to the first residual stream.
//!
//! ```text
//! x = norm(scale · token_embd[token] + position_embd[position])
//! ```
//!
//! If the residual has several streams, each starts as x, or with AltUp as a projection of it.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::residual::StreamProjection;
use crate::kernels::{Matrix, math};
use crate::model::spec::{EndsSpec, StreamsEnd};
use crate::model::{Binder, Halt, Norm, Pass, Shape, Weight};

#[derive(Clone)]
pub struct Embedding {
    pub tokens: Weight,        // (vocabulary, width)
    positions: Option<Weight>, // (positions, width)
    scale: f32,
    norm: Option<Norm>,
    /// Number of residual streams, which lie side by side in a row.
    pub streams: usize,
    /// Number of weights that follow them, for the next sublayer to read them with.
    carried: usize,
    alt_up: Option<StreamProjection>,
}

impl Embedding {
    pub fn bind(binder: &mut Binder, spec: &EndsSpec) -> Result<Self> {
        let shape = Shape::with_any_rows(binder.width);
        let tokens = binder.table("token_embd", shape)?;
        binder.vocabulary = tokens.rows;
        let mut positions = None;
        if spec.has_learned_positions {
            let table = binder.table("position_embd", shape)?;
            ensure!(
                binder.context <= table.rows,
                "it has {} positions, too few for chunks of {} tokens; lower -c",
                table.rows,
                binder.context
            );
            positions = Some(table);
        }
        let streams = spec.streams.map_or(1, |streams| streams.count);
        let end = spec.streams.map(|streams| streams.end);
        let alt_up = matches!(end, Some(StreamsEnd::AltUp))
            .then(|| StreamProjection::bind(binder, "altup_proj"));
        Ok(Self {
            tokens,
            positions,
            scale: spec.embedding_scale,
            norm: Norm::bind_optional(binder, spec.embedding_norm, binder.width)?,
            streams,
            carried: if matches!(end, Some(StreamsEnd::Lagged)) {
                streams
            } else {
                0
            },
            alt_up: alt_up.transpose()?,
        })
    }

    /// Embeds the stream's `rows`.
    pub fn run(&self, pass: &Pass, rows: Range<usize>) -> Matrix {
        let sequences = pass.sequences;
        let columns = 0..self.tokens.width;
        let token_of = |row: usize| sequences.tokens[row] as usize;
        let mut result = pass.look_up(&self.tokens, columns.clone(), rows.clone(), token_of);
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
        if let Some(norm) = &self.norm {
            result.update(0..rows.len(), |_, values| norm.apply(values));
        }
        result
    }

    /// Makes the residual that enters the first layer.
    pub fn residual(&self, pass: &Pass) -> Result<Matrix, Halt> {
        let mut residual = pass.wave_matrix(self.residual_width())?;
        for batch in pass.batches() {
            let x = self.run(pass, batch.rows.clone());
            residual.update(batch.rows.clone(), |row, out| {
                let (streams, carried) = out.split_at_mut(self.streams * x.columns());
                for stream in streams.chunks_exact_mut(x.columns()) {
                    stream.copy_from_slice(x.row(row));
                }
                // The first sublayer reads the first stream.
                for (stream, weight) in carried.iter_mut().enumerate() {
                    *weight = f32::from(stream == 0);
                }
            });
            if let Some(alt_up) = &self.alt_up {
                let rows = Vec::from_iter(batch.rows.start as u32..batch.rows.end as u32);
                let streams = alt_up.run(pass, &rows, &residual)?;
                residual.update(batch.rows, |row, out| out.copy_from_slice(streams.row(row)));
            }
        }
        Ok(residual)
    }

    pub fn residual_width(&self) -> usize {
        self.streams * self.tokens.width + self.carried
    }
}
