//! Attention in `f32`, with memory linear in the length of a sequence.
//!
//! For each query, over the keys `j` that it sees:
//!
//! ```text
//! score[j] = query . key[j], or cap * tanh(query . key[j] / cap), less slope * distance
//! out      = sum of exp(score[j]) * value[j] / (sum of exp(score[j]) + exp(sink))
//! ```
//!
//! A task packs the keys and values of one KV head of one sequence. Blocks of queries then go
//! through both products with the kernel's tiles.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::compute::Compute;
use super::math;
use super::matrix::{Matrix, stride_for};
use super::pool;
use super::scratch::Scratch;
use super::shared::{SharedRows, ascending};
use super::simd::vectorized;
use super::tile::kernel::{Arithmetic, Kernel, MAX_STRIP_WIDTH, MAX_TILE_ROWS, Tile, strip_lines};

/// A block has as many whole tiles of queries as fit in this many rows.
const QUERY_BLOCK: usize = 48;
/// A block of queries uses this many words of keys or values together. They are 128 KiB, which stay
/// in the L2 cache.
const GROUP_WORDS: usize = 1 << 15;

/// Makes one head's vector for a row at a position in its sequence, with norms and rotation
/// applied.
pub trait HeadSource: Sync {
    /// The query includes the scale of the scores.
    fn query(&self, row: usize, position: usize, head: usize, out: &mut [f32]);
    fn key(&self, row: usize, position: usize, kv_head: usize, out: &mut [f32]);
    fn value(&self, row: usize, kv_head: usize, out: &mut [f32]);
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

impl AttentionShape<'_> {
    /// The most memory that one thread takes, for sequences of `len` tokens and with any kernel. It
    /// counts the thread's scratch memory as well as what comes from the workspace.
    pub fn thread_bytes(&self, len: usize) -> usize {
        let keys = self.packed_keys_len(len, MAX_STRIP_WIDTH);
        let values = self.packed_values_len(len, MAX_STRIP_WIDTH);
        let packed_head = pool::buffer_bound((keys + values) * size_of::<f32>());

        let query_stride = stride_for::<f32>(self.key_len);
        let staged_keys = MAX_STRIP_WIDTH * query_stride;
        let queries = QUERY_BLOCK * query_stride;
        let scores = QUERY_BLOCK * sums_stride(len, MAX_STRIP_WIDTH);
        let mixed = QUERY_BLOCK * sums_stride(self.value_len, MAX_STRIP_WIDTH);
        packed_head + (staged_keys + queries + scores + mixed) * size_of::<f32>()
    }

    /// `sequences` are consecutive ranges of rows from 0. The result is `None` after a stop.
    pub fn run(
        &self,
        compute: Compute,
        sequences: &[Range<usize>],
        source: &impl HeadSource,
        layout: HeadLayout,
    ) -> Option<Matrix> {
        assert!(ascending(sequences) && self.heads.is_multiple_of(self.kv_heads));
        let rows = sequences.last().map_or(0, |last| last.end);
        let mut result = match layout {
            HeadLayout::SideBySide => compute.workspace.matrix(rows, self.heads * self.value_len),
            HeadLayout::Stacked => compute.workspace.matrix(self.heads * rows, self.value_len),
        };
        let run = AttentionRun {
            shape: self,
            compute,
            sequences,
            source,
            layout,
            rows,
            result: SharedRows::new(&mut result),
            next_task: AtomicUsize::new(0),
        };
        // Buffers belong to workers and not to tasks, so that there is at most one per thread.
        let workers = run.tasks().min(rayon::current_num_threads());
        (0..workers).into_par_iter().for_each(|_| run.work());
        if compute.is_stopped() {
            return None;
        }
        Some(result)
    }

    fn packed_keys_len(&self, len: usize, strip_width: usize) -> usize {
        len.next_multiple_of(strip_width) * strip_lines(self.key_len)
    }

    fn packed_values_len(&self, len: usize, strip_width: usize) -> usize {
        self.value_len.next_multiple_of(strip_width) * strip_lines(len)
    }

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

