//! How one model's predictions differ from its base's, in the terms of `llama-perplexity`.

use serde::{Deserialize, Serialize};

use super::prediction::Prediction;
use super::{Perplexity, RunningMean};

/// One model's running figures, with one sample per scored token. Checkpoints store these fields under these names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evaluation {
    loss: RunningMean,
    divergence: RunningMean,
    /// Every token's KL divergence, for percentiles.
    #[serde(skip)]
    pub divergences: Vec<f32>,
    /// The share of tokens whose likeliest successor is the base's.
    agreement: RunningMean,
    /// Δp: the probability of the true next token, minus the base's.
    probability_change: RunningMean,
    squared_probability_change: RunningMean,
}

/// `evaluate --json` prints these fields, so they keep their names and meanings.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EvaluationFigures {
    pub perplexity: Measured,
    pub kl_divergence: Measured,
    pub kl_median: f64,
    pub kl_99: f64,
    pub kl_99_9: f64,
    pub kl_max: f64,
    pub delta_p: Measured,
    pub delta_p_rms: f64,
    pub same_top_token: Measured,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Measured {
    pub mean: f64,
    pub standard_error: f64,
}

impl Evaluation {
    /// The most bytes for a text of `tokens`. Half are scored, and a growing list has spare room.
    pub fn bytes(tokens: usize) -> usize {
        2 * tokens * size_of::<f32>()
    }

    pub fn add(&mut self, own: &Prediction, base: &Prediction) {
        let divergence = own.divergence(base);
        let change = (-own.loss()).exp() - (-base.loss()).exp();
        self.loss.add(own.loss(), 1.0);
        self.divergence.add(divergence, 1.0);
        self.divergences.push(divergence as f32);
        self.agreement
            .add(f64::from(own.top_token == base.top_token), 1.0);
        self.probability_change.add(change, 1.0);
        self.squared_probability_change.add(change * change, 1.0);
    }

    pub fn scored_tokens(&self) -> usize {
        self.divergences.len()
    }

    /// A divergence that rounding has made negative is given as zero.
    pub fn figures(&self) -> EvaluationFigures {
        let mut sorted = self.divergences.clone();
        sorted.sort_by(f32::total_cmp);
        let at = |fraction: f64| percentile(&sorted, fraction).max(0.0);
        let perplexity = Perplexity::from_loss(&self.loss.estimate().unwrap_or_default());
        let mut kl_divergence = Measured::of(&self.divergence);
        kl_divergence.mean = kl_divergence.mean.max(0.0);
        EvaluationFigures {
            perplexity: Measured {
                mean: perplexity.value,
                standard_error: perplexity.standard_error,
            },
            kl_divergence,
            kl_median: at(0.5),
            kl_99: at(0.99),
            kl_99_9: at(0.999),
            kl_max: at(1.0),
            delta_p: Measured::of(&self.probability_change),
            delta_p_rms: Measured::of(&self.squared_probability_change).mean.sqrt(),
            same_top_token: Measured::of(&self.agreement),
        }
    }
}

impl Measured {
    fn of(samples: &RunningMean) -> Self {
        let estimate = samples.estimate().unwrap_or_default();
        Self {
            mean: estimate.mean,
            standard_error: estimate.standard_error,
        }
    }
}

/// Interpolates between the two values around the place `fraction · (count − 1)`.
fn percentile(sorted: &[f32], fraction: f64) -> f64 {
    let place = fraction * sorted.len().saturating_sub(1) as f64;
    let at = |index: f64| f64::from(sorted.get(index as usize).copied().unwrap_or(0.0));
    let (low, high) = (at(place.floor()), at(place.ceil()));
    low + (high - low) * place.fract()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_interpolated_as_numpy_does() {
        let sorted = [1.0, 2.0, 4.0, 104.0];
        for (fraction, expected) in [(0.0, 1.0), (0.5, 3.0), (0.99, 101.0), (1.0, 104.0)] {
            assert!((percentile(&sorted, fraction) - expected).abs() < 1e-9);
        }
    }
}
