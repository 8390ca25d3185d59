//! Takes a block of rows past a panel, in rounds whose weights fit the L2 cache.
//!
//! While a tile computes, it prefetches the next tile's rows, and in the last round its own place in
//! the result. The hardware foresees the reads of the weights.

use std::ops::Range;

use super::output::PanelOutput;
use super::part::Route;
use crate::kernels::scratch::Scratch;
use crate::kernels::tile::kernel::{Tile, Upcoming};

/// A tile prefetches no more runs than this.
const MOST_UPCOMING: usize = 64;

/// Some lines of some strips, which all tiles of a block multiply in turn.
pub struct Round<'a> {
    /// These start with the first line of the first strip.
    pub strips: &'a [u32],
    pub strip_len: usize,
    /// The round takes these lines, and these words of each row.
    pub words: Range<usize>,
    /// Its sums start here among those of a row.
    pub first_sum: usize,
    pub resumes: bool,
}

/// What a block's tiles are made of. An item gives each round one row.
pub trait Scheme: Sync {
    type Item;

    fn rounds(&self) -> &[Round<'_>];
    /// Each round has this many strips.
    fn strips(&self) -> usize;
    /// An item's sums become these rows of the result, one after the other.
    fn routes(item: &Self::Item) -> &[Route];
    /// Gives the whole row of which `round` takes some words.
    fn row(&self, item: &Self::Item, round: usize) -> &[u32];
    /// May change one tile's sums after a round.
    fn after_round(&self, _round: usize, _sums: &mut [u32]) {}
}

/// Divides a depth evenly into runs of whole cache lines, and lets them be an eighth longer than
/// `usual` rather than add another.
pub fn depth_blocks(depth: usize, usual: usize) -> impl Iterator<Item = Range<usize>> {
    let blocks = depth.div_ceil(usual + usual / 8);
    let len = depth.div_ceil(blocks).next_multiple_of(16);
    (0..depth)
        .step_by(len)
        .map(move |start| start..depth.min(start + len))
}

/// Computes the items and writes their results. There must be at least one.
pub fn multiply_block<S: Scheme>(scheme: &S, items: &[S::Item], output: &PanelOutput) {
    let packing = output.panel.packing;
    let tile_rows = packing.kernel.tile_rows();
    let tiles = items.len().div_ceil(tile_rows);
    let rounds = scheme.rounds();
    let sums_stride = S::routes(&items[0]).len() * output.panel.padded_columns();
    let tile_sums = tile_rows * sums_stride;
    // With one round no sums are carried, and the same few stay in the L1 cache.
    let carried_sums = if rounds.len() > 1 { tile_sums } else { 0 };
    let mut sums = Scratch::<u32>::with_len((tiles - 1) * carried_sums + tile_sums);
    let mut lookahead = Lookahead::new();

    // A short tile repeats its last row, and the extra sums are never read.
    let mut rows = Vec::with_capacity((tiles + 1) * tile_rows);
    for (number, round) in rounds.iter().enumerate() {
        rows.clear();
        rows.extend(
            items
                .iter()
                .map(|item| &scheme.row(item, number)[round.words.clone()]),
        );
        rows.resize(tiles * tile_rows, rows[items.len() - 1]);
        let next_round = rounds.get(number + 1);
        if let Some(next) = next_round {
            let first_tile = items.iter().take(tile_rows);
            rows.extend(first_tile.map(|item| &scheme.row(item, number + 1)[next.words.clone()]));
        }
        let is_last = next_round.is_none();
        for (tile, own) in items.chunks(tile_rows).enumerate() {
            let (rows, later_rows) = rows[tile * tile_rows..].split_at(tile_rows);
            lookahead.clear(round.words.len());
            for row in later_rows.iter().take(tile_rows) {
                lookahead.add(Upcoming::of(row));
            }
            if is_last {
                for route in own.iter().flat_map(S::routes) {
                    lookahead.add(output.upcoming(route));
                }
            }

            let sums = &mut sums[tile * carried_sums..][..tile_sums];
            let tile = Tile {
                rows,
                panel: &round.strips[round.words.start * packing.kernel.strip_width()..],
                strip_len: round.strip_len,
                strips: scheme.strips(),
                sums: &mut sums[round.first_sum..],
                sums_stride,
                resume: round.resumes,
                upcoming: &lookahead.runs[..lookahead.len],
            };
            packing.kernel.multiply(packing.arithmetic, tile);
            scheme.after_round(number, sums);
            if is_last {
                output.write(own.iter().flat_map(S::routes), sums);
            }
        }
    }
}

/// What one tile prefetches, in runs no longer than its depth.
struct Lookahead {
    runs: [Upcoming; MOST_UPCOMING],
    len: usize,
    depth: usize,
}

impl Lookahead {
    fn new() -> Self {
        Self {
            runs: [Upcoming::of(&[]); MOST_UPCOMING],
            len: 0,
            depth: 1,
        }
    }

    fn clear(&mut self, depth: usize) {
        self.len = 0;
        self.depth = depth;
    }

    #[inline(always)]
    fn add(&mut self, mut rest: Upcoming) {
        while rest.words > 0 && self.len < MOST_UPCOMING {
            let words = rest.words.min(self.depth);
            self.runs[self.len] = Upcoming { words, ..rest };
            self.len += 1;
            rest.start = rest.start.wrapping_add(words);
            rest.words -= words;
        }
    }
}