    /// Turns one query's scores into weights, and returns what they must be divided by. `own` is the
    /// place of the query's own key among the scores.
    fn weigh(&self, scores: &mut [f32], head: usize, own: usize) -> f32 {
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

/// The distance between rows of `columns` sums, with room for the whole strips that a tile writes.
fn sums_stride(columns: usize, strip_width: usize) -> usize {
    stride_for::<f32>(columns.next_multiple_of(strip_width))
}

/// What the workers of one call share.
struct AttentionRun<'a, S> {
    shape: &'a AttentionShape<'a>,
    compute: Compute<'a>,
    sequences: &'a [Range<usize>],
    source: &'a S,
    layout: HeadLayout,
    rows: usize,
    result: SharedRows<'a>,
    next_task: AtomicUsize,
}

/// The right side of a product.
struct PackedStrips<'a> {
    words: &'a [u32],
    strip_len: usize,
}

/// One KV head of one sequence.
struct PackedHead<'a> {
    keys: PackedStrips<'a>,   // (len / strip_width, key_len, strip_width)
    values: PackedStrips<'a>, // (value_len / strip_width, len, strip_width)
    sequence: Range<usize>,
    kv_head: usize,
}

impl<S: HeadSource> AttentionRun<'_, S> {
    fn tasks(&self) -> usize {
        self.sequences.len() * self.shape.kv_heads
    }

    /// Claims tasks until none is left.
    fn work(&self) {
        let strip_width = self.compute.kernel.strip_width();
        let longest = self.sequences.iter().map(Range::len).max().unwrap_or(0);
        let keys_len = self.shape.packed_keys_len(longest, strip_width);
        let values_len = self.shape.packed_values_len(longest, strip_width);
        let mut buffer = self.compute.workspace.buffer::<u32>(keys_len + values_len);
        let (keys, values) = buffer.split_at_mut(keys_len);
        loop {
            let task = self.next_task.fetch_add(1, Ordering::Relaxed);
            if task >= self.tasks() || self.compute.is_stopped() {
                return;
            }
            let sequence = &self.sequences[task / self.shape.kv_heads];
            let kv_head = task % self.shape.kv_heads;
            self.attend_all(&PackedHead {
                keys: self.pack_keys(sequence, kv_head, keys),
                values: self.pack_values(sequence, kv_head, values),
                sequence: sequence.clone(),
                kv_head,
            });
        }
    }

    fn pack_keys<'b>(
        &self,
        sequence: &Range<usize>,
        kv_head: usize,
        words: &'b mut [u32],
    ) -> PackedStrips<'b> {
        let kernel = self.compute.kernel;
        let strip_width = kernel.strip_width();
        let key_len = self.shape.key_len;
        let stride = stride_for::<f32>(key_len);
        let strip_len = kernel.strip_len(key_len);
        let strips = words
            .par_chunks_exact_mut(strip_len)
            .take(sequence.len().div_ceil(strip_width));
        strips.enumerate().for_each(|(index, strip)| {
            let mut keys = Scratch::new(strip_width * stride); // (strip_width, key_len)
            for (position, key) in (index * strip_width..).zip(keys.chunks_exact_mut(stride)) {
                if position < sequence.len() {
                    let row = sequence.start + position;
                    self.source.key(row, position, kv_head, &mut key[..key_len]);
                } else {
                    key.fill(0.0);
                }
            }
            kernel.pack(bytemuck::cast_slice(&keys), stride, key_len, strip);
        });
        PackedStrips { words, strip_len }
    }

    /// The sum runs over positions here, so a value is already one line of each strip.
    fn pack_values<'b>(
        &self,
        sequence: &Range<usize>,
        kv_head: usize,
        words: &'b mut [u32],
    ) -> PackedStrips<'b> {
        let strip_width = self.compute.kernel.strip_width();
        let strip_len = self.compute.kernel.strip_len(sequence.len());
        let value_len = self.shape.value_len;
        let mut value = Scratch::new(value_len.next_multiple_of(strip_width));
        value.fill(0.0);
        for (position, row) in sequence.clone().enumerate() {
            self.source.value(row, kv_head, &mut value[..value_len]);
            for (strip, line) in value.chunks_exact(strip_width).enumerate() {
                let start = strip * strip_len + position * strip_width;
                words[start..][..strip_width].copy_from_slice(bytemuck::cast_slice(line));
            }
        }
        PackedStrips { words, strip_len }
    }

    /// Runs the queries of all heads that share `packed`, in blocks that idle threads can take.
    fn attend_all(&self, packed: &PackedHead) {
        let len = packed.sequence.len();
        let block_len = self.compute.kernel.rows_in_whole_tiles(QUERY_BLOCK);
        let sharing_heads = self.shape.heads / self.shape.kv_heads;
        let blocks = 0..len.div_ceil(block_len) * sharing_heads;
        blocks.into_par_iter().with_max_len(1).for_each(|index| {
            if self.compute.is_stopped() {
                return;
            }
            let start = index / sharing_heads * block_len;
            self.attend(&QueryBlock {
                shape: self.shape,
                kernel: self.compute.kernel,
                packed,
                head: packed.kv_head * sharing_heads + index % sharing_heads,
                positions: start..len.min(start + block_len),
            });
        });
    }

    fn attend(&self, block: &QueryBlock) {
        let AttentionShape {
            key_len, value_len, ..
        } = *self.shape;
        let strip_width = block.kernel.strip_width();
        let sequence = &block.packed.sequence;
        let query_stride = stride_for::<f32>(key_len);
        let score_stride = sums_stride(block.keys_end(), strip_width);
        let mixed_stride = sums_stride(value_len, strip_width);
        // Every block asks for as much as the last needs, so that the scratch memory grows only
        // once.
        let widest_scores = sums_stride(sequence.len(), strip_width);
        let mut scratch = Scratch::new(QUERY_BLOCK * (query_stride + mixed_stride + widest_scores));
        let mut rest = &mut scratch[..];
        let mut queries = BlockRows::split_off(&mut rest, query_stride); // (queries, key_len)
        let mut mixed = BlockRows::split_off(&mut rest, mixed_stride); // (queries, value_len)
        let mut scores = BlockRows::split_off(&mut rest, score_stride); // (queries, keys)

        for (index, position) in block.positions.clone().enumerate() {
            let query = &mut queries.row_mut(index)[..key_len];
            self.source
                .query(sequence.start + position, position, block.head, query);
        }
        block.score(&queries, &mut scores);
        let totals = block.weigh(&mut scores);
        block.mix(&scores, &mut mixed);
        for (index, position) in block.positions.clone().enumerate() {
            let mixed = &mut mixed.row_mut(index)[..value_len];
            math::scale(mixed, 1.0 / totals[index]);
            self.write(sequence.start + position, block.head, mixed);
        }
    }

    fn write(&self, row: usize, head: usize, mixed: &[f32]) {
        let value_len = self.shape.value_len;
        let (row, column) = match self.layout {
            HeadLayout::SideBySide => (row, head * value_len),
            HeadLayout::Stacked => (head * self.rows + row, 0),
        };
        // SAFETY: each pair of row and head has its own place and belongs to one block of queries.
        unsafe { self.result.part(row, column..column + value_len) }.copy_from_slice(mixed);
    }
}

