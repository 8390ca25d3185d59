//! Mixers that carry a state from each token to the next.

pub mod delta;
