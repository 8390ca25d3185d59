//! Everything that is measured: the observers of the forward pass, the totals that they add to, and the
//! scores of layers and tensors that come from those.

mod cosine;
mod estimate;
mod evaluation;
mod input_cosines;
mod lim;
mod perplexity;
mod prediction;
mod ranking;
mod records;
mod sensitivity;
mod similarity;
mod squares;
mod totals;
mod weight_scores;

pub use estimate::{Estimate, RunningMean};
pub use evaluation::{Evaluation, EvaluationFigures, Measured};
pub use input_cosines::{InputCosineObserver, Traces, traced_sites};
pub use lim::{layer_scores, tensor_scores};
pub use perplexity::Perplexity;
pub use prediction::{Predictions, scored_rows};
pub use ranking::{Ranked, Ranking, Scope, ScoreRecords};
pub use records::{BlockScores, LayerScores, Probe, TensorSummary};
pub use sensitivity::sensitivities;
pub use similarity::SimilarityObserver;
pub use squares::{Squares, SquaresObserver};
pub use totals::Totals;
pub use weight_scores::WeightScores;
