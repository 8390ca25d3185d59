//! Mixers that carry a state from each token to the next.

mod delta;

pub use delta::{DeltaRule, DeltaStep};
