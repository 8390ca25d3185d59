//! Some rows of a quantized matrix, which one task rounds side by side and judges on the held-out set.

use super::nearest::{ColumnCodes, PointSearch, round_evenly, round_to_levels};
use super::order::ColumnOrder;
use crate::kernels::{
    ColumnValues, Compute, ErrorPanel, Matrix, PANEL_ROWS, Triangle, Workspace, math, vectorized,
};
use crate::quant::{Codebook, GRID_RUN, Levels, SCALE_GROUP};

/// Rows that are transposed together, so that whole cache lines are written.
const TRANSPOSED_ROWS: usize = 16;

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

/// Weight rows, transposed so that each takes one *lane* of the vectors. Spare lanes hold zeros.
pub struct RowPanel<'a> {
    compute: Compute<'a>,
    order: &'a ColumnOrder<'a>,
    codebook: Codebook,
    stored: Vec<Vec<u8>>,
    weights: Matrix,    // (width, lanes)
    codes: Matrix<u16>, // (width, lanes)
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
        Self {
            compute,
            order,
            codebook: matrix.codebook(),
            stored: rows.iter().map(|&row| matrix.read_stored(row)).collect(),
            weights: in_lanes(compute.workspace, width, rows.len(), &read_base),
            codes: compute.workspace.matrix(width, PANEL_ROWS),
            errors: ErrorPanel::new(compute, width),
        }
    }

    /// The most bytes that a thread takes for one.
    pub fn bytes(width: usize) -> usize {
        // The weights, and for a while the old values or the scales.
        let floats = 2 * Matrix::<f32>::row_bytes(PANEL_ROWS);
        // A stored row has under a byte per value, and `stored_bytes` copies it.
        let stored = 2 * PANEL_ROWS;
        let staged = (TRANSPOSED_ROWS + 4) * size_of::<f32>();
        let per_column = floats + Matrix::<u16>::row_bytes(PANEL_ROWS) + stored + staged;
        width * per_column + ErrorPanel::bytes(width) + 4 * Workspace::MATRIX_SLACK_BYTES
    }

    /// The sum of the squared products of the base's weights with the held-out set.
    pub(super) fn signal(&mut self) -> f64 {
        for (place, &column) in self.order.columns.iter().enumerate() {
            self.errors.set(place, lanes(&self.weights, column));
        }
        self.errors.energy(&self.order.held_out)
    }

    /// The same sum for the errors of the stored codes.
    pub(super) fn old_error(&mut self) -> f64 {
        let decode =
            |lane: usize, values: &mut [f32]| self.codebook.decode(&self.stored[lane], values);
        let (width, rows) = (self.weights.rows(), self.stored.len());
        let old = in_lanes(self.compute.workspace, width, rows, &decode);
        for (place, &column) in self.order.columns.iter().enumerate() {
            let mut errors = *lanes(&self.weights, column);
            math::add_scaled(&mut errors, old.row(column), -1.0);
            self.errors.set(place, &errors);
        }
        self.errors.energy(&self.order.held_out)
    }

    /// Chooses new codes, and returns that sum for their errors.
    pub(super) fn round(&mut self, factor: &Triangle) -> f64 {
        let scales = self.scales();
        let levels = self.codebook.levels;
        let search = match levels {
            Levels::Grid(grid) => Some(PointSearch::new(grid)),
            _ => None,
        };
        let mut codes: [ColumnCodes; GRID_RUN] = [[0; PANEL_ROWS]; GRID_RUN];
        let mut round_run = |place: usize, values: &mut [ColumnValues]| {
            let first = self.order.columns[place];
            let origins = lanes(&scales, first / SCALE_GROUP * 2);
            let steps = lanes(&scales, first / SCALE_GROUP * 2 + 1);
            vectorized(
                #[inline(always)]
                || {
                    for (column, values) in (first..).zip(&mut *values) {
                        let weights = lanes(&self.weights, column);
                        for lane in 0..PANEL_ROWS {
                            let aim = (weights[lane] + values[lane] - origins[lane]) / steps[lane];
                            // Without a step, all codes give the same value.
                            values[lane] = if steps[lane] == 0.0 { 0.0 } else { aim };
                        }
                    }
                    match levels {
                        Levels::Even { top } => round_evenly(top, &mut values[0], &mut codes[0]),
                        Levels::Uneven(levels) => {
                            round_to_levels(levels, &mut values[0], &mut codes[0])
                        }
                        Levels::Grid(_) => {}
                    }
                    if let Some(search) = &search {
                        search.round(&run_importance(factor, place), values, &mut codes);
                    }
                    for ((column, values), codes) in (first..).zip(values).zip(&codes) {
                        let weights = lanes(&self.weights, column);
                        for lane in 0..PANEL_ROWS {
                            values[lane] =
                                weights[lane] - (origins[lane] + steps[lane] * values[lane]);
                        }
                        self.codes.row_mut(column).copy_from_slice(codes);
                    }
                },
            );
        };
        self.errors
            .round_all(factor, self.order.run_len, &mut round_run);
        self.errors.energy(&self.order.held_out)
    }

    /// Puts the codes of the last [`Self::round`] into the stored rows.
    pub(super) fn accept_codes(&mut self) {
        let width = self.codes.rows();
        let mut staged = vec![0; TRANSPOSED_ROWS * width]; // (rows, width)
        for (first, rows) in (0..)
            .step_by(TRANSPOSED_ROWS)
            .zip(self.stored.chunks_mut(TRANSPOSED_ROWS))
        {
            // Each piece of the columns stays in the cache for all of these rows.
            for start in (0..width).step_by(SCALE_GROUP) {
                let columns: [_; SCALE_GROUP] = std::array::from_fn(|index| {
                    &self.codes.row(start + index)[first..][..TRANSPOSED_ROWS]
                });
                for lane in 0..TRANSPOSED_ROWS {
                    staged[lane * width + start..][..SCALE_GROUP]
                        .copy_from_slice(&columns.map(|codes| codes[lane]));
                }
            }
            for (row, codes) in rows.iter_mut().zip(staged.chunks_exact(width)) {
                self.codebook.encode(codes, row);
            }
        }
    }

    pub(super) fn stored_bytes(&self) -> Vec<u8> {
        self.stored.concat()
    }

    /// A row of origins and a row of steps for each group of [`SCALE_GROUP`] columns.
    fn scales(&self) -> Matrix {
        let width = self.weights.rows();
        let read = |lane: usize, values: &mut [f32]| {
            let scales = self.codebook.scales(&self.stored[lane], width);
            for (pair, scale) in values.as_chunks_mut().0.iter_mut().zip(scales) {
                *pair = [scale.origin, scale.step];
            }
        };
        let len = width / SCALE_GROUP * 2;
        in_lanes(self.compute.workspace, len, self.stored.len(), &read)
    }
}

