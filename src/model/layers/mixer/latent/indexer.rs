//! The indexer of DeepSeek sparse attention (DSA), which selects the keys that each query attends to.
//!
//! ```text
//! score(key s) = Σₕ (indexer.proj · x)ₕ · relu(rope(indexer.attn_q_b · q_latent)ₕ · rope(norm(indexer.attn_k · xₛ)))
//! ```
//!
//! It keeps the best `top_k`, and is not run in a context no longer than that. Its matrices share MLA's inputs, so
//! they get imatrix entries either way.
//!
//! Some indexers first average the keys of each pool of tokens. Those are never run, so their families refuse a
//! longer context.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::kernels::{Matrix, math, vectorized};
use crate::model::layers::rope::Rope;
use crate::model::spec::{IndexerSpec, MlaSpec};
use crate::model::{Batch, Binder, Halt, Input, Norm, Pass, Shape, Site, Unused, Weight};

const PROJECTION: &str = "indexer.proj";
const KEY: &str = "indexer.attn_k";
const QUERY: &str = "indexer.attn_q_b";
const KEY_NORM: &str = "indexer.k_norm";
const POOL_GATE: &str = "indexer_compressor_gate";
const POOL_APE: &str = "indexer_compressor_ape";

/// Index in `Stream::shared` of the latest top-k mask, which layers without their own indexer reuse.
pub const TOP_K_MASK: usize = 0;

pub struct Indexer {
    key: Weight,        // (head_dim, width)
    projection: Weight, // (heads, width)
    query: Weight,      // (heads · head_dim, query rank)
    key_norm: Norm,
    rope: Arc<Rope>,
    top_k: usize,
}

impl Indexer {
    /// Binds the tensors, and returns an indexer only if it has to run. `query_rank` is MLA's `q_lora_rank`, if any.
    pub fn bind(
        binder: &mut Binder,
        spec: &MlaSpec,
        query_rank: Option<usize>,
    ) -> Result<Option<Self>> {
        let Some(indexer) = spec.indexer else {
            return Ok(None);
        };
        let has_mask = binder.shared_width(TOP_K_MASK).is_some();
        let IndexerSpec::Own {
            heads,
            head_dim,
            pool_len,
        } = indexer
        else {
            ensure!(
                spec.selection.is_none() || has_mask,
                "its first layer would reuse the indexer of an earlier one"
            );
            for kind in [PROJECTION, KEY, QUERY, KEY_NORM, POOL_GATE, POOL_APE] {
                binder.leave(kind, Unused::SharedIndexer);
            }
            return Ok(None);
        };
        let query_rank =
            query_rank.context("an indexer needs attn_q_a, but the file has attn_q")?;
        let query_shape = Shape::new(query_rank, heads * head_dim);
        let projection = binder.in_projection(PROJECTION, heads)?;
        let key = binder.in_projection(KEY, head_dim)?;
        let query = binder.weight(QUERY, Site::QueryLatent, query_shape)?;
        if let Some(pool_len) = pool_len {
            binder.in_projection(POOL_GATE, head_dim)?;
            binder.table(POOL_APE, Shape::new(head_dim, pool_len))?;
        }
        let Some(selection) = &spec.selection else {
            binder.vector(&format!("{KEY_NORM}.weight"), head_dim)?;
            binder.vector(&format!("{KEY_NORM}.bias"), head_dim)?;
            return Ok(None);
        };
        ensure!(
            spec.rope_dim <= head_dim,
            "RoPE cannot turn {} of the indexer's {head_dim} channels",
            spec.rope_dim
        );
        if !has_mask {
            binder.share(row_len(binder.context));
        }
        // These are multiplied in `f32`, like a router, since rounding could flip a near tie.
        Ok(Some(Self {
            key: key.exact(),
            projection: projection.exact(),
            query: query.exact(),
            key_norm: Norm::bind(binder, selection.key_norm, head_dim)?,
            rope: binder.rope(&selection.rope)?,
            top_k: selection.top_k,
        }))
    }

    /// All of it is in `f32`, and a query scores half of the context on average.
    pub fn work(&self, context: usize) -> f64 {
        let products = self.key.work() + self.projection.work() + self.query.work();
        2.0 * products + (self.query.rows * context) as f64
    }

    pub fn row_bytes(&self) -> usize {
        Matrix::<f32>::row_bytes(self.key.rows + self.projection.rows)
            + Matrix::<f32>::row_bytes(self.query.rows)
    }