/// Scratch memory with one row for each query of a block.
struct BlockRows<'a> {
    values: &'a mut [f32], // (QUERY_BLOCK, stride)
    stride: usize,
}

impl<'a> BlockRows<'a> {
    fn split_off(memory: &mut &'a mut [f32], stride: usize) -> Self {
        let values = memory.split_off_mut(..QUERY_BLOCK * stride);
        Self {
            values: values.expect("the scratch memory was sized for it"),
            stride,
        }
    }

    #[inline]
    fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.stride]
    }
}

/// Consecutive queries of one head.
struct QueryBlock<'a> {
    shape: &'a AttentionShape<'a>,
    kernel: Kernel,
    packed: &'a PackedHead<'a>,
    head: usize,
    positions: Range<usize>,
}

/// The part of a product that one call of the kernel computes.
struct TileExtent {
    rows: Range<usize>,
    depth: Range<usize>,
    strips: Range<usize>,
}

impl QueryBlock<'_> {
    /// The rows of each tile, counted from the start of the block.
    fn tiles(&self) -> impl Iterator<Item = Range<usize>> {
        let rows = self.positions.len();
        let tile_rows = self.kernel.tile_rows();
        (0..rows)
            .step_by(tile_rows)
            .map(move |first| first..rows.min(first + tile_rows))
    }

    /// The keys that any of the block's `rows` sees.
    fn visible(&self, rows: &Range<usize>) -> Range<usize> {
        let first = self.positions.start;
        self.shape.visible(
            first + rows.start..first + rows.end,
            self.packed.sequence.len(),
        )
    }

    fn keys_end(&self) -> usize {
        self.visible(&(0..self.positions.len())).end
    }

    /// Divides the strips that hold `columns` of `depth` words into groups that fit the L2 cache.
    fn strip_groups(&self, columns: usize, depth: usize) -> impl Iterator<Item = Range<usize>> {
        let strip_width = self.kernel.strip_width();
        let strips = columns.div_ceil(strip_width);
        // The widest kernels take four strips in one step.
        let group_len = (GROUP_WORDS / (depth * strip_width))
            .max(1)
            .next_multiple_of(4);
        (0..strips)
            .step_by(group_len)
            .map(move |first| first..strips.min(first + group_len))
    }

    /// Computes scores = queries . keys, for the keys that each tile sees.
    fn score(&self, queries: &BlockRows, scores: &mut BlockRows) {
        let strip_width = self.kernel.strip_width();
        let key_len = self.shape.key_len;
        for group in self.strip_groups(self.keys_end(), key_len) {
            for rows in self.tiles() {
                let keys = self.visible(&rows);
                let start = group.start.max(keys.start / strip_width);
                let end = group.end.min(keys.end.div_ceil(strip_width));
                if start < end {
                    let extent = TileExtent {
                        rows,
                        depth: 0..key_len,
                        strips: start..end,
                    };
                    self.multiply(extent, queries, &self.packed.keys, scores);
                }
            }
        }
    }

    /// Turns scores into weights, and returns what each row's must be divided by.
    fn weigh(&self, scores: &mut BlockRows) -> [f32; QUERY_BLOCK] {
        let mut totals = [0.0; QUERY_BLOCK];
        for rows in self.tiles() {
            let tile_keys = self.visible(&rows);
            for row in rows {
                let own_keys = self.visible(&(row..row + 1));
                let scores = scores.row_mut(row);
                // The keys that only other rows of the tile see must get no weight from this one.
                scores[tile_keys.start..own_keys.start].fill(0.0);
                scores[own_keys.end..tile_keys.end].fill(0.0);
                let own = self.positions.start + row - own_keys.start;
                totals[row] = self.shape.weigh(&mut scores[own_keys], self.head, own);
            }
        }
        totals
    }

    /// Computes mixed = weights . values, over the keys that each tile sees.
    fn mix(&self, weights: &BlockRows, mixed: &mut BlockRows) {
        for group in self.strip_groups(self.shape.value_len, self.keys_end()) {
            for rows in self.tiles() {
                let extent = TileExtent {
                    depth: self.visible(&rows),
                    rows,
                    strips: group.clone(),
                };
                self.multiply(extent, weights, &self.packed.values, mixed);
            }
        }
    }

    #[inline]
    fn multiply(
        &self,
        extent: TileExtent,
        left: &BlockRows,
        right: &PackedStrips,
        out: &mut BlockRows,
    ) {
        let strip_width = self.kernel.strip_width();
        let left_words: &[u32] = bytemuck::cast_slice(left.values);
        let rows: &mut [&[u32]] = &mut [&[][..]; MAX_TILE_ROWS][..self.kernel.tile_rows()];
        for (index, words) in rows.iter_mut().enumerate() {
            // A short tile repeats its last row, and the extra sums are never read.
            let row = (extent.rows.start + index).min(extent.rows.end - 1);
            *words = &left_words[row * left.stride..][extent.depth.clone()];
        }
        let first_word = extent.strips.start * right.strip_len + extent.depth.start * strip_width;
        let first_sum = extent.rows.start * out.stride + extent.strips.start * strip_width;
        let tile = Tile {
            rows,
            panel: &right.words[first_word..],
            strip_len: right.strip_len,
            strips: extent.strips.len(),
            sums: bytemuck::cast_slice_mut(&mut out.values[first_sum..]),
            sums_stride: out.stride,
            resume: false,
            upcoming: rows,
        };
        self.kernel.multiply(Arithmetic::F32, tile);
    }
}
