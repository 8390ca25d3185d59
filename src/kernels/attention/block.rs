//! The two products of a block of queries, in the kernel's tiles.

use std::ops::Range;

use super::AttentionShape;
use crate::kernels::tile::MAX_TILE_ROWS;
use crate::kernels::{Arithmetic, Kernel, Tile};

/// The most queries in a block, which is rounded down to whole tiles.
pub const QUERY_BLOCK: usize = 48;
/// Words of keys or values that a block uses together: 128 KiB, which stay in the L2 cache.
const GROUP_WORDS: usize = 1 << 15;

/// The right side of a product.
pub struct PackedStrips<'a> {
    pub words: &'a [u32],
    pub strip_len: usize,
    pub arithmetic: Arithmetic,
    /// The step of each key. Values have none.
    pub steps: Vec<f32>,
}

/// One KV head of one sequence, for its tokens or for its pools.
pub struct PackedHead<'a> {
    pub keys: PackedStrips<'a>,   // (len / strip_width, key_len, strip_width)
    pub values: PackedStrips<'a>, // (value_len / strip_width, len, strip_width)
    pub len: usize,
    /// Tokens per key, if the keys are those of pools.
    pub pool_len: Option<usize>,
}

/// Scratch memory with one row for each query of a block.
pub struct BlockRows<'a> {
    values: &'a mut [f32], // (QUERY_BLOCK, stride)
    stride: usize,
}

impl<'a> BlockRows<'a> {
    pub fn split_off(memory: &mut &'a mut [f32], stride: usize) -> Self {
        let values = memory.split_off_mut(..QUERY_BLOCK * stride);
        Self {
            values: values.expect("the scratch memory was sized for it"),
            stride,
        }
    }

    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.stride]
    }
}

/// Consecutive queries of one head, with one set of keys.
pub struct QueryBlock<'a> {
    pub shape: &'a AttentionShape<'a>,
    pub kernel: Kernel,
    pub packed: &'a PackedHead<'a>,
    pub head: usize,
    pub positions: Range<usize>,
    pub query_steps: &'a [f32; QUERY_BLOCK],
}

/// The part of a product that one call of the kernel computes.
struct TileExtent {
    rows: Range<usize>,
    depth: Range<usize>,
    strips: Range<usize>,
    /// Whether the products are added to what is there.
    adds: bool,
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
        let positions = first + rows.start..first + rows.end;
        match self.packed.pool_len {
            None => self.shape.visible(positions, self.packed.len),
            Some(pool_len) => 0..positions.end / pool_len,
        }
    }

    pub fn keys_end(&self) -> usize {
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
    pub fn score(&self, queries: &BlockRows, scores: &mut BlockRows) {
        let strip_width = self.kernel.strip_width();
        let depth = self.packed.keys.arithmetic.words(self.shape.key_len);
        for group in self.strip_groups(self.keys_end(), depth) {
            for rows in self.tiles() {
                let keys = self.visible(&rows);
                let start = group.start.max(keys.start / strip_width);
                let end = group.end.min(keys.end.div_ceil(strip_width));
                if start < end {
                    let extent = TileExtent {
                        rows,
                        depth: 0..depth,
                        strips: start..end,
                        adds: false,
                    };
                    self.multiply(extent, queries, &self.packed.keys, scores);
                }
            }
        }
    }

    /// Gives a row's scores for the keys that it sees. The keys that only other rows of its tile see
    /// must get no weight from this one, so their scores are cleared.
    fn own_scores<'s>(
        &self,
        scores: &'s mut BlockRows,
        tile: &Range<usize>,
        row: usize,
    ) -> &'s mut [f32] {
        let tile_keys = self.visible(tile);
        let own_keys = self.visible(&(row..row + 1));
        let scores = scores.row_mut(row);
        scores[tile_keys.start..own_keys.start].fill(0.0);
        scores[own_keys.end..tile_keys.end].fill(0.0);
        let PackedStrips {
            arithmetic, steps, ..
        } = &self.packed.keys;
        let scores = &mut scores[own_keys.clone()];
        arithmetic.rescale_in_place(scores, &steps[own_keys], self.query_steps[row]);
        scores
    }

    /// Exponentiates the scores, and returns each row's softmax denominator. `pooled` has the same
    /// queries with the keys of pools, and their scores. `hide` first masks each position's scores.
    pub fn weigh(
        &self,
        scores: &mut BlockRows,
        mut pooled: Option<&mut (Self, BlockRows)>,
        hide: impl Fn(usize, &mut [f32], &mut [f32]),
    ) -> [f32; QUERY_BLOCK] {
        let mut totals = [0.0; QUERY_BLOCK];
        for tile in self.tiles() {
            for row in tile.clone() {
                let own = self.positions.start + row - self.visible(&(row..row + 1)).start;
                let of_tokens = self.own_scores(scores, &tile, row);
                let of_pools = match &mut pooled {
                    Some((block, scores)) => block.own_scores(scores, &tile, row),
                    None => &mut [],
                };
                hide(self.positions.start + row, of_tokens, of_pools);
                totals[row] = self.shape.weigh(of_tokens, of_pools, self.head, own);
            }
        }
        totals
    }

    /// Computes mixed = weights . values, over the keys that each tile sees. Pools add to what the
    /// tokens have left there.
    pub fn mix(&self, weights: &BlockRows, mixed: &mut BlockRows) {
        for group in self.strip_groups(self.shape.value_len, self.keys_end()) {
            for rows in self.tiles() {
                let extent = TileExtent {
                    depth: self.visible(&rows),
                    rows,
                    strips: group.clone(),
                    adds: self.packed.pool_len.is_some(),
                };
                if !extent.depth.is_empty() {
                    self.multiply(extent, weights, &self.packed.values, mixed);
                }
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
            resume: extent.adds,
            upcoming: &[],
        };
        self.kernel.multiply(right.arithmetic, tile);
    }
}
