//! Error feedback: each column of a weight makes up for the rounding errors of those rounded before it.
//!
//! With H = Uᵀ·U, a row's errors e = w − ŵ cost eᵀ·H·e = Σ zₖ², where
//!
//! ```text
//! zₖ = U[k, k] · eₖ + Σ U[k, j] · eⱼ     over j > k
//! ```
//!
//! So columns are rounded from the last to the first, and ŵₖ aims at wₖ + Σ U[k, j] · eⱼ / U[k, k]. A run of
//! columns that are rounded together aims at the values that make all of its z zero. Rows are independent, and
//! each takes one lane of the vectors.

use std::ops::Range;

use super::Triangle;
use crate::kernels::tile::{MAX_TILE_ROWS, Upcoming, strip_lines};
use crate::kernels::workspace::Buffer;
use crate::kernels::{Arithmetic, Compute, Kernel, Matrix, Tile, math, vectorized};

/// Weight rows that are rounded side by side.
pub const PANEL_ROWS: usize = 64;
/// Columns that get the feedback from all later blocks in one pass over the errors.
const BLOCK: usize = 96;
/// Columns that feed back to each other without the tiles. A multiple of every run's length.
const STEP: usize = 24;

/// One column of the panel's rows.
pub type ColumnValues = [f32; PANEL_ROWS];

/// The errors of [`PANEL_ROWS`] rows, packed for the tiles. They are always multiplied in `f32`.
pub struct ErrorPanel {
    kernel: Kernel,
    width: usize,
    words: Buffer<u32>, // (strips, width, strip_width)
}

impl ErrorPanel {
    /// The content is unspecified until it is written.
    pub fn new(compute: Compute, width: usize) -> Self {
        Self {
            kernel: compute.kernel,
            width,
            words: compute.workspace.buffer(PANEL_ROWS * strip_lines(width)),
        }
    }

    /// The most workspace bytes for one.
    pub fn bytes(width: usize) -> usize {
        Buffer::<u32>::bytes(PANEL_ROWS * strip_lines(width))
    }

    #[inline(always)]
    pub fn set(&mut self, column: usize, errors: &ColumnValues) {
        let words = bytemuck::cast_slice(errors);
        self.kernel
            .write_line(&mut self.words, self.width, column, words);
    }

    /// Σ (input · errors)² over all rows of `inputs` and of the panel.
    pub fn energy(&self, inputs: &Matrix) -> f64 {
        self.sum_over_products(inputs, |_, products| {
            vectorized(
                #[inline(always)]
                || math::sum_of_squares(products.as_flattened()),
            )
        })
    }

    /// Sums `term` over blocks of `inputs`. It gets a block's first row, and each row's products with the panel.
    pub fn sum_over_products(
        &self,
        inputs: &Matrix,
        mut term: impl FnMut(usize, &[ColumnValues]) -> f32,
    ) -> f64 {
        let mut total = 0.0;
        for (index, inputs) in Vec::from_iter(inputs.iter_rows()).chunks(BLOCK).enumerate() {
            let mut products = [[0.0; PANEL_ROWS]; BLOCK + MAX_TILE_ROWS];
            self.add_products(inputs, 0..self.width, &mut products);
            total += f64::from(term(index * BLOCK, &products[..inputs.len()]));
        }
        total
    }

    /// Fills the panel by rounding runs of `run_len` columns, which must divide 8 and the width.
    ///
    /// `round` gets a run's first column, and the corrections to add to its weights before they are
    /// rounded. It must replace the corrections by the errors.
    pub fn round_all(
        &mut self,
        factor: &Triangle,
        run_len: usize,
        round: &mut dyn FnMut(usize, &mut [ColumnValues]),
    ) {
        for block in pieces_backwards(0..self.width, BLOCK) {
            let mut sums = [[0.0; PANEL_ROWS]; BLOCK + MAX_TILE_ROWS];
            self.add_feedback(factor, block.clone(), block.end..self.width, &mut sums);
            for step in pieces_backwards(block.clone(), STEP) {
                let sums = &mut sums[step.start - block.start..];
                self.add_feedback(factor, step.clone(), step.end..block.end, sums);
                for run in pieces_backwards(step.clone(), run_len) {
                    let values = &mut sums[run.start - step.start..step.len()];
                    vectorized(
                        #[inline(always)]
                        || aim(factor, run.clone(), values),
                    );
                    round(run.start, &mut values[..run_len]);
                    for (column, errors) in run.zip(&*values) {
                        self.set(column, errors);
                    }
                }
            }
        }
    }

    /// Adds what the errors in `sources` feed back to each of the `targets`.
    fn add_feedback(
        &self,
        factor: &Triangle,
        targets: Range<usize>,
        sources: Range<usize>,
        sums: &mut [ColumnValues],
    ) {
        let from_sources = |target: usize| &factor.row(target)[sources.start - target..];
        let rows: Vec<_> = targets.map(from_sources).collect();
        self.add_products(&rows, sources, sums);
    }

    /// Adds each row's product with the panel's `columns` to its sums. `sums` must have room for
    /// whole tiles, and those past the last row are overwritten.
    fn add_products(&self, rows: &[&[f32]], columns: Range<usize>, sums: &mut [ColumnValues]) {
        let kernel = self.kernel;
        let tile_rows = kernel.tile_rows();
        // Half of the cache is left for the rows.
        let round_depth = kernel.cached_words() / (2 * PANEL_ROWS);
        for start in (0..columns.len()).step_by(round_depth) {
            let depth = start..columns.len().min(start + round_depth);
            let words_of = |row: usize| -> &[u32] {
                bytemuck::cast_slice(&rows[row.min(rows.len() - 1)][depth.clone()])
            };
            for top in (0..rows.len()).step_by(tile_rows) {
                let own: [_; MAX_TILE_ROWS] = std::array::from_fn(|row| words_of(top + row));
                let next: [_; MAX_TILE_ROWS] =
                    std::array::from_fn(|row| Upcoming::of(words_of(top + tile_rows + row)));
                let tile = Tile {
                    rows: &own[..tile_rows],
                    panel: &self.words[(columns.start + start) * kernel.strip_width()..],
                    strip_len: kernel.strip_len(self.width),
                    strips: PANEL_ROWS / kernel.strip_width(),
                    sums: bytemuck::cast_slice_mut(sums[top..].as_flattened_mut()),
                    sums_stride: PANEL_ROWS,
                    resume: true,
                    upcoming: &next[..tile_rows],
                };
                kernel.multiply(Arithmetic::F32, tile);
            }
        }
    }
}

/// Computes the corrections to a run's weights. `values` holds the run's feedback sums, which are
/// replaced, and then the errors of the step's later columns.
#[inline(always)]
fn aim(factor: &Triangle, run: Range<usize>, values: &mut [ColumnValues]) {
    for index in (0..run.len()).rev() {
        let row = factor.row(run.start + index);
        let mut sums = values[index];
        for (later, (values, &entry)) in
            (index + 1..).zip(values[index + 1..].iter().zip(&row[1..]))
        {
            // A later column of the run is not rounded yet, so its error is minus its correction.
            let weight = if later < run.len() { -entry } else { entry };
            math::add_scaled(&mut sums, values, weight);
        }
        math::scale(&mut sums, 1.0 / row[0]);
        values[index] = sums;
    }
}

fn pieces_backwards(whole: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = whole.end;
    whole
        .step_by(len)
        .rev()
        .map(move |start| start..end.min(start + len))
}
