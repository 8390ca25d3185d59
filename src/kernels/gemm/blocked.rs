//! The plain product of rows with one panel.
//!
//! ```text
//! sums[row, column] = sum over blocks of the depth of rows[row, block] . panel[column, block]
//! ```

use super::output::PanelOutput;
use super::panel::PANEL_COLUMNS;
use super::part::Route;
use super::rounds::{Round, Scheme, depth_blocks, multiply_block};
use super::taper::Taper;
use crate::kernels::compute::Compute;
use crate::kernels::parallel;

/// A block has at most as many whole tiles as fit in this many rows.
const ROW_BLOCK: usize = 384;
/// A thread takes this much scratch memory for the sums of a block.
pub const SUMS_BYTES: usize = ROW_BLOCK * PANEL_COLUMNS * size_of::<u32>();

struct Plain<'a> {
    output: &'a PanelOutput<'a>,
    rounds: Vec<Round<'a>>,
}

/// Runs the rows past the panel in blocks, which idle threads can take.
pub fn multiply(compute: Compute, output: &PanelOutput, routes: &[Route], taper: Taper) {
    let panel = output.panel;
    let round_depth = compute.kernel.cached_words() / PANEL_COLUMNS;
    let rounds = depth_blocks(panel.packing.depth(), round_depth).map(|words| Round {
        strips: panel.words,
        strip_len: panel.packing.strip_len(),
        first_sum: 0,
        resumes: words.start > 0,
        words,
    });
    let scheme = Plain {
        output,
        rounds: rounds.collect(),
    };
    let most = compute.kernel.rows_in_whole_tiles(ROW_BLOCK);
    let blocks = taper.blocks(routes.len(), most, compute.kernel.tile_rows());
    parallel::for_each(blocks, |block| {
        if !compute.is_stopped() {
            output.note_traffic(block.len(), 1.0);
            multiply_block(&scheme, &routes[block], output);
        }
    });
}

impl Scheme for Plain<'_> {
    type Item = Route;

    fn rounds(&self) -> &[Round<'_>] {
        &self.rounds
    }

    fn strips(&self) -> usize {
        self.output.panel.strips
    }

    fn routes(route: &Route) -> &[Route] {
        std::slice::from_ref(route)
    }

    #[inline(always)]
    fn row(&self, route: &Route, _: usize) -> &[u32] {
        let arithmetic = self.output.panel.packing.arithmetic;
        self.output.operand.words(route.input as usize, arithmetic)
    }
}
