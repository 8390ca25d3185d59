//! Weighted means and perplexity, with their standard errors.

use serde::{Deserialize, Serialize};

/// Takes samples one at a time. A sample is usually one chunk's mean, weighted by its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunningMean {
    samples: u64,
    weight: f64,
    mean: f64,
    squared_deviations: f64,
}

/// A finished [`RunningMean`], as reports store it. It converts back, for merging.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub mean: f64,
    /// Zero with fewer than two samples.
    pub standard_error: f64,
    pub samples: u64,
    pub weight: f64,
}

impl RunningMean {
    pub fn add(&mut self, value: f64, weight: f64) {
        self.merge(&Self {
            samples: 1,
            weight,
            mean: value,
            squared_deviations: 0.0,
        });
    }

    /// Uses Chan's pairwise update, which stays accurate when the spread is tiny beside the mean.
    pub fn merge(&mut self, other: &Self) {
        if other.weight <= 0.0 {
            return;
        }
        let weight = self.weight + other.weight;
        let shift = other.mean - self.mean;
        self.squared_deviations +=
            other.squared_deviations + shift * shift * self.weight * other.weight / weight;
        self.mean += shift * (other.weight / weight);
        self.weight = weight;
        self.samples = self.samples.saturating_add(other.samples);
    }

    /// Returns `None` until a sample has been added.
    pub fn estimate(&self) -> Option<Estimate> {
        let variance_of_mean = match self.samples {
            0 => return None,
            1 => 0.0,
            samples => self.squared_deviations / self.weight / (samples - 1) as f64,
        };
        Some(Estimate {
            mean: self.mean,
            standard_error: variance_of_mean.sqrt(),
            samples: self.samples,
            weight: self.weight,
        })
    }
}

impl Estimate {
    /// Merges `other`, as if one pass had seen the samples of both.
    pub fn pool(&mut self, other: Self) {
        let mut mean = RunningMean::from(*self);
        mean.merge(&other.into());
        *self = mean.estimate().unwrap_or_default();
    }
}

impl From<Estimate> for RunningMean {
    fn from(estimate: Estimate) -> Self {
        let degrees_of_freedom = estimate.samples.saturating_sub(1) as f64;
        Self {
            samples: estimate.samples,
            weight: estimate.weight,
            mean: estimate.mean,
            squared_deviations: estimate.standard_error.powi(2)
                * estimate.weight
                * degrees_of_freedom,
        }
    }
}

/// Perplexity and its error, as llama.cpp defines them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Perplexity {
    pub value: f64,
    pub standard_error: f64,
}

impl Perplexity {
    /// Computes `exp(loss)` from the mean loss in nats, which has one sample per scored token.
    pub fn from_loss(loss: &Estimate) -> Self {
        let value = loss.mean.exp();
        Self {
            value,
            standard_error: value * loss.standard_error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mean_of(values: &[f64]) -> RunningMean {
        let mut mean = RunningMean::default();
        values.iter().for_each(|&value| mean.add(value, 512.0));
        mean
    }

    #[test]
    fn standard_error_is_the_textbook_one() {
        let estimate = mean_of(&[1.0, 2.0, 3.0, 6.0]).estimate().unwrap();
        assert_eq!(estimate.mean, 3.0);
        assert!((estimate.standard_error - (14.0_f64 / 3.0 / 4.0).sqrt()).abs() < 1e-12);
    }

    #[test]
    fn merged_estimates_equal_one_pass() {
        let mut merged = RunningMean::from(mean_of(&[1.0]).estimate().unwrap());
        merged.merge(&mean_of(&[2.0, 3.0, 6.0]).estimate().unwrap().into());
        let merged = merged.estimate().unwrap();
        let whole = mean_of(&[1.0, 2.0, 3.0, 6.0]).estimate().unwrap();
        assert!((merged.mean - whole.mean).abs() < 1e-12);
        assert!((merged.standard_error - whole.standard_error).abs() < 1e-12);
    }
}
