//! Perplexity and its error, as llama.cpp defines them.

use super::estimate::Estimate;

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
