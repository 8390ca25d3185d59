//! Everything that is measured: the observers of the forward pass, the totals that they add to,
//! and the scores of layers and tensors that come from those.

mod estimate;
mod evaluation;
mod input_cosines;
mod prediction;
mod ranking;
mod refinement;
mod report;
mod scores;
mod sensitivity;
mod similarity;
mod squares;
mod totals;
mod weight_scores;

pub use estimate::{Estimate, Perplexity, RunningMean};
pub use evaluation::{Comparison, Evaluation, EvaluationFigures, MeanFigures, Measured, RunResult};
pub use input_cosines::{InputCosineObserver, Traces, traced_sites};
pub use prediction::{Predictions, scored_rows};
pub use ranking::{Ranked, Ranking, Scope};
pub use refinement::{RefinedErrors, remaining_share};
pub use report::{Calibration, ModelSummary, Report, SCHEMA_VERSION};
pub use scores::{BlockScores, LayerScores, Probe, TensorSummary, layer_scores, tensor_scores};
pub use similarity::SimilarityObserver;
pub use squares::{Squares, SquaresObserver};
pub use totals::Totals;
pub use weight_scores::WeightScores;
