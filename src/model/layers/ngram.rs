//! A hashed n-gram embedding e, which each residual stream Xᵢ takes in through a gate.
//!
//! ```text
//! sᵢ = norm(ple_key · e)ᵢ · norm(Xᵢ) / √width
//! Vᵢ = σ(sign(sᵢ) · √|sᵢ|) · ple_value · e
//! yᵢ = Vᵢ + silu(conv(norm(Vᵢ)))
//! ```
//!
//! Each norm has weights for each stream, and conv is a dilated causal convolution of each channel. DeepSeek's Engram
//! has yᵢ = Vᵢ, one matrix `engram_kv` for keys and value, and the weights of both norms in `engram_gate`.

use std::iter::repeat;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::mixer::Mixer;
use super::mixer::convolution::{Convolution, History};
use crate::kernels::{Matrix, Scratch, math, vectorized};
use crate::model::spec::{NgramHashSpec, NgramHeadSpec, NgramSpec};
use crate::model::{
    Batch, Binder, Footprint, Halt, Norm, Normed, Pass, Sequences, Shape, Site, Weight,
};

/// The floor of a non-zero score's magnitude.
const MIN_SCORE: f32 = 1e-6;

pub struct Ngram {
    table: NgramTable,
    key: Weight,   // (streams · width, heads · head_dim)
    value: Weight, // (width, heads · head_dim)
    key_norm: Norm,
    query_norm: Norm,
    /// The norm on Vᵢ, and the convolution after it.
    convolution: Option<(Norm, Convolution)>,
}

impl Ngram {
    pub fn bind(binder: &mut Binder, spec: &NgramSpec, streams: usize) -> Result<Self> {
        let width = binder.width;
        let channels = streams * width;
        let table = NgramTable::bind(binder, &spec.hash, spec.head_dim)?;
        let len = table.embedding_len();
        let Some(taps) = spec.conv_kernel else {
            let both =
                binder.weight("engram_kv", Site::Ngram, Shape::new(len, channels + width))?;
            return Ok(Self {
                table,
                key: both.slice(0..channels),
                value: both.slice(channels..channels + width),
                key_norm: Norm::rms(binder.vector("engram_gate.weight", channels)?, spec.epsilon),
                query_norm: Norm::rms(vec![1.0; channels], spec.epsilon),
                convolution: None,
            });
        };
        let convolution = Convolution::bind(binder, "ple_conv1d", channels, taps)?;
        let mut norm = |name: &str| -> Result<Norm> {
            Ok(Norm::rms(binder.vector(name, channels)?, spec.epsilon))
        };
        Ok(Self {
            table,
            key_norm: norm("ple_norm_key.weight")?,
            query_norm: norm("ple_norm_query.weight")?,
            convolution: Some((
                norm("ple_norm_conv.weight")?,
                convolution.dilated(spec.hash.multipliers.len()),
            )),
            key: binder.weight("ple_key", Site::Ngram, Shape::new(len, channels))?,
            value: binder.weight("ple_value", Site::Ngram, Shape::new(len, width))?,
        })
    }

    /// Replaces each Xᵢ of one token by Vᵢ.
    fn gate_value(&self, keys: &[f32], value: &[f32], streams: &mut [f32]) {
        let width = value.len();
        let mut normed_keys = Scratch::new(keys.len());
        normed_keys.copy_from_slice(keys);
        self.key_norm.apply_to_each(width, &mut normed_keys);
        self.query_norm.apply_to_each(width, streams);
        let keys = normed_keys.chunks_exact(width);
        vectorized(
            #[inline(always)]
            || {
                for (stream, key) in streams.chunks_exact_mut(width).zip(keys) {
                    let score = math::dot(key, stream) / (width as f32).sqrt();
                    stream.copy_from_slice(value);
                    math::scale(stream, math::sigmoid(signed_root(score)));
                }
            },
        );
    }
}

impl Mixer for Ngram {
    fn work(&self, _: usize) -> f64 {
        self.key.work() + self.value.work()
    }

    fn footprint(&self, _: usize) -> Footprint {
        let projected = Matrix::<f32>::row_bytes(self.key.rows + self.value.rows);
        Footprint::of_products(self.key.width, self.table.row_bytes() + projected)
    }

