//! Chooses the codes of a quantized matrix again, so that its products change least.
//!
//! The matrices that share an input try each damping of its Hessian on a few rows, and then round
//! all rows with their best. docs/refine.md has the method. A matrix whose inputs come with misses first moves its
//! weights to make up for those.

mod hessian;
mod lanes;
mod nearest;
mod order;
mod panel;
mod scales;
#[cfg(test)]
mod tests;

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

pub use self::hessian::{HeldOutSet, HessianSum, InputStatistics};
pub use self::lanes::quantize_plainly;
use self::order::ColumnOrder;
pub use self::panel::{QuantizedMatrix, RowPanel};
use crate::kernels::{self, Compute, PANEL_ROWS, Triangle, parallel};
use crate::quant::GRID_RUN;

/// The dampings, tried in turn while each beats the last. Smaller ones often win on the held-out
/// set, but only because it is more like the calibration text than any other text is.
pub const DAMPINGS: [f32; 3] = [2.0, 0.7, 0.25];
/// Weight rows that a trial rounds.
const TRIAL_ROWS: usize = 2 * PANEL_ROWS;

pub struct MatrixTask<'a> {
    pub matrix: &'a dyn QuantizedMatrix,
    /// The dampings to choose among: one value, or neighbours in [`DAMPINGS`].
    pub dampings: &'a [f32],
    /// Whether it gets new scales too. A matrix whose inputs come with misses needs them.
    pub rescales: bool,
}

/// Sums of squared products with the held-out set, over some weight rows. Checkpoints store these
/// fields by name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// The sum for the base's weights.
    pub signal: f64,
    /// The sum for the errors of the old codes.
    pub before: f64,
    /// The sum for the errors of the codes that were written.
    pub after: f64,
    /// Rows with new codes.
    pub refined_rows: usize,
}

impl AddAssign for Outcome {
    fn add_assign(&mut self, other: Self) {
        self.signal += other.signal;
        self.before += other.before;
        self.after += other.after;
        self.refined_rows += other.refined_rows;
    }
}

/// Writes every row of every matrix, and gives each one's damping and outcome, which do not depend
/// on the other matrices. After a stop, some rows are not written.
pub fn refine_matrices(
    compute: Compute,
    inputs: &InputStatistics,
    tasks: &[MatrixTask],
) -> Vec<(f32, Outcome)> {
    let mut searches: Vec<_> = tasks.iter().map(DampingSearch::new).collect();
    for run_len in [1, GRID_RUN] {
        let mut alike: Vec<_> = searches.iter_mut().collect();
        alike.retain(|search| search.matrix.codebook().run_len() == run_len);
        if !alike.is_empty() {
            let order = ColumnOrder::new(compute, inputs, run_len);
            refine_in_order(compute, &order, alike);
        }
    }
    let results = searches.iter().map(|search| (search.best, search.outcome));
    results.collect()
}

/// The most workspace bytes that [`refine_matrices`] takes, apart from each thread's [`RowPanel`].
pub fn refining_bytes(width: usize, held_out_rows: usize) -> usize {
    let held_out = HeldOutSet::bytes(width, held_out_rows);
    Triangle::bytes(width) + kernels::cholesky_bytes(width) + held_out
}

fn refine_in_order(compute: Compute, order: &ColumnOrder, mut searches: Vec<&mut DampingSearch>) {
    // Only one factor is kept at a time, since each is as large as the Hessian.
    let mut latest = None;
    for damping in DAMPINGS {
        let mut trying: Vec<_> = searches.iter_mut().collect();
        trying.retain(|search| search.untried.first() == Some(&damping));
        if trying.is_empty() {
            continue;
        }
        drop(latest.take());
        let (_, Some(factor)) = latest.insert((damping, order.factor(compute, damping))) else {
            break;
        };
        parallel::for_each(trying, |search| search.try_next(compute, order, factor));
    }

    // The least damping comes first, because its factor may be the one that is left.
    searches.sort_by(|a, b| a.best.total_cmp(&b.best));
    for alike in searches.chunk_by_mut(|a, b| a.best == b.best) {
        let damping = alike[0].best;
        latest.take_if(|(kept, _)| *kept != damping);
        let (_, factor) = latest.get_or_insert_with(|| (damping, order.factor(compute, damping)));
        parallel::for_each(alike, |search| {
            let rows: Vec<_> = (0..search.matrix.rows()).collect();
            let refine = |rows| refine_rows(compute, order, factor.as_ref(), search, rows);
            for outcome in parallel::map(rows.chunks(PANEL_ROWS), refine) {
                search.outcome += outcome;
            }
        });
    }
}

/// One matrix's choice of a damping, and in the end its outcome.
struct DampingSearch<'a> {
    matrix: &'a dyn QuantizedMatrix,
    rescales: bool,
    untried: &'a [f32],
    best: f32,
    /// The held-out error of the trial with `best`.
    least_error: f64,
    outcome: Outcome,
}

impl<'a> DampingSearch<'a> {
    fn new(
        &MatrixTask {
            matrix,
            dampings,
            rescales,
        }: &MatrixTask<'a>,
    ) -> Self {
        Self {
            matrix,
            rescales,
            untried: if dampings.len() > 1 { dampings } else { &[] },
            best: dampings[0],
            least_error: f64::INFINITY,
            outcome: Outcome::default(),
        }
    }

    /// Rounds an even sample of the rows with the factor for the first untried damping.
    fn try_next(&mut self, compute: Compute, order: &ColumnOrder, factor: &Triangle) {
        let matrix = self.matrix;
        let count = matrix.rows().min(TRIAL_ROWS);
        let rows: Vec<_> = (0..count).map(|at| at * matrix.rows() / count).collect();
        let errors = parallel::map(rows.chunks(PANEL_ROWS), |rows| {
            RowPanel::new(compute, order, matrix, rows).round(factor)
        });
        let error: f64 = errors.iter().sum();
        if error < self.least_error {
            (self.best, self.least_error) = (self.untried[0], error);
            self.untried = &self.untried[1..];
        } else {
            self.untried = &[];
        }
    }
}

/// The rows keep their old codes unless the new ones do better on the held-out set.
fn refine_rows(
    compute: Compute,
    order: &ColumnOrder,
    factor: Option<&Triangle>,
    &DampingSearch {
        matrix, rescales, ..
    }: &DampingSearch,
    rows: &[usize],
) -> Outcome {
    if compute.is_stopped() {
        return Outcome::default();
    }
    let mut panel = RowPanel::new(compute, order, matrix, rows);
    let signal = panel.signal();
    let mut bytes = panel.rows.stored.concat();
    if let Some(factor) = factor.filter(|factor| !factor.extra_columns(0).is_empty()) {
        panel.follow(factor, rows[0]);
    }
    let before = panel.old_error();
    let mut outcome = Outcome {
        signal,
        before,
        after: before,
        refined_rows: 0,
    };
    if let Some(factor) = factor.filter(|_| rescales) {
        panel.rescale(factor);
    }
    if let Some(after) = factor.map(|factor| panel.round(factor))
        && after < before
    {
        panel.rows.accept_codes();
        bytes = panel.rows.stored.concat();
        outcome.after = after;
        outcome.refined_rows = rows.len();
    }
    matrix.write(rows[0], &bytes);
    outcome
}