#[inline(always)]
fn lanes(matrix: &Matrix, row: usize) -> &ColumnValues {
    matrix.row(row).try_into().expect("a row has all lanes")
}

/// Makes a matrix of shape (len, lanes), whose first `rows` lanes hold what `read` writes for each.
fn in_lanes(
    workspace: &Workspace,
    len: usize,
    rows: usize,
    read: &dyn Fn(usize, &mut [f32]),
) -> Matrix {
    let mut matrix = workspace.matrix(len, PANEL_ROWS);
    // The padding keeps the rows out of each other's cache sets.
    let stride = len + TRANSPOSED_ROWS;
    let mut staged = vec![0.0; TRANSPOSED_ROWS * stride];
    for first in (0..PANEL_ROWS).step_by(TRANSPOSED_ROWS) {
        for (lane, values) in (first..).zip(staged.chunks_exact_mut(stride)) {
            if lane < rows {
                read(lane, &mut values[..len]);
            } else {
                values.fill(0.0);
            }
        }
        let by_lane: [_; TRANSPOSED_ROWS] =
            std::array::from_fn(|lane| &staged[lane * stride..][..len]);
        for index in 0..len {
            matrix.row_mut(index)[first..][..TRANSPOSED_ROWS]
                .copy_from_slice(&by_lane.map(|values| values[index]));
        }
    }
    matrix
}

/// The cost of a squared error in each column of a run, after the feedback to the other runs.
fn run_importance(factor: &Triangle, place: usize) -> [f32; GRID_RUN] {
    let mut importance = [0.0; GRID_RUN];
    for index in 0..GRID_RUN {
        math::add_squares(&mut importance[index..], factor.row(place + index));
    }
    importance
}
