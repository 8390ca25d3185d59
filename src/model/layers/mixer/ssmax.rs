//! Scalable softmax (SSMax), which keeps attention sharp in a long context.
//!
//! ```text
//! query ← (weight · ln(position + 1) + bias) · query      with a weight and a bias for each head
//! ```

use anyhow::Result;

use crate::model::Binder;

pub struct Ssmax {
    weights: Vec<f32>, // (heads)
    biases: Vec<f32>,  // (heads)
}

impl Ssmax {
    pub fn bind_if(
        is_there: bool,
        binder: &mut Binder,
        kind: &str,
        heads: usize,
    ) -> Result<Option<Self>> {
        if !is_there {
            return Ok(None);
        }
        Ok(Some(Self {
            weights: binder.vector(&format!("{kind}.weight"), heads)?,
            biases: binder.vector(&format!("{kind}.bias"), heads)?,
        }))
    }

    pub fn factor(&self, head: usize, position: usize) -> f32 {
        self.weights[head] * (position as f32).ln_1p() + self.biases[head]
    }
}
