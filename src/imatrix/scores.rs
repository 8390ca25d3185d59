//! The cosines of the layers, which an importance matrix keeps so that `rank` needs no other file.

use anyhow::{Context, Result};

use crate::stats::LayerScores;

/// Both file formats store this as JSON, in the form of a report's `layers`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredScores {
    /// This is empty if the run measured no cosines.
    pub layers: Vec<LayerScores>,
}

impl StoredScores {
    pub fn new(mut layers: Vec<LayerScores>) -> Self {
        if layers
            .iter()
            .all(|layer| layer.similarity.layer.samples == 0)
        {
            layers.clear();
        }
        Self { layers }
    }

    /// Gives `None` if there are no scores. JSON has no NaN, and one must not make the whole file unreadable.
    pub fn to_json(&self) -> Option<String> {
        let json = serde_json::to_string(&self.layers).ok()?;
        (!self.layers.is_empty() && Self::from_json(&json).is_ok()).then_some(json)
    }

    pub fn from_json(json: &str) -> Result<Self> {
        let layers = serde_json::from_str(json).context("its scores of layers are damaged")?;
        Ok(Self { layers })
    }

    /// The result describes the chunks of those parts that have scores.
    pub fn pool(&mut self, other: &Self) {
        if self.layers.is_empty() {
            self.layers.clone_from(&other.layers);
        } else {
            for (ours, theirs) in self.layers.iter_mut().zip(&other.layers) {
                ours.pool(theirs);
            }
        }
    }
}
