//! Everything that is summed over chunks, always in their order.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{RunningMean, Squares};
use crate::model::{Model, Site};

/// Checkpoints store these fields under these names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// The number of the job's chunks that have been added or skipped.
    pub chunks: usize,
    /// Chunks that gave NaN or infinity and are left out. Some may lie in the next wave.
    #[serde(default)]
    pub skipped: BTreeSet<usize>,
    pub layers: Vec<LayerTotals>,
    /// The loss in nats, with one sample per scored token.
    pub loss: RunningMean,
    /// The mean loss so far after each chunk, or `None` for a skipped one.
    pub running_losses: Vec<Option<f64>>,
    /// One per slot of the model. Checkpoints store them in binary.
    #[serde(skip)]
    pub squares: Vec<Squares>,
}

/// Mean cosines, with one sample per chunk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerTotals {
    /// Between normed inputs, across the layer, its attention and its FFN.
    pub normed: [RunningMean; 3],
    /// The same three on the residual stream.
    pub residual: [RunningMean; 3],
    /// Between each site's input and that of the layer before.
    pub inputs: BTreeMap<Site, RunningMean>,
}

impl Totals {
    pub fn empty(model: &Model, has_signed_sums: bool) -> Self {
        Self {
            layers: vec![LayerTotals::default(); model.layers.len()],
            squares: model
                .slots
                .iter()
                .map(|slot| Squares::empty(slot, has_signed_sums))
                .collect(),
            ..Self::default()
        }
    }

    pub fn has_signed_sums(&self) -> bool {
        self.squares.iter().any(|it| it.signed_sums.is_some())
    }

    /// Lists the chunks that have been added.
    pub fn held(&self) -> impl Iterator<Item = usize> {
        self.not_skipped(0..self.chunks)
    }

    pub fn has_chunks(&self) -> bool {
        self.held().next().is_some()
    }

    pub fn not_skipped(&self, chunks: Range<usize>) -> impl Iterator<Item = usize> {
        chunks.filter(|chunk| !self.skipped.contains(chunk))
    }

    /// Adds one chunk's loss. Chunks must come in order.
    pub fn add_loss(&mut self, chunk: usize, loss: &RunningMean) {
        self.loss.merge(loss);
        // Skipped chunks keep their numbers.
        self.running_losses.resize(chunk, None);
        self.running_losses
            .push(self.loss.estimate().map(|loss| loss.mean));
    }

    pub fn without_squares(&self) -> Self {
        Self {
            chunks: self.chunks,
            skipped: self.skipped.clone(),
            layers: self.layers.clone(),
            loss: self.loss,
            running_losses: self.running_losses.clone(),
            squares: vec![],
        }
    }
}
