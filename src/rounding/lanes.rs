//! Some rows of weights, transposed so that each takes one *lane* of the vectors, and their stored form.

use super::nearest::{ColumnCodes, Nearest};
use super::scales::ScaleSearch;
use crate::kernels::{ColumnValues, Matrix, PANEL_ROWS, Workspace, math, vectorized};
use crate::quant::{Codebook, GRID_RUN, SCALE_GROUP};

/// Rows that are transposed together, so that whole cache lines are written.
pub const TRANSPOSED_ROWS: usize = 16;
/// The least importance of a column, as a share of the mean.
const LEAST_IMPORTANCE: f32 = 1e-6;

pub struct LaneRows<'a> {
    workspace: &'a Workspace,
    pub codebook: Codebook,
    nearest: Nearest,
    /// The bytes of each row.
    pub stored: Vec<Vec<u8>>,
    /// Spare lanes hold zeros.
    pub weights: Matrix, // (width, lanes)
    codes: Matrix<u16>, // (width, lanes)
}

/// Quantizes up to [`PANEL_ROWS`] rows that `read` writes, without error feedback. Gives their bytes, and the sum of
/// their squared errors, weighted by the columns' `importance`.
pub fn quantize_plainly(
    workspace: &Workspace,
    codebook: Codebook,
    importance: &[f32],
    rows: usize,
    read: &dyn Fn(usize, &mut [f32]),
) -> (Vec<u8>, f64) {
    let importance = with_mean_of_one(importance);
    let mut panel = LaneRows::new(
        workspace,
        codebook,
        importance.len(),
        vec![vec![]; rows],
        read,
    );
    panel.choose_scales(&importance);
    let scales = panel.scales();
    let mut error = 0.0;
    for (first, importance) in (0..).step_by(GRID_RUN).zip(importance.chunks(GRID_RUN)) {
        let mut errors = [[0.0; PANEL_ROWS]; GRID_RUN];
        panel.round_run(&scales, first, importance, &mut errors);
        for (errors, importance) in errors.iter().zip(importance) {
            error += f64::from(importance * math::sum_of_squares(errors));
        }
    }
    panel.accept_codes();
    (panel.stored.concat(), error)
}

pub fn with_mean_of_one(importance: &[f32]) -> Vec<f32> {
    let mean = math::sum(importance) / importance.len() as f32;
    let scaled = |value: &f32| {
        if mean.is_normal() {
            value / mean + LEAST_IMPORTANCE
        } else {
            1.0
        }
    };
    importance.iter().map(scaled).collect()
}

impl<'a> LaneRows<'a> {
    /// `read` writes the weights for each of the `stored` rows.
    pub fn new(
        workspace: &'a Workspace,
        codebook: Codebook,
        width: usize,
        stored: Vec<Vec<u8>>,
        read: &dyn Fn(usize, &mut [f32]),
    ) -> Self {
        Self {
            workspace,
            codebook,
            nearest: Nearest::new(codebook.levels),
            weights: in_lanes(workspace, width, stored.len(), read),
            stored,
            codes: workspace.matrix(width, PANEL_ROWS),
        }
    }

    /// Replaces the stored rows by new scales for the weights, with no codes yet.
    pub fn choose_scales(&mut self, importance: &[f32]) {
        let ty = self.codebook.ty();
        let search = ScaleSearch::new(self.codebook, &self.nearest);
        self.stored.iter_mut().for_each(Vec::clear);
        for (first, importance) in (0..)
            .step_by(ty.block_len())
            .zip(importance.chunks(ty.block_len()))
        {
            let columns = first..first + ty.block_len();
            let block = Vec::from_iter(columns.map(|column| *lanes(&self.weights, column)));
            for (row, scales) in self
                .stored
                .iter_mut()
                .zip(search.block_scales(&block, importance))
            {
                let start = row.len();
                row.resize(start + ty.block_bytes(), 0);
                (self.codebook.scaling.write)(&scales, &mut row[start..]);
            }
        }
    }

    /// Chooses the codes of up to [`GRID_RUN`] columns from `first` on. `values` holds the corrections to their
    /// weights, and is replaced by their errors.
    pub fn round_run(
        &mut self,
        scales: &Matrix,
        first: usize,
        importance: &[f32],
        values: &mut [ColumnValues],
    ) {
        let origins = lanes(scales, first / SCALE_GROUP * 2);
        let steps = lanes(scales, first / SCALE_GROUP * 2 + 1);
        let mut codes: [ColumnCodes; GRID_RUN] = [[0; PANEL_ROWS]; GRID_RUN];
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
                self.nearest.round(importance, values, &mut codes);
                for ((column, values), codes) in (first..).zip(values).zip(&codes) {
                    let weights = lanes(&self.weights, column);
                    for lane in 0..PANEL_ROWS {
                        values[lane] = weights[lane] - (origins[lane] + steps[lane] * values[lane]);
                    }
                    self.codes.row_mut(column).copy_from_slice(codes);
                }
            },
        );
    }

    /// Puts the codes that were chosen last into the stored rows.
    pub fn accept_codes(&mut self) {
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

    /// A row of origins and a row of steps for each group of [`SCALE_GROUP`] columns.
    pub fn scales(&self) -> Matrix {
        let width = self.weights.rows();
        let read = |lane: usize, values: &mut [f32]| {
            let scales = self.codebook.scales(&self.stored[lane], width);
            for (pair, scale) in values.as_chunks_mut().0.iter_mut().zip(scales) {
                *pair = [scale.origin, scale.step];
            }
        };
        let len = width / SCALE_GROUP * 2;
        in_lanes(self.workspace, len, self.stored.len(), &read)
    }
}

#[inline(always)]
pub fn lanes(matrix: &Matrix, row: usize) -> &ColumnValues {
    matrix.row(row).try_into().expect("a row has all lanes")
}

/// Makes a matrix of shape (len, lanes), whose first `rows` lanes hold what `read` writes for each.
pub fn in_lanes(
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
