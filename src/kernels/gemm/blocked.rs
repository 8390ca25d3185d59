//! The plain product of rows with one panel, in blocks that fit the caches.
//!
//! ```text
//! sums[row, column] = sum over blocks of the depth of rows[row, block] . panel[column, block]
//! ```

use std::ops::Range;

use super::output::PanelOutput;
use super::panel::{PLAIN_COLUMNS, Panel, WIDE_COLUMNS};
use super::part::Route;
use crate::kernels::compute::Compute;
use crate::kernels::parallel;
use crate::kernels::scratch::Scratch;
use crate::kernels::tile::kernel::Tile;
use crate::kernels::tile::rows::RowQueue;

/// This many words of [`PLAIN_COLUMNS`] weight rows are 256 KiB, which stay in the L2 cache.
const DEPTH_BLOCK: usize = 512;
/// A block has as many whole tiles as fit in this many rows.
const ROW_BLOCK: usize = 192;
/// A thread takes this much scratch memory for the sums of a block.
pub const SUMS_BYTES: usize = ROW_BLOCK * WIDE_COLUMNS * size_of::<u32>();

/// Runs the rows past the panel in blocks, which idle threads can take.
pub fn multiply(compute: Compute, output: &PanelOutput, routes: &[Route]) {
    let blocks = routes.chunks(compute.kernel.rows_in_whole_tiles(ROW_BLOCK));
    parallel::for_each(blocks, |block| {
        if !compute.is_stopped() {
            output.note_traffic(block.len(), 1.0);
            multiply_block(output, block);
        }
    });
}

/// Divides the depth evenly, and lets a block be an eighth too long rather than add another.
fn depth_block_len(panel: &Panel) -> usize {
    let depth = panel.packing.depth();
    let usual = DEPTH_BLOCK * PLAIN_COLUMNS / PLAIN_COLUMNS.max(panel.padded_columns());
    let blocks = depth.div_ceil(usual + usual / 8);
    depth.div_ceil(blocks).next_multiple_of(16)
}

fn multiply_block(output: &PanelOutput, routes: &[Route]) {
    let panel = output.panel;
    let kernel = panel.packing.kernel;
    let arithmetic = panel.packing.arithmetic;
    let tile_rows = kernel.tile_rows();
    let depth = panel.packing.depth();
    let block_len = depth_block_len(panel);
    let block_from = |start: usize| start..depth.min(start + block_len);
    let row_of = |route: &Route, words: Range<usize>| {
        &output.operand.words(route.input as usize, arithmetic)[words]
    };

    let mut sums = Scratch::<u32>::with_len(ROW_BLOCK * WIDE_COLUMNS); // (routes, WIDE_COLUMNS)
    let mut rows = RowQueue::new(kernel);
    rows.push(routes, |route| row_of(route, block_from(0)));
    for words in (0..depth).step_by(block_len).map(block_from) {
        let is_last = words.end == depth;
        for (index, tile_routes) in routes.chunks(tile_rows).enumerate() {
            let first = index * tile_rows;
            let later_routes = &routes[first + tile_routes.len()..];
            if later_routes.is_empty() {
                rows.push(routes, |route| row_of(route, block_from(words.end)));
            } else {
                rows.push(later_routes, |route| row_of(route, words.clone()));
            }
            if is_last {
                output.prefetch(tile_routes);
            }
            // With one depth block no sums are carried, and the same few stay in the L1 cache.
            let sums_row = if depth <= block_len { 0 } else { first };
            let sums = &mut sums[sums_row * WIDE_COLUMNS..][..tile_rows * WIDE_COLUMNS];
            let tile = Tile {
                rows: rows.current(),
                panel: &panel.words[words.start * kernel.strip_width()..],
                strip_len: panel.packing.strip_len(),
                strips: panel.strips,
                sums,
                sums_stride: WIDE_COLUMNS,
                resume: words.start > 0,
                upcoming: rows.upcoming(),
            };
            kernel.multiply(arithmetic, tile);
            if is_last {
                output.write(tile_routes, sums);
            }
        }
    }
}
