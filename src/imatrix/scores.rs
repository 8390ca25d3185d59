//! The layers' cosines, which an imatrix keeps so that `rank` needs no other file.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::Imatrix;
use crate::stats::LayerScores;

/// Both file formats store this as JSON, in the form of a report's `layers`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredScores {
    /// Empty if the run measured no cosines.
    pub layers: Vec<LayerScores>,
}

impl StoredScores {
    pub fn new(mut layers: Vec<LayerScores>) -> Self {
        if layers.iter().all(|it| it.similarity.layer.samples == 0) {
            layers.clear();
        }
        Self { layers }
    }

    /// Returns `None` without scores, or if one is NaN: JSON has no NaN, so the whole file would be
    /// unreadable.
    pub fn to_json(&self) -> Option<String> {
        let json = serde_json::to_string(&self.layers).ok()?;
        (!self.layers.is_empty() && Self::from_json(&json).is_ok()).then_some(json)
    }

    pub fn from_json(json: &str) -> Result<Self> {
        let layers = serde_json::from_str(json).context("its scores of layers are damaged")?;
        Ok(Self { layers })
    }

    /// Adds the scores of other chunks. A side without scores adds nothing.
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

impl Imatrix {
    /// Reads and merges all but the entries of files, each of which must have scores.
    pub fn read_scores(paths: &[PathBuf]) -> Result<Self> {
        let mut merged = Self::default();
        for path in paths {
            let name = path.display();
            let imatrix = Self::read_description(path)?;
            ensure!(
                !imatrix.scores.layers.is_empty(),
                "{name} is an importance matrix without scores of layers; give the saved output of the run that made it, \
                 or run again with --layer-similarity"
            );
            merged
                .merge(&imatrix)
                .with_context(|| format!("cannot merge {name} with the files before it"))?;
        }
        Ok(merged)
    }
}
