//! Scores of layers and tensors, and the running means they are made of.

mod estimate;
mod perplexity;

pub use estimate::{Estimate, RunningMean};
pub use perplexity::Perplexity;
