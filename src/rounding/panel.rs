//! Some rows of a quantized matrix, which one task rounds side by side and judges on the held-out set.

use super::lanes::{LaneRows, TRANSPOSED_ROWS, in_lanes, lanes, with_mean_of_one};
use super::order::ColumnOrder;
use crate::kernels::{
    ColumnValues, Compute, ErrorPanel, Matrix, PANEL_ROWS, Triangle, Workspace, math,
};
use crate::quant::{Codebook, GRID_RUN};

/// One matrix of a quantized tensor, with the base's weights for it.
pub trait QuantizedMatrix: Sync {
    fn codebook(&self) -> Codebook;
    fn rows(&self) -> usize;
    /// Decodes a row of the base.
    fn read_base(&self, row: usize, values: &mut [f32]);
    /// Gives a row as the quantizer stored it.
    fn read_stored(&self, row: usize) -> Vec<u8>;
    /// Writes the final bytes of some rows, from `first_row` on.
    fn write(&self, first_row: usize, bytes: &[u8]);
}

pub struct RowPanel<'a> {
    compute: Compute<'a>,
    order: &'a ColumnOrder<'a>,
    pub(super) rows: LaneRows<'a>,
    errors: ErrorPanel,
}

impl<'a> RowPanel<'a> {
    /// Takes up to [`PANEL_ROWS`] rows.
    pub(super) fn new(
        compute: Compute<'a>,
        order: &'a ColumnOrder,
        matrix: &dyn QuantizedMatrix,
        rows: &[usize],
    ) -> Self {
        let width = order.columns.len();
        let read_base = |lane: usize, values: &mut [f32]| matrix.read_base(rows[lane], values);
        let stored = rows.iter().map(|&row| matrix.read_stored(row)).collect();
        Self {
            compute,
            order,
            rows: LaneRows::new(
                compute.workspace,
                matrix.codebook(),
                width,
                stored,
                &read_base,
            ),
            errors: ErrorPanel::new(compute, width),
        }
    }

    /// The most bytes that a thread takes for one.
    pub fn bytes(width: usize) -> usize {
        // The weights, and for a while the old values, the moves or the scales.
        let floats = 2 * Matrix::<f32>::row_bytes(PANEL_ROWS);
        // A stored row has about a byte per value, and it is kept, replaced and copied.
        let stored = 3 * PANEL_ROWS;
        let staged = (TRANSPOSED_ROWS + 4) * size_of::<f32>();
        let per_column = floats + Matrix::<u16>::row_bytes(PANEL_ROWS) + stored + staged;
        width * per_column + ErrorPanel::bytes(width) + 4 * Workspace::MATRIX_SLACK_BYTES
    }

    /// The sum of the squared products of the base's weights with the held-out set.
    pub(super) fn signal(&mut self) -> f64 {
        for (place, &column) in self.order.columns.iter().enumerate() {
            self.errors.set(place, lanes(&self.rows.weights, column));
        }
        self.errors.energy(&self.order.held_out)
    }

    /// The same sum for the errors of the stored codes.
    pub(super) fn old_error(&mut self) -> f64 {
        let decode = |lane: usize, values: &mut [f32]| {
            self.rows.codebook.decode(&self.rows.stored[lane], values)
        };
        let (width, rows) = (self.rows.weights.rows(), self.rows.stored.len());
        let old = in_lanes(self.compute.workspace, width, rows, &decode);
        for (place, &column) in self.order.columns.iter().enumerate() {
            let mut errors = *lanes(&self.rows.weights, column);
            math::add_scaled(&mut errors, old.row(column), -1.0);
            self.errors.set(place, &errors);
        }
        self.errors.energy(&self.order.held_out)
    }

    /// Moves the weights so that their products make up for the misses, by ridge regression:
    ///
    /// ```text
    /// weights += share · H⁻¹ · Σ x · miss
    /// ```
    ///
    /// The share, from 0 to 1, is the one that does best on the held-out set. `first_row` is the panel's in its matrix.
    pub(super) fn follow(&mut self, factor: &Triangle, first_row: usize) {
        let (width, own) = (factor.size(), first_row..first_row + self.rows.stored.len());
        // The factor's extra columns are half of the solution. Substituting back is what error feedback does too.
        let mut moves = self.compute.workspace.matrix(width, PANEL_ROWS);
        self.errors.round_all(factor, 1, &mut |place, values| {
            math::scale(&mut values[0], -1.0);
            let halves = &factor.extra_columns(place)[own.clone()];
            math::add_scaled(&mut values[0], halves, 1.0 / factor.row(place)[0]);
            moves
                .row_mut(self.order.columns[place])
                .copy_from_slice(&values[0]);
        });
        let held_out = &self.order.inputs.held_out;
        let mut energy = 0.0;
        let agreement = self
            .errors
            .sum_over_products(&self.order.held_out, |first, products| {
                energy += f64::from(math::sum_of_squares(products.as_flattened()));
                let dot = |(row, products): (usize, &ColumnValues)| {
                    math::dot(&held_out.row(row)[width..][own.clone()], products)
                };
                (first..).zip(products).map(dot).sum()
            });
        let share = (agreement / energy) as f32;
        if share > 0.0 {
            for column in 0..width {
                math::add_scaled(
                    self.rows.weights.row_mut(column),
                    moves.row(column),
                    share.min(1.0),
                );
            }
        }
    }

    /// Chooses new scales, for what an error in each column costs after the feedback to the others.
    pub(super) fn rescale(&mut self, factor: &Triangle) {
        let mut importance = vec![0.0; factor.size()];
        for (place, &column) in self.order.columns.iter().enumerate() {
            importance[column] = factor.row(place)[0].powi(2);
        }
        self.rows.choose_scales(&with_mean_of_one(&importance));
    }

    /// Chooses new codes, and returns that sum for their errors.
    pub(super) fn round(&mut self, factor: &Triangle) -> f64 {
        let ColumnOrder {
            columns,
            run_len,
            held_out,
            ..
        } = self.order;
        let scales = self.rows.scales();
        self.errors
            .round_all(factor, *run_len, &mut |place, values| {
                let importance = run_importance(factor, place, *run_len);
                self.rows
                    .round_run(&scales, columns[place], &importance, values);
            });
        self.errors.energy(held_out)
    }
}

/// The cost of a squared error in each column of a run, after the feedback to the other runs.
fn run_importance(factor: &Triangle, place: usize, run_len: usize) -> [f32; GRID_RUN] {
    let mut importance = [0.0; GRID_RUN];
    for index in 0..run_len {
        math::add_squares(&mut importance[index..], factor.row(place + index));
    }
    importance
}
