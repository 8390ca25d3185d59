//! Attention in `f32`, with memory linear in the length of a sequence.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rayon::prelude::*;

use super::buffer::Buffer;
use super::pack::{interleave, strip_len};
use super::shared::{SharedRows, ascending};
use super::tile::{STRIP, TILE_ROWS};
use super::{Arithmetic, Kernel, Matrix, Scratch, Tile, math, vectorized};

const QUERY_BLOCK: usize = 8 * TILE_ROWS;
/// Keys or values that a block of queries uses together: 128 KiB, which stay in the L2 cache.
const GROUP_WORDS: usize = 1 << 15;

/// Makes one head's vector for a row at a position in its sequence, with norms and rotation applied.
pub trait HeadSource: Sync {
    /// Includes the scale of the scores.
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]);
    fn key(&self, row: usize, position: usize, kv_head: usize, out: &mut [f32]);
    fn value(&self, row: usize, kv_head: usize, out: &mut [f32]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadLayout {
    /// One row per token, with the heads in order.
    SideBySide,
    /// All tokens of the first head, then those of the next.
    Stacked,
}

#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    pub key_len: usize,
    pub value_len: usize,
    /// Whether a query is blind to the keys after it.
    pub is_causal: bool,
    /// How far back a query sees, in keys, its own included.
    pub window: Option<usize>,
    pub score_cap: Option<f32>,
    /// One more logit per head, with no value.
    pub sinks: Option<&'a [f32]>,
}

/// One KV head of one sequence.
struct Packed<'a> {
    /// Strips of [`STRIP`] keys.
    keys: &'a [u32],
    /// Strips of [`STRIP`] channels, as deep as the sequence is long.
    values: &'a [u32],
    sequence: Range<usize>,
}

