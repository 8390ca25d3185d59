//! Scores of layers and tensors, and the running means they are made of.

mod estimate;
mod perplexity;
mod ranking;
mod records;
mod sensitivity;

pub use estimate::{Estimate, RunningMean};
pub use perplexity::Perplexity;
pub use ranking::{Ranked, Ranking, Scope, ScoreRecords};
pub use records::{BlockScores, LayerScores, Probe, TensorSummary};
pub use sensitivity::sensitivities;
