//! The order in which columns are rounded, and the factor of the covariance in that order.
//!
//! ```text
//! damped[k, k] = H[k, k] + damping · (H[k, k] + the median of the diagonal)
//! ```

use super::covariance::Evidence;
use crate::kernels::{self, Compute, Matrix, Triangle, math};

/// If most inputs are always zero, this share of the mean stands in for the median.
const LEAST_MEDIAN: f32 = 1e-4;
/// The fewer rows there are, the more of the covariance is chance. This is added with one row for each column.
const SCARCITY_DAMPING: f32 = 0.25;

pub struct ColumnOrder<'a> {
    evidence: &'a Evidence,
    /// This many neighbouring columns stay together.
    pub run_len: usize,
    /// Each place has its column here. Rounding starts at the last place, so the largest inputs are there: their
    /// errors cost most, and have the most columns left to make up for them.
    pub columns: Vec<usize>,
    /// These inputs have their columns in the same order.
    held_out: Matrix, // (rows, width)
    median: f32,
}

impl<'a> ColumnOrder<'a> {
    pub fn new(compute: Compute, evidence: &'a Evidence, run_len: usize) -> Self {
        let mut diagonal = evidence.covariance.diagonal();
        let width = diagonal.len();
        let energies: Vec<f32> = diagonal.chunks(run_len).map(math::sum).collect();
        let mut runs: Vec<usize> = (0..energies.len()).collect();
        runs.sort_by(|&a, &b| energies[a].total_cmp(&energies[b]));
        let columns: Vec<usize> = runs
            .iter()
            .flat_map(|run| run * run_len..(run + 1) * run_len)
            .collect();

        let inputs = &evidence.held_out;
        let held_out = compute
            .workspace
            .matrix_from_rows(inputs.rows(), width, |row, out| {
                for (out, &column) in out.iter_mut().zip(&columns) {
                    *out = inputs.row(row)[column];
                }
            });
        let mean = math::sum(&diagonal) / width as f32;
        let (_, median, _) = diagonal.select_nth_unstable_by(width / 2, f32::total_cmp);
        Self {
            evidence,
            run_len,
            columns,
            held_out,
            median: median.max(LEAST_MEDIAN * mean),
        }
    }

    pub fn held_out(&self) -> Vec<&[f32]> {
        (0..self.held_out.rows())
            .map(|row| self.held_out.row(row))
            .collect()
    }

    /// Gives `None` if there is no factor, as for inputs that are all zero, and after a stop.
    pub fn factor(&self, compute: Compute, damping: f32) -> Option<Triangle> {
        let covariance = &self.evidence.covariance;
        let width = covariance.size();
        let damping = damping + SCARCITY_DAMPING * width as f32 / self.evidence.rows.max(1) as f32;
        let damped = Triangle::from_rows(compute.workspace, width, |place, row| {
            if compute.is_stopped() {
                return;
            }
            let own = self.columns[place];
            for (entry, &column) in row.iter_mut().zip(&self.columns[place..]) {
                *entry = covariance.symmetric_at(own, column);
            }
            row[0] += damping * (row[0] + self.median);
        });
        kernels::cholesky(compute, damped)
    }
}
