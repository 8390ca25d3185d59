//! From tokens to the first residual stream.
//!
//! ```text
//! x = scale · token_embd[token] + position_embd[position]
//! ```

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::kernels::{Matrix, math};
use crate::model::binder::{Binder, WeightShape};
use crate::model::pass::Pass;
use crate::model::spec::EndsSpec;
use crate::model::weight::Weight;

#[derive(Clone)]
pub struct Embedding {
    pub tokens: Weight,        // (vocabulary, width)
    positions: Option<Weight>, // (positions, width)
    scale: f32,
}

impl Embedding {
    pub fn bind(binder: &mut Binder, spec: &EndsSpec) -> Result<Self> {
        let shape = WeightShape::with_any_rows(binder.width);
        let tokens = binder.table("token_embd", shape)?;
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
        Ok(Self {
            tokens,
            positions,
            scale: spec.embedding_scale,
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
        result
    }
}
