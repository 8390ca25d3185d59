//! Refines the matrices that share one input: tries dampings on a few rows, and then rounds all with the best.

use super::covariance::{Evidence, HeldOut};
use super::order::ColumnOrder;
use super::outcome::Outcome;
use super::panel::{QuantizedMatrix, RowPanel};
use crate::kernels::{self, Compute, PANEL_ROWS, Triangle, parallel};
use crate::quant::GRID_RUN;

/// These are tried in turn, for as long as each beats the one before it. Still less would often win on the held-out
/// chunks, but they are more like the rest of the text than any other text is.
pub const DAMPINGS: [f32; 3] = [2.0, 0.7, 0.25];
/// A trial rounds this many rows.
const TRIAL_ROWS: usize = 2 * PANEL_ROWS;

pub struct MatrixTask<'a> {
    pub matrix: &'a dyn QuantizedMatrix,
    /// It chooses among these, which are one value or neighbours in [`DAMPINGS`].
    pub dampings: &'a [f32],
}

/// How far the trials of one matrix have got.
struct Trials<'a> {
    task: &'a MatrixTask<'a>,
    /// This is a position among the task's dampings.
    best: usize,
    least_error: f64,
    result: &'a mut (f32, Outcome),
}

/// Writes every row of every matrix, and gives each one's damping and outcome. Those do not depend on the other
/// matrices. After a stop, some rows are not written.
pub fn refine_matrices(
    compute: Compute,
    evidence: &Evidence,
    tasks: &[MatrixTask],
) -> Vec<(f32, Outcome)> {
    let mut results = vec![Default::default(); tasks.len()];
    for run_len in [1, GRID_RUN] {
        let mut all_trials = vec![];
        for (task, result) in tasks.iter().zip(&mut results) {
            if task.matrix.codebook().run_len() == run_len {
                all_trials.push(Trials {
                    task,
                    best: 0,
                    least_error: f64::INFINITY,
                    result,
                });
            }
        }
        if !all_trials.is_empty() {
            let order = ColumnOrder::new(compute, evidence, run_len);
            let mut factors = Factors {
                compute,
                order: &order,
                latest: None,
            };
            try_dampings(&mut factors, &mut all_trials);
            round_with_best(&mut factors, &mut all_trials);
        }
    }
    results
}

/// The most that [`refine_matrices`] takes from the workspace, apart from each thread's [`RowPanel`].
pub fn refining_bytes(width: usize, held_out_rows: usize) -> usize {
    Triangle::bytes(width) + kernels::cholesky_bytes(width) + HeldOut::bytes(width, held_out_rows)
}

/// Keeps only the latest factor, since each is as large as the covariance.
struct Factors<'a> {
    compute: Compute<'a>,
    order: &'a ColumnOrder<'a>,
    latest: Option<(f32, Option<Triangle>)>,
}

impl Factors<'_> {
    fn with(&mut self, damping: f32) -> Option<&Triangle> {
        self.latest.take_if(|(kept, _)| *kept != damping);
        let (_, factor) = self
            .latest
            .get_or_insert_with(|| (damping, self.order.factor(self.compute, damping)));
        factor.as_ref()
    }
}

fn try_dampings(factors: &mut Factors, all_trials: &mut [Trials]) {
    let Factors { compute, order, .. } = *factors;
    for damping in DAMPINGS {
        let is_next = |trials: &&mut Trials| trials.next_damping() == Some(damping);
        let waiting: Vec<_> = all_trials.iter_mut().filter(is_next).collect();
        if waiting.is_empty() {
            continue;
        }
        let Some(factor) = factors.with(damping) else {
            return;
        };
        parallel::for_each(waiting, |trials| {
            let matrix = trials.task.matrix;
            let count = matrix.rows().min(TRIAL_ROWS);
            let rows: Vec<_> = (0..count)
                .map(|index| index * matrix.rows() / count)
                .collect();
            let errors = parallel::map(rows.chunks(PANEL_ROWS), |rows| {
                RowPanel::new(compute, order, matrix, rows).round(factor)
            });
            let error: f64 = errors.iter().sum();
            if error < trials.least_error {
                trials.best += usize::from(trials.least_error.is_finite());
                trials.least_error = error;
            }
        });
    }
}

impl Trials<'_> {
    fn next_damping(&self) -> Option<f32> {
        let dampings = self.task.dampings;
        let next = self.best + usize::from(self.least_error.is_finite());
        dampings.get(next).copied().filter(|_| dampings.len() > 1)
    }

    fn best_damping(&self) -> f32 {
        self.task.dampings[self.best]
    }
}

fn round_with_best(factors: &mut Factors, all_trials: &mut [Trials]) {
    let Factors { compute, order, .. } = *factors;
    // The factor of the least damping may still be there from the trials.
    all_trials.sort_by(|a, b| a.best_damping().total_cmp(&b.best_damping()));
    for alike in all_trials.chunk_by_mut(|a, b| a.best_damping() == b.best_damping()) {
        let damping = alike[0].best_damping();
        let factor = factors.with(damping);
        parallel::for_each(alike, |trials| {
            let matrix = trials.task.matrix;
            let rows: Vec<_> = (0..matrix.rows()).collect();
            let mut total = Outcome::default();
            for outcome in parallel::map(rows.chunks(PANEL_ROWS), |rows| {
                refine_rows(compute, order, factor, matrix, rows)
            }) {
                total += outcome;
            }
            *trials.result = (damping, total);
        });
    }
}

/// The rows keep their old codes unless the new ones do better on the held-out inputs.
fn refine_rows(
    compute: Compute,
    order: &ColumnOrder,
    factor: Option<&Triangle>,
    matrix: &dyn QuantizedMatrix,
    rows: &[usize],
) -> Outcome {
    if compute.is_stopped() {
        return Outcome::default();
    }
    let mut panel = RowPanel::new(compute, order, matrix, rows);
    let before = panel.old_error();
    let mut outcome = Outcome {
        signal: panel.signal(),
        before,
        after: before,
        refined_rows: 0,
    };
    if let Some(after) = factor.map(|factor| panel.round(factor))
        && after < before
    {
        panel.accept_codes();
        outcome.after = after;
        outcome.refined_rows = rows.len();
    }
    matrix.write(rows[0], &panel.stored_bytes());
    outcome
}
