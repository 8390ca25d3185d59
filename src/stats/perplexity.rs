//! Perplexity and its error, as llama.cpp defines them.

use super::Estimate;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Perplexity {
    pub value: f64,
    pub standard_error: f64,
}

impl Perplexity {
    /// From the mean loss in nats, with one sample per scored token.
    pub fn from_loss(loss: &Estimate) -> Self {
        let value = loss.mean.exp();
        Self {
            value,
            standard_error: value * loss.standard_error,
        }
    }
}
