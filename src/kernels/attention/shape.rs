//! What attention is asked to compute: its heads, and which keys a query sees and how it weighs them.

use std::ops::Range;

use crate::kernels::math;
use crate::kernels::matrix::Matrix;
use crate::kernels::simd::vectorized;

/// Makes one head's vector for a row at a position in its sequence, with norms and rotation
/// applied.
pub trait HeadSource: Sync {
    /// The query includes the scale of the scores.
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]);
    fn key(&self, row: usize, position: usize, kv_head: usize, out: &mut [f32]);
    fn value(&self, row: usize, kv_head: usize, out: &mut [f32]);

    /// May set the scores of keys that a row must not see to −∞. `scores` start at the first key that it would see.
    fn hide(&self, _row: usize, _scores: &mut [f32]) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadLayout {
    /// The result has the shape (rows, heads * value_len).
    SideBySide,
    /// The result has the shape (heads * rows, value_len), with all rows of the first head first.
    Stacked,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionShape<'a> {
    pub heads: usize,
    /// This must divide `heads`.
    pub kv_heads: usize,
    pub key_len: usize,
    pub value_len: usize,
    /// If this is set, a query is blind to the keys after it.
    pub is_causal: bool,
    /// A query sees this many keys back, its own included.
    pub window: Option<usize>,
    /// The sequence is cut into pieces of this length, and a query sees no key of an earlier piece.
    pub piece_len: Option<usize>,
    pub score_cap: Option<f32>,
    /// Each head's scores fall by its slope for every token of distance, as in ALiBi.
    pub slopes: Option<&'a [f32]>,
    /// Each head has one more logit here, which has no value.
    pub sinks: Option<&'a [f32]>,
}

/// Further keys for all heads, each of which stands for a pool of consecutive tokens and is its own
/// value. A query sees every pool that ends with its token or before it, whatever the window.
#[derive(Clone, Copy)]
pub struct PooledKeys<'a> {
    /// A pool has this many tokens.
    pub pool_len: usize,
    /// These are the whole pools of one sequence after another.
    pub vectors: &'a Matrix, // (pools, key_len)
}

impl AttentionShape<'_> {
    /// The keys that any of the queries at `positions` sees, in a sequence of `len` tokens.
    pub(super) fn visible(&self, positions: Range<usize>, len: usize) -> Range<usize> {
        let start = match self.window {
            Some(window) => (positions.start + 1).saturating_sub(window),
            None => 0,
        };
        let piece_start = self.piece_len.map_or(0, |len| positions.start / len * len);
        let end = if self.is_causal { positions.end } else { len };
        start.max(piece_start)..end
    }

    /// Turns one query's scores into weights, and returns what they must be divided by. `own` is the
    /// place of the query's own key among the scores. Those of pools have no cap and no slope.
    pub(super) fn weigh(
        &self,
        scores: &mut [f32],
        pooled: &mut [f32],
        head: usize,
        own: usize,
    ) -> f32 {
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