    fn run(
        &self,
        pass: &mut Pass,
        x: Normed,
        batch: &Batch,
        _: &mut [Matrix],
    ) -> Result<Matrix, Halt> {
        let rows = batch.rows.len();
        let channels = self.key.rows;
        let embedded = self.table.embed(pass, &batch.rows); // (rows, heads · head_dim)
        let embedded = pass.input(&self.key, embedded, &batch.rows)?;
        let projected = pass.project(&embedded, [&self.key, &self.value])?; // (rows, streams + 1, width)
        drop(embedded);

        // The shape is (rows, streams, width).
        let mut values = pass.matrix_from_rows(rows, x.residual.columns(), |row, out| {
            x.write_row(batch.rows.start + row, out);
            let (streams, carried) = out.split_at_mut(channels);
            carried.fill(0.0);
            let (keys, value) = projected.row(row).split_at(channels);
            self.gate_value(keys, value, streams);
        });
        drop(projected);
        let Some((value_norm, convolution)) = &self.convolution else {
            return Ok(values);
        };

        let normed = pass.matrix_from_rows(rows, channels, |row, out| {
            out.copy_from_slice(values.row(row));
            value_norm.apply_to_each(self.value.rows, out);
        });
        values.update(0..rows, |row, values| {
            let mut convolved = Scratch::new(channels);
            let history = History::up_to(&normed, batch, row);
            convolution.write_activated(&history, 0, 0, &mut convolved);
            math::add_scaled(values, &convolved, 1.0);
        });
        Ok(values)
    }
}

fn signed_root(score: f32) -> f32 {
    if score == 0.0 {
        return 0.0;
    }
    score.abs().max(MIN_SCORE).sqrt() * score.signum()
}

/// The hashed table of n-gram embeddings. For a token t₀ that follows t₁, t₂ and so on, a head for n tokens reads
///
/// ```text
/// row = first_row + (m₀·t₀ xor … xor mₙ₋₁·tₙ₋₁) mod rows        with products modulo 2⁶⁴
/// ```
struct NgramTable {
    hash: NgramHashSpec,
    table: Weight, // (rows of all heads, head_dim)
}

impl NgramTable {
    fn bind(binder: &mut Binder, hash: &NgramHashSpec, head_dim: usize) -> Result<Self> {
        let shape = Shape::with_any_rows(head_dim);
        let table = binder.globally(|binder| binder.biased_table("per_layer_token_embd", shape))?;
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

    /// Counts the channels of e, which has all heads side by side.
    fn embedding_len(&self) -> usize {
        self.hash.heads.len() * self.table.width
    }

    /// Workspace bytes per row of [`Self::embed`], without its output.
    fn row_bytes(&self) -> usize {
        Matrix::<f32>::row_bytes(self.table.width)
    }

    /// Puts the embeddings of all heads side by side, for the stream's `rows`.
    fn embed(&self, pass: &Pass, rows: &Range<usize>) -> Matrix {
        let sequences = pass.sequences;
        let len = self.table.width;
        let mut joined = pass.matrix(rows.len(), self.embedding_len());
        for (index, head) in self.hash.heads.iter().enumerate() {
            let found = pass.look_up(&self.table, 0..len, rows.clone(), |row| {
                self.row_of(head, sequences, row)
            });
            joined.update(0..rows.len(), |row, values| {
                let own = &mut values[index * len..][..len];
                own.copy_from_slice(found.row(row));
                math::scale(own, self.table.scales[0]);
            });
        }
        joined
    }

    /// Finds the table's row for the n-gram that ends in this row of the stream.
    fn row_of(&self, head: &NgramHeadSpec, sequences: &Sequences, row: usize) -> usize {
        let NgramHashSpec {
            padding, token_map, ..
        } = &self.hash;
        let id_of = |(distance, &token): (usize, &u32)| match token_map {
            Some(map) => map.get(token as usize).copied(),
            None => Some(token.into()).filter(|id| distance == 0 || id != padding),
        };
        let so_far = &sequences.tokens[row - sequences.position(row)..=row];
        let tokens = so_far
            .iter()
            .rev()
            .enumerate()
            .map_while(id_of)
            .chain(repeat(*padding));
        let mut mixed = 0;
        for (multiplier, token) in self.hash.multipliers[..head.tokens].iter().zip(tokens) {
            mixed ^= multiplier.wrapping_mul(token);
        }
        (head.first_row + mixed % head.rows) as usize
    }
}
