//! Gathers the activation rows of successive tiles, without allocating.

use super::kernel::{Kernel, MAX_TILE_ROWS};

/// The rows of the tile that is computed now, and those of the next, which it prefetches.
pub struct RowQueue<'a> {
    /// The two tiles take turns, so that advancing copies nothing.
    tiles: [[&'a [u32]; MAX_TILE_ROWS]; 2],
    newest: usize,
    tile_rows: usize,
}

impl<'a> RowQueue<'a> {
    #[inline]
    pub fn new(kernel: Kernel) -> Self {
        Self {
            tiles: [[&[]; MAX_TILE_ROWS]; 2],
            newest: 0,
            tile_rows: kernel.tile_rows(),
        }
    }

    /// Makes the upcoming tile the current one, and gathers the next from the first few `items`. If
    /// they are too few for a tile, the last is repeated, and its extra sums are never read.
    #[inline(always)]
    pub fn push<T>(&mut self, items: &[T], row_of: impl Fn(&T) -> &'a [u32]) {
        self.newest ^= 1;
        let rows = &mut self.tiles[self.newest][..self.tile_rows];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = row_of(&items[index.min(items.len() - 1)]);
        }
    }

    #[inline(always)]
    pub fn current(&self) -> &[&'a [u32]] {
        &self.tiles[self.newest ^ 1][..self.tile_rows]
    }

    #[inline(always)]
    pub fn upcoming(&self) -> &[&'a [u32]] {
        &self.tiles[self.newest][..self.tile_rows]
    }
}
