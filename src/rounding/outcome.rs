//! What rounding again has done to some rows of a weight.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// The energies are sums of squared products with the held-out inputs. Checkpoints hold these fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// This is the energy of the base's weights.
    pub signal: f64,
    /// This is the energy of the errors that the old codes have.
    pub before: f64,
    pub after: f64,
    /// This many rows have new codes.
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
