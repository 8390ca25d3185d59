//! The table of n-gram embeddings. For a token t₀ that follows t₁, t₂ and so on, a head for n tokens reads
//!
//! ```text
//! row = first_row + (m₀·t₀ xor … xor mₙ₋₁·tₙ₋₁) mod rows        with products modulo 2⁶⁴
//! ```

use std::iter::{once, repeat};
use std::ops::Range;

use anyhow::{Result, ensure};

use crate::kernels::Matrix;
use crate::model::binder::{Binder, WeightShape};
use crate::model::pass::Pass;
use crate::model::spec::{NgramHashSpec, NgramHeadSpec};
use crate::model::stream::Sequences;
use crate::model::weight::Weight;

pub struct NgramTable {
    hash: NgramHashSpec,
    table: Weight, // (rows of all heads, head_len)
}

impl NgramTable {
    pub fn bind(binder: &mut Binder, hash: &NgramHashSpec, head_len: usize) -> Result<Self> {
        let shape = WeightShape::with_any_rows(head_len);
        let table = binder.globally(|binder| binder.table("per_layer_token_embd", shape))?;
        table.expect_scattered_reads();
        for head in &hash.heads {
            let end = head.first_row.saturating_add(head.rows);
            ensure!(
                end <= table.rows as u64,
                "tensor {} has {} rows, but the model's keys imply at least {end}",
                table.name,
                table.rows
            );
        }
        Ok(Self {
            hash: hash.clone(),
            table,
        })
    }

    /// Counts the values of all heads.
    pub fn embedding_len(&self) -> usize {
        self.hash.heads.len() * self.table.width
    }

    /// Bounds what [`Self::embed`] takes for one row, besides its result.
    pub fn row_bytes(&self) -> usize {
        Matrix::<f32>::row_bytes(self.table.width)
    }

    /// Puts the embeddings of all heads side by side, for the stream's `rows`.
    pub fn embed(&self, pass: &Pass, rows: &Range<usize>) -> Matrix {
        let sequences = pass.sequences;
        let len = self.table.width;
        let mut joined = pass.matrix(rows.len(), self.embedding_len());
        for (index, head) in self.hash.heads.iter().enumerate() {
            let found = pass.look_up(&self.table, 0..len, rows.clone(), |row| {
                self.row_of(head, sequences, row)
            });
            joined.update(0..rows.len(), |row, values| {
                values[index * len..][..len].copy_from_slice(found.row(row));
            });
        }
        joined
    }

    /// Finds the table's row for the n-gram that ends in this row of the stream.
    fn row_of(&self, head: &NgramHeadSpec, sequences: &Sequences, row: usize) -> usize {
        let separator = self.hash.separator;
        let before = &sequences.tokens[row - sequences.position(row)..row];
        let earlier = before
            .iter()
            .rev()
            .map(|&token| u64::from(token))
            .take_while(|&token| token != separator);
        let tokens = once(u64::from(sequences.tokens[row]))
            .chain(earlier)
            .chain(repeat(separator));
        let mut mixed = 0;
        for (multiplier, token) in self.hash.multipliers[..head.tokens].iter().zip(tokens) {
            mixed ^= multiplier.wrapping_mul(token);
        }
        (head.first_row + mixed % head.rows) as usize
    }
}