impl Attention<'_> {
    /// The most memory that one thread takes, for sequences of `len` tokens.
    pub fn thread_bytes(&self, len: usize) -> usize {
        let (keys, values) = self.packed_lens(len);
        (keys + values) * 17 / 4 + 4 * QUERY_BLOCK * (len + self.key_len + self.value_len + 96)
    }

    fn packed_lens(&self, len: usize) -> (usize, usize) {
        (
            len.div_ceil(STRIP) * strip_len(self.key_len),
            self.value_len.div_ceil(STRIP) * strip_len(len),
        )
    }

    /// `sequences` are consecutive ranges of rows from 0. Gives up soon after `stop` is set.
    pub fn run(
        &self,
        kernel: Kernel,
        sequences: &[Range<usize>],
        source: &impl HeadSource,
        layout: HeadLayout,
        stop: &AtomicBool,
    ) -> Option<Matrix> {
        assert!(ascending(sequences) && self.heads.is_multiple_of(self.kv_heads));
        let rows = sequences.last().map_or(0, |last| last.end);
        let mut result = match layout {
            HeadLayout::SideBySide => Matrix::new(rows, self.heads * self.value_len),
            HeadLayout::Stacked => Matrix::new(self.heads * rows, self.value_len),
        };
        let shared = SharedRows::new(&mut result);
        let longest = sequences.iter().map(Range::len).max().unwrap_or(0);
        let (key_words, value_words) = self.packed_lens(longest);
        let (tasks, next_task) = (sequences.len() * self.kv_heads, AtomicUsize::new(0));
        let group = self.heads / self.kv_heads;
        let is_stopped = || stop.load(Ordering::Relaxed);
        (0..tasks.min(rayon::current_num_threads()))
            .into_par_iter()
            .for_each(|_| {
                let mut buffer = Buffer::new(key_words + value_words);
                let (keys, values) = buffer.split_at_mut(key_words);
                let claims = std::iter::repeat_with(|| next_task.fetch_add(1, Ordering::Relaxed));
                for task in claims.take_while(|&task| task < tasks && !is_stopped()) {
                    let (sequence, kv_head) =
                        (&sequences[task / self.kv_heads], task % self.kv_heads);
                    let packed = self.pack(source, sequence.clone(), kv_head, keys, values);
                    let blocks = sequence.len().div_ceil(QUERY_BLOCK);
                    (0..blocks * group)
                        .into_par_iter()
                        .with_max_len(1)
                        .for_each(|index| {
                            if is_stopped() {
                                return;
                            }
                            let (start, head) =
                                (index / group * QUERY_BLOCK, kv_head * group + index % group);
                            let positions = start..sequence.len().min(start + QUERY_BLOCK);
                            self.attend(kernel, source, &packed, head, positions, |row, mixed| {
                                let (row, column) = match layout {
                                    HeadLayout::SideBySide => (row, head * self.value_len),
                                    HeadLayout::Stacked => (head * rows + row, 0),
                                };
                                // SAFETY: each pair of row and head has its own place and belongs to one task.
                                unsafe { shared.part(row, column..column + self.value_len) }
                                    .copy_from_slice(mixed);
                            });
                        });
                }
            });
        (!is_stopped()).then_some(result)
    }

    fn pack<'b>(
        &self,
        source: &impl HeadSource,
        sequence: Range<usize>,
        kv_head: usize,
        keys: &'b mut [f32],
        values: &'b mut [f32],
    ) -> Packed<'b> {
        let (keys, len): (&mut [u32], _) = (bytemuck::cast_slice_mut(keys), sequence.len());
        let strips = keys
            .par_chunks_exact_mut(strip_len(self.key_len))
            .take(len.div_ceil(STRIP));
        strips.enumerate().for_each(|(index, strip)| {
            let stride = Matrix::stride_for(self.key_len);
            let mut rows = Scratch::new(STRIP * stride);
            for (position, row) in (index * STRIP..).zip(rows.chunks_exact_mut(stride)) {
                if position < len {
                    source.key(
                        sequence.start + position,
                        position,
                        kv_head,
                        &mut row[..self.key_len],
                    );
                } else {
                    row.fill(0.0);
                }
            }
            interleave(bytemuck::cast_slice(&rows), stride, self.key_len, strip);
        });
        let mut value = Scratch::new(self.value_len.next_multiple_of(STRIP));
        value.fill(0.0);
        for (position, row) in sequence.clone().enumerate() {
            source.value(row, kv_head, &mut value[..self.value_len]);
            for (strip, channels) in value.as_chunks::<STRIP>().0.iter().enumerate() {
                values[strip * strip_len(len) + position * STRIP..][..STRIP]
                    .copy_from_slice(channels);
            }
        }
        Packed {
            keys,
            values: bytemuck::cast_slice(values),
            sequence,
        }
    }

    /// The keys that any of the queries at `positions` sees, in a sequence of `len` tokens.
    fn visible(&self, positions: Range<usize>, len: usize) -> Range<usize> {
        let start = self
            .window
            .map_or(0, |window| (positions.start + 1).saturating_sub(window));
        start..if self.is_causal { positions.end } else { len }
    }

    fn attend(
        &self,
        kernel: Kernel,
        source: &impl HeadSource,
        packed: &Packed,
        head: usize,
        positions: Range<usize>,
        write: impl Fn(usize, &[f32]),
    ) {
        let len = packed.sequence.len();
        let keys_end = self.visible(positions.clone(), len).end;
        let [query_stride, score_stride, mixed_stride] =
            [self.key_len, keys_end, self.value_len].map(Matrix::stride_for);
        let mut scratch =
            Scratch::new(QUERY_BLOCK * (query_stride + Matrix::stride_for(len) + mixed_stride));
        let (queries, rest) = scratch.split_at_mut(QUERY_BLOCK * query_stride);
        let (mixed, scores) = rest.split_at_mut(QUERY_BLOCK * mixed_stride);
        for (position, query) in positions
            .clone()
            .zip(queries.chunks_exact_mut(query_stride))
        {
            source.query(
                packed.sequence.start + position,
                position,
                head,
                &mut query[..self.key_len],
            );
        }
        // For each tile: its first row in the block, and the keys that it needs.
        let tiles = (0..positions.len()).step_by(TILE_ROWS).map(|first| {
            let start = positions.start + first;
            (
                first,
                self.visible(start..positions.end.min(start + TILE_ROWS), len),
            )
        });
        let multiply =
            |left: &[f32], stride, first: usize, depth: Range<usize>, right, sums: &mut [f32]| {
                let left: &[u32] = bytemuck::cast_slice(left);
                let rows = std::array::from_fn(|row| {
                    &left[(first + row).min(positions.len() - 1) * stride..][depth.clone()]
                });
                let (panel, strip_len, strips, sums_stride): (&[u32], usize, Range<usize>, usize) =
                    right;
                let panel = &panel[strips.start * strip_len + depth.start * STRIP..];
                let sums = bytemuck::cast_slice_mut(
                    &mut sums[first * sums_stride + strips.start * STRIP..],
                );
                let tile = Tile {
                    rows,
                    panel,
                    strip_len,
                    strips: strips.len(),
                    sums,
                    sums_stride,
                    resume: false,
                    upcoming: rows,
                };
                kernel.multiply(Arithmetic::F32, tile);
            };
        let group_len = |depth: usize| (GROUP_WORDS / (depth * STRIP)).max(1).next_multiple_of(4);

        let step = group_len(self.key_len);
        for group in (0..keys_end.div_ceil(STRIP)).step_by(step) {
            for (first, keys) in tiles.clone() {
                let strips =
                    group.max(keys.start / STRIP)..(group + step).min(keys.end.div_ceil(STRIP));
                if !strips.is_empty() {
                    let right = (packed.keys, strip_len(self.key_len), strips, score_stride);
                    multiply(queries, query_stride, first, 0..self.key_len, right, scores);
                }
            }
        }

        let mut totals = [0.0; QUERY_BLOCK];
        for (first, keys) in tiles.clone() {
            for row in first..positions.len().min(first + TILE_ROWS) {
                let seen = self.visible(positions.start + row..positions.start + row + 1, len);
                let scores = &mut scores[row * score_stride..];
                scores[keys.start..seen.start].fill(0.0);
                scores[seen.end..keys.end].fill(0.0);
                totals[row] = self.weigh(&mut scores[seen], head);
            }
        }

        let (step, value_strips) = (group_len(keys_end), self.value_len.div_ceil(STRIP));
        for group in (0..value_strips).step_by(step) {
            for (first, keys) in tiles.clone() {
                let right = (
                    packed.values,
                    strip_len(len),
                    group..value_strips.min(group + step),
                    mixed_stride,
                );
                multiply(scores, score_stride, first, keys, right, mixed);
            }
        }
        for ((position, mixed), total) in positions
            .clone()
            .zip(mixed.chunks_exact_mut(mixed_stride))
            .zip(totals)
        {
            math::scale(&mut mixed[..self.value_len], 1.0 / total);
            write(packed.sequence.start + position, &mixed[..self.value_len]);
        }
    }

    /// Turns one query's scores into weights, and returns what they must be divided by.
    fn weigh(&self, scores: &mut [f32], head: usize) -> f32 {
        vectorized(
            #[inline(always)]
            || {
                if let Some(cap) = self.score_cap {
                    math::soft_cap(scores, cap);
                }
                let top = math::max(scores);
                match self.sinks {
                    None => math::exponentiate(scores, top),
                    Some(sinks) => {
                        let top = top.max(sinks[head]);
                        math::exponentiate(scores, top) + math::exp(sinks[head] - top)
                    }
                }
            },
        )
    }
}
