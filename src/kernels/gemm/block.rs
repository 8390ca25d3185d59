//! Runs routes past a panel: in *blocks* that threads claim, and each block in *rounds* whose
//! weights fit the L2 cache.
//!
//! While a tile computes, it prefetches the next tile's rows, and in the last round its own place
//! in the result. The hardware prefetches the weights.

use std::ops::Range;

use super::panel::{PANEL_COLUMNS, Panel};
use super::{Finish, Route};
use crate::kernels::Scratch;
use crate::kernels::parallel::{self, TraceEvent};
use crate::kernels::shared::SharedRows;
use crate::kernels::tile::{Tile, Upcoming};

/// The most routes in a block.
const BLOCK_ROUTES: usize = 384;
/// Scratch bytes for the sums of a block.
pub const SUMS_BYTES: usize = BLOCK_ROUTES * PANEL_COLUMNS * size_of::<u32>();
/// The most runs that a tile prefetches.
const MOST_UPCOMING: usize = 64;

/// Part of the depth of some strips, which all tiles of a block multiply in turn.
pub struct Round<'a> {
    /// The index among Strassen's seven products, or 0 in a plain product.
    pub product: usize,
    /// The strips, from their first line on.
    pub strips: &'a [u32],
    /// Words from one strip to the next.
    pub strip_len: usize,
    /// The round's words of each row, and lines of each strip.
    pub words: Range<usize>,
    /// The first of a tile row's sums that the round writes.
    pub first_sum: usize,
    /// Whether it adds to those sums.
    pub resumes: bool,
    /// A change to each tile's sums after the round.
    pub after: Option<fn(&mut [u32])>,
}

/// Divides a depth evenly into runs of whole cache lines, which may be an eighth longer than
/// `usual` to save a round.
pub fn round_depths(depth: usize, usual: usize) -> impl Iterator<Item = Range<usize>> {
    let rounds = depth.div_ceil(usual + usual / 8);
    let len = depth.div_ceil(rounds).next_multiple_of(16);
    (0..depth)
        .step_by(len)
        .map(move |start| start..depth.min(start + len))
}

impl Panel<'_> {
    /// The plain product, in which each route is one row of a tile.
    pub fn multiply(&self, routes: &[Route], result: &SharedRows, taper: Taper) {
        let (kernel, operand) = (self.product.compute.kernel, self.product.operand);
        let depths = round_depths(self.depth, kernel.cached_words() / PANEL_COLUMNS);
        let rounds = depths.map(|words| Round {
            product: 0,
            strips: self.words,
            strip_len: kernel.strip_len(self.depth),
            first_sum: 0,
            resumes: words.start > 0,
            after: None,
            words,
        });
        let row = |index: usize, _| operand.words(routes[index].input as usize, self.arithmetic);
        self.multiply_in_rounds::<1>(routes, &Vec::from_iter(rounds), row, result, taper);
    }

    /// Each `ROUTES` routes share one row of a tile, which `row` gives for their index and a
    /// round's product. The routes must be of the part and the task that the panel was packed for.
    pub fn multiply_in_rounds<'r, const ROUTES: usize>(
        &self,
        routes: &[Route],
        rounds: &[Round],
        row: impl Fn(usize, usize) -> &'r [u32] + Sync,
        result: &SharedRows,
        taper: Taper,
    ) {
        let compute = self.product.compute;
        let (routes, _) = routes.as_chunks::<ROUTES>();
        let most = compute.kernel.rows_in_whole_tiles(BLOCK_ROUTES / ROUTES);
        let blocks = taper.blocks(routes.len(), most, compute.kernel.tile_rows());
        parallel::for_each(blocks, |block| {
            if !compute.is_stopped() {
                self.trace_traffic(block.len(), ROUTES, rounds);
                let row = |index, product| row(block.start + index, product);
                self.multiply_block(&routes[block.clone()], rounds, row, result);
            }
        });
    }

    fn multiply_block<'r, const ROUTES: usize>(
        &self,
        routes: &[[Route; ROUTES]],
        rounds: &[Round],
        row: impl Fn(usize, usize) -> &'r [u32],
        result: &SharedRows,
    ) {
        let kernel = self.product.compute.kernel;
        let tile_rows = kernel.tile_rows();
        let tiles = routes.len().div_ceil(tile_rows);
        let sums_stride = ROUTES * self.padded_columns();
        let tile_sums = tile_rows * sums_stride;
        // With one round, all tiles reuse the same sums, which then stay in the L1 cache.
        let carried_sums = if rounds.len() > 1 { tile_sums } else { 0 };
        let mut sums = Scratch::<u32>::with_len((tiles - 1) * carried_sums + tile_sums);
        let mut upcoming = Vec::with_capacity(MOST_UPCOMING);
        let mut rows = Vec::with_capacity((tiles + 1) * tile_rows);
        let row_in = |round: &Round, index| &row(index, round.product)[round.words.clone()];

        for (number, round) in rounds.iter().enumerate() {
            rows.clear();
            rows.extend((0..routes.len()).map(|index| row_in(round, index)));
            // A short tile repeats its last row, and the extra sums are never read.
            rows.resize(tiles * tile_rows, rows[routes.len() - 1]);
            let next_round = rounds.get(number + 1);
            if let Some(next) = next_round {
                rows.extend((0..tile_rows.min(routes.len())).map(|index| row_in(next, index)));
            }
            for (tile, routes) in routes.chunks(tile_rows).enumerate() {
                let routes = routes.as_flattened();
                let (rows, later_rows) = rows[tile * tile_rows..].split_at(tile_rows);
                upcoming.clear();
                for row in later_rows.iter().take(tile_rows) {
                    add_upcoming(&mut upcoming, Upcoming::of(row), round.words.len());
                }
                if next_round.is_none() {
                    for route in routes {
                        let out = result.upcoming(route.output as usize, &self.result_columns);
                        add_upcoming(&mut upcoming, out, round.words.len());
                    }
                }

                let sums = &mut sums[tile * carried_sums..][..tile_sums];
                let tile = Tile {
                    rows,
                    panel: &round.strips[round.words.start * kernel.strip_width()..],
                    strip_len: round.strip_len,
                    strips: self.strips / ROUTES,
                    sums: &mut sums[round.first_sum..],
                    sums_stride,
                    resume: round.resumes,
                    upcoming: &upcoming,
                };
                kernel.multiply(self.arithmetic, tile);
                if let Some(change) = round.after {
                    change(sums);
                }
                if next_round.is_none() {
                    // SAFETY: `Schedule::new` has checked that tasks differ in their columns or in
                    // their outputs, and that the routes of a part, which its blocks divide, have
                    // different outputs.
                    unsafe { self.write(routes, sums, result) };
                }
            }
        }
    }

    /// Reports the work of a block of `rows` tile rows to a tracer, if there is one.
    fn trace_traffic(&self, rows: usize, routes_per_row: usize, rounds: &[Round]) {
        let depth: usize = rounds.iter().map(|round| round.words.len()).sum();
        let columns = self.result_columns.len();
        let results = rows * routes_per_row * columns;
        let read = (rows + self.matrices * columns / routes_per_row) * depth;
        let reread = usize::from(self.product.finish == Finish::Add) * results;
        parallel::tell(TraceEvent::Traffic {
            bytes: (read + reread + results) * size_of::<u32>(),
            multiply_adds: results * self.matrices * self.product.operand.width(),
        });
    }
}

