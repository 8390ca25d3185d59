//! Everything that is summed over chunks, always in their order.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::estimate::RunningMean;
use super::squares::Squares;
use crate::model::{Model, Site};

/// Checkpoints store these fields under these names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// This many of the job's chunks have been added or skipped.
    pub chunks: usize,
    /// These chunks gave NaN or infinity and are left out. Some may lie ahead, in the next wave.
    #[serde(default)]
    pub skipped: BTreeSet<usize>,
    pub layers: Vec<LayerTotals>,
    /// The loss is in nats, with one sample per scored token.
    pub loss: RunningMean,
    /// This is the mean loss so far after each chunk that was added, once there is one.
    pub running_losses: Vec<Option<f64>>,
    /// There is one per slot of the model. Checkpoints store them in binary.
    #[serde(skip)]
    pub squares: Vec<Squares>,
}

/// Mean cosines, with one sample per chunk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerTotals {
    /// These compare normed inputs across the layer, its attention and its FFN.
    pub normed: [RunningMean; 3],
    /// These do the same on the residual stream.
    pub residual: [RunningMean; 3],
    /// These compare the input at a site with that in the layer before.
    pub inputs: BTreeMap<Site, RunningMean>,
}

impl Totals {
    pub fn empty(model: &Model) -> Self {
        Self {
            layers: vec![LayerTotals::default(); model.layers.len()],
            squares: model.slots.iter().map(Squares::empty).collect(),
            ..Self::default()
        }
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

    /// Adds the loss of the next chunk that is not skipped.
    pub fn add_loss(&mut self, chunk: usize, loss: &RunningMean) {
        self.loss.merge(loss);
        // Skipped chunks keep their numbers.
        self.running_losses.resize(chunk, None);
        self.running_losses
            .push(self.loss.estimate().map(|loss| loss.mean));
    }

    /// Copies all but the large arrays.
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