    /// Computes each row's key after its norm and RoPE, followed by a weight for each head.
    pub fn keys(&self, pass: &Pass, x: &Input, batch: &Batch) -> Result<Matrix, Halt> {
        let mut keys = pass.project(x, [&self.key, &self.projection])?; // (rows, head_dim + heads)
        keys.update(0..x.rows(), |row, values| {
            let key = &mut values[..self.key.rows];
            self.key_norm.apply(key);
            self.rope.apply(key, batch.position(row));
        });
        Ok(keys)
    }

    /// Writes the batch's rows of the top-k mask, `choices`.
    pub fn choose(
        &self,
        pass: &Pass,
        query_latent: &Input,
        keys: &Matrix,
        batch: &Batch,
        choices: &mut Matrix,
    ) -> Result<(), Halt> {
        let mut queries = pass.project(query_latent, [&self.query])?; // (rows, heads, head_dim)
        queries.update(0..batch.rows.len(), |row, queries| {
            for query in queries.chunks_exact_mut(self.key.rows) {
                self.rope.apply(query, batch.position(row));
            }
        });
        let compute = pass.compute;
        choices.update(batch.rows.clone(), |row, out| {
            let position = batch.position(row);
            let mut scores = vec![0.0; position + 1];
            if position >= self.top_k && !compute.is_stopped() {
                self.score(queries.row(row), keys, row, &mut scores);
            }
            write_top_k(&scores, self.top_k, out);
        });
        Ok(())
    }

    /// Scores the keys from the start of the sequence up to `row`.
    fn score(&self, queries: &[f32], keys: &Matrix, row: usize, scores: &mut [f32]) {
        let head_dim = self.key.rows;
        let factors = &keys.row(row)[head_dim..];
        let first_row = row + 1 - scores.len();
        vectorized(
            #[inline(always)]
            || {
                for (index, score) in scores.iter_mut().enumerate() {
                    let key = &keys.row(first_row + index)[..head_dim];
                    for (query, factor) in queries.chunks_exact(head_dim).zip(factors) {
                        *score += factor * math::dot(query, key).max(0.0);
                    }
                }
            },
        );
    }
}

/// Mask bits per `f32`. The stream holds only floats, which are exact for integers of 24 bits.
const FLAGS: usize = 24;

/// Counts the floats in one query's mask.
fn row_len(context: usize) -> usize {
    context.div_ceil(FLAGS)
}

/// Writes the mask of the `top_k` highest scores.
fn write_top_k(scores: &[f32], top_k: usize, row: &mut [f32]) {
    row.fill(0.0);
    for key in best(scores, top_k) {
        row[key / FLAGS] += (1 << (key % FLAGS)) as f32;
    }
}

/// Sets the scores of the keys that `row` does not mark to −∞.
pub fn apply_mask(row: &[f32], scores: &mut [f32]) {
    for (&flags, scores) in row.iter().zip(scores.chunks_mut(FLAGS)) {
        for (bit, score) in scores.iter_mut().enumerate() {
            if flags as u32 & (1 << bit) == 0 {
                *score = f32::NEG_INFINITY;
            }
        }
    }
}

/// Selects the top k with a min-heap. ReLU makes ties at 0 common in a small indexer, and this heap breaks them as
/// llama.cpp does on Linux.
fn best(scores: &[f32], top_k: usize) -> Vec<usize> {
    let mut heap: Vec<_> = (0..top_k.min(scores.len())).collect();
    if scores.len() > top_k {
        for place in (0..top_k / 2).rev() {
            sift_down(&mut heap, place, scores);
        }
        for key in top_k..scores.len() {
            if scores[key] > scores[heap[0]] {
                heap[0] = key;
                sift_down(&mut heap, 0, scores);
            }
        }
    }
    heap
}

/// Restores the min-heap below `place`. Ties swap too, and of equal children the second rises.
fn sift_down(heap: &mut [usize], mut place: usize, scores: &[f32]) {
    loop {
        let mut child = 2 * place + 1;
        if child + 1 < heap.len() && scores[heap[child + 1]] <= scores[heap[child]] {
            child += 1;
        }
        if child >= heap.len() || scores[heap[child]] > scores[heap[place]] {
            return;
        }
        heap.swap(place, child);
        place = child;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_best_keys_stay_visible() {
        let scores: Vec<_> = (0..60).map(|key| (key * 37 % 60) as f32).collect();
        for top_k in [1, 2, 7, 24, 59, 60, 100] {
            let mut row = vec![f32::NAN; row_len(64)];
            write_top_k(&scores, top_k, &mut row);
            let mut visible = scores.clone();
            apply_mask(&row, &mut visible);
            for (score, visible) in scores.iter().zip(visible) {
                assert_eq!(visible == *score, *score >= 60.0 - top_k as f32);
            }
        }
    }
}