/// A tile prefetches no more than its `depth` of a run, so a longer one is cut up.
#[inline(always)]
fn add_upcoming(runs: &mut Vec<Upcoming>, mut rest: Upcoming, depth: usize) {
    while rest.words > 0 && runs.len() < MOST_UPCOMING {
        let words = rest.words.min(depth);
        runs.push(Upcoming { words, ..rest });
        rest.start = rest.start.wrapping_add(words);
        rest.words -= words;
    }
}

/// Sizes a panel's blocks by the work that is left, as in guided self-scheduling: large blocks move
/// the fewest bytes, and small ones at the end leave no thread waiting long.
#[derive(Clone, Copy)]
pub struct Taper {
    pub threads: usize,
    /// Panels that are worked on at once.
    pub workers: usize,
    /// About how many panels each worker has after this one.
    pub later_panels: usize,
}

impl Taper {
    /// Cuts `rows` into blocks of whole tiles. `most`, their limit, must be whole tiles too.
    fn blocks(self, rows: usize, most: usize, tile_rows: usize) -> Vec<Range<usize>> {
        let least = if self.threads == 1 {
            most
        } else {
            most.min(8 * tile_rows)
        };
        let mut blocks = vec![];
        let mut start = 0;
        while start < rows {
            let left = rows - start;
            let left_for_each = self.workers * (self.later_panels * rows + left) / self.threads;
            let wanted = (left_for_each * 2 / 3).clamp(least, most);
            let even = left.div_ceil(left.div_ceil(wanted));
            let end = rows.min(start + even.next_multiple_of(tile_rows));
            blocks.push(start..end);
            start = end;
        }
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lens(threads: usize, workers: usize, later_panels: usize, items: usize) -> Vec<usize> {
        let taper = Taper {
            threads,
            workers,
            later_panels,
        };
        let blocks = taper.blocks(items, 384, 6);
        assert!(blocks.windows(2).all(|pair| pair[0].end == pair[1].start));
        blocks.iter().map(Range::len).collect()
    }

    #[test]
    fn only_the_last_panels_of_several_threads_get_small_blocks() {
        assert_eq!(lens(1, 1, 0, 1000), [336, 336, 328]);
        assert_eq!(lens(8, 8, 1, 1000), [336, 336, 328]);
        let last = lens(128, 16, 0, 8192);
        assert_eq!(last.iter().sum::<usize>(), 8192);
        assert!(last[0] > 360 && last[last.len() - 8] <= 48, "{last:?}");
    }
}
