//! Attention, with memory linear in the length of a sequence.
//!
//! For each query, over the keys `j` that it sees:
//!
//! ```text
//! score[j] = query . key[j], or cap * tanh(query . key[j] / cap), less slope * distance
//! out      = sum of exp(score[j]) * value[j] / (sum of exp(score[j]) + exp(sink))
//! ```
//!
//! The keys are those of tokens, and may also be those of pools of tokens. Beside 8-bit products, queries and
//! keys are multiplied in 16 bits. The weights stay in `f32`, since in a long context most would round to zero.
//!
//! A task packs the keys and values of one KV head of one sequence. Blocks of queries then go
//! through both products with the kernel's tiles.

mod block;
mod run;

use std::ops::Range;

use super::{Matrix, math, vectorized};

/// Makes one head's vector for a row at a position in its sequence, after norms and RoPE.
pub trait HeadSource: Sync {
    /// The query includes the scale of the scores.
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]);
    fn key(&self, row: usize, position: usize, kv_head: usize, out: &mut [f32]);
    fn value(&self, row: usize, kv_head: usize, out: &mut [f32]);

    /// Masks keys by setting their scores to −∞. Those of tokens start at the row's first visible key.
    fn hide(&self, _row: usize, _kv_head: usize, _of_tokens: &mut [f32], _of_pools: &mut [f32]) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadLayout {
    /// A result of shape (rows, heads * value_len).
    SideBySide,
    /// A result of shape (heads * rows, value_len), head by head.
    Stacked,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionShape<'a> {
    pub heads: usize,
    /// A divisor of `heads`.
    pub kv_heads: usize,
    pub key_len: usize,
    pub value_len: usize,
    /// Whether a query is blind to the keys after it.
    pub is_causal: bool,
    /// The sliding window in keys, the query's own included.
    pub window: Option<usize>,
    /// Tokens per piece in chunked attention, where a query sees no key of an earlier piece.
    pub piece_len: Option<usize>,
    pub score_cap: Option<f32>,
    /// Each head's ALiBi slope: the fall of a score per token of distance.
    pub slopes: Option<&'a [f32]>,
    /// Each head's attention sink: one more logit in the softmax, with no value.
    pub sinks: Option<&'a [f32]>,
}

/// Further keys for all heads, each of which stands for a pool of consecutive tokens and is its own
/// value. A query sees every pool that ends with its token or before it, whatever the window.
#[derive(Clone, Copy)]
pub struct PooledKeys<'a> {
    /// Tokens per pool.
    pub pool_len: usize,
    /// The complete pools of all sequences, in order.
    pub vectors: &'a Matrix, // (pools, key_len)
}

impl AttentionShape<'_> {
    /// The keys that any of the queries at `positions` sees, in a sequence of `len` tokens.
    fn visible(&self, positions: Range<usize>, len: usize) -> Range<usize> {
        let start = match self.window {
            Some(window) => (positions.start + 1).saturating_sub(window),
            None => 0,
        };
        let piece_start = self.piece_len.map_or(0, |len| positions.start / len * len);
        let end = if self.is_causal { positions.end } else { len };
        start.max(piece_start)..end
    }

    /// Exponentiates one query's scores, and returns the softmax denominator. `own` is the index of
    /// the query's own key. The scores of pools have no cap and no slope.
    fn weigh(&self, scores: &mut [f32], pooled: &mut [f32], head: usize, own: usize) -> f32 {
        vectorized(
            #[inline(always)]
            || {
                if let Some(cap) = self.score_cap {
                    math::soft_cap(scores, cap);
                }
                if let Some(slopes) = self.slopes {
                    for (key, score) in scores.iter_mut().enumerate() {
                        *score -= slopes[head] * key.abs_diff(own) as f32;
                    }
                }
                let sink = self.sinks.map(|sinks| sinks[head]);
                let mut top = math::max(scores);
                if let Some(sink) = sink {
                    top = top.max(sink);
                }
                let mut total = 0.0;
                if !pooled.is_empty() {
                    top = top.max(math::max(pooled));
                    total += math::exponentiate(pooled, top);
                }
                total += math::exponentiate(scores, top);
                total + sink.map_or(0.0, |sink| math::exp(sink - top))
            },
        )
    }
}
