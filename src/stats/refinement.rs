//! How much `refine` lowered the errors of a set of tensors.

use crate::gguf::Tensor;
use crate::rounding::Outcome;

pub struct RefinedErrors {
    /// The mean over the tensors of `squared error / squared product`, with the old codes.
    pub before: f64,
    /// The same with the new codes.
    pub after: f64,
    /// The share of the rows that got new codes.
    pub refined_rows: f64,
}

impl RefinedErrors {
    pub fn of(tensors: &[(&Tensor, &Outcome)]) -> Self {
        let (mut before, mut after, mut refined_rows) = (0.0, 0.0, 0);
        for (_, outcome) in tensors.iter().filter(|(_, outcome)| outcome.signal > 0.0) {
            before += outcome.before / outcome.signal;
            after += outcome.after / outcome.signal;
            refined_rows += outcome.refined_rows;
        }
        let rows: usize = tensors.iter().map(|(tensor, _)| tensor.rows()).sum();
        Self {
            before: before / tensors.len() as f64,
            after: after / tensors.len() as f64,
            refined_rows: refined_rows as f64 / rows as f64,
        }
    }
}

/// Returns `after / before`, or 1 if there was no error to lower.
pub fn remaining_share(after: f64, before: f64) -> f64 {
    if before > 0.0 { after / before } else { 1.0 }
}
