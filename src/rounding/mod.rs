//! Chooses the codes of a quantized matrix again, so that its products change least. docs/refine.md has the method.

mod covariance;
mod matrix;
mod nearest;
mod order;
mod outcome;
mod panel;
mod points;
#[cfg(test)]
mod tests;

pub use covariance::{Covariance, Evidence, HeldOut};
pub use matrix::{DAMPINGS, MatrixTask, refine_matrices, refining_bytes};
pub use outcome::Outcome;
pub use panel::{QuantizedMatrix, RowPanel};
