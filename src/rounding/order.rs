//! The order in which columns are rounded, and the damped Hessian's Cholesky factor in that order.
//!
//! ```text
//! damped[k, k] = H[k, k] + damping · (H[k, k] + the median of the diagonal)
//! ```

use super::InputStatistics;
use crate::kernels::{self, Compute, Matrix, Triangle, math};

/// The median's floor as a share of the mean, for inputs in which most columns are always zero.
const LEAST_MEDIAN: f32 = 1e-4;
/// Extra damping times columns per input row, since a Hessian of few rows is mostly noise.
const SCARCITY_DAMPING: f32 = 0.25;

/// GPTQ's activation order: the columns with the largest inputs are rounded first, since their
/// errors cost most and then have the most columns left to make up for them.
pub struct ColumnOrder<'a> {
    pub inputs: &'a InputStatistics,
    /// Neighbouring columns that stay together.
    pub run_len: usize,
    /// The column at each place. Rounding goes from the last place to the first.
    pub columns: Vec<usize>,
    /// The held-out set, with its columns in this order.
    pub held_out: Matrix, // (rows, width)
    median: f32,
}

impl<'a> ColumnOrder<'a> {
    pub fn new(compute: Compute, inputs: &'a InputStatistics, run_len: usize) -> Self {
        let mut diagonal = inputs.hessian.diagonal();
        let width = diagonal.len();
        let energies: Vec<f32> = diagonal.chunks(run_len).map(math::sum).collect();
        let mut runs: Vec<usize> = (0..energies.len()).collect();
        runs.sort_by(|&a, &b| energies[a].total_cmp(&energies[b]));
        let columns: Vec<usize> = runs
            .iter()
            .flat_map(|run| run * run_len..(run + 1) * run_len)
            .collect();

        let reorder = |row: usize, out: &mut [f32]| {
            for (out, &column) in out.iter_mut().zip(&columns) {
                *out = inputs.held_out.row(row)[column];
            }
        };
        let held_out = compute
            .workspace
            .matrix_from_rows(inputs.held_out.rows(), width, reorder);
        let mean = math::sum(&diagonal) / width as f32;
        let (_, median, _) = diagonal.select_nth_unstable_by(width / 2, f32::total_cmp);
        Self {
            inputs,
            run_len,
            columns,
            held_out,
            median: median.max(LEAST_MEDIAN * mean),
        }
    }

    /// Gives `None` if there is no factor, as for inputs that are all zero, and after a stop.
    pub fn factor(&self, compute: Compute, damping: f32) -> Option<Triangle> {
        let hessian = &self.inputs.hessian;
        let width = hessian.size();
        let damping = damping + SCARCITY_DAMPING * width as f32 / self.inputs.rows.max(1) as f32;
        let damped = Triangle::with_extra_columns(
            compute.workspace,
            width,
            hessian.extra_columns(0).len(),
            |place, row| {
                if compute.is_stopped() {
                    return;
                }
                let own = self.columns[place];
                for (entry, &column) in row.iter_mut().zip(&self.columns[place..]) {
                    *entry = hessian.symmetric_at(own, column);
                }
                row[width - place..].copy_from_slice(hessian.extra_columns(own));
                row[0] += damping * (row[0] + self.median);
            },
        );
        kernels::cholesky(compute, damped)
    }
}
