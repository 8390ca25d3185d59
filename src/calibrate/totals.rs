//! Everything that is summed over chunks, always in their order.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{Model, Site, Squares};
use crate::stats::RunningMean;

/// Part of the checkpoint format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// How many of the job's chunks have been added or skipped.
    pub chunks: usize,
    /// The chunks that gave NaN or infinity and are left out. Some may lie ahead, in the next wave.
    #[serde(default)]
    pub skipped: BTreeSet<usize>,
    pub layers: Vec<LayerTotals>,
    /// In nats, with one sample per scored token.
    pub loss: RunningMean,
    /// The mean loss so far after each chunk that was added, once there is one.
    pub running_losses: Vec<Option<f64>>,
    /// One per slot of the model. Checkpoints store them in binary.
    #[serde(skip)]
    pub squares: Vec<Squares>,
}

/// Mean cosines, with one sample per chunk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerTotals {
    /// Between normed inputs: across the layer, its attention and its FFN.
    pub normed: [RunningMean; 3],
    /// The same on the residual stream.
    pub residual: [RunningMean; 3],
    /// Between the input at a site and that in the layer before.
    pub inputs: BTreeMap<Site, RunningMean>,
}

impl Totals {
    pub fn empty(model: &Model) -> Self {
        let layers = vec![LayerTotals::default(); model.blocks.len()];
        Self {
            layers,
            squares: model.slots.iter().map(Squares::empty).collect(),
            ..Self::default()
        }
    }

    /// The chunks that have been added.
    pub fn held(&self) -> impl Iterator<Item = usize> {
        self.not_skipped(0..self.chunks)
    }

    pub(super) fn not_skipped(&self, chunks: Range<usize>) -> impl Iterator<Item = usize> {
        chunks.filter(|chunk| !self.skipped.contains(chunk))
    }

    pub fn bytes(model: &Model) -> usize {
        model
            .slots
            .iter()
            .map(|slot| (slot.width + 1) * slot.matrices * size_of::<f64>())
            .sum()
    }

    pub(super) fn without_squares(&self) -> Self {
        let Self {
            chunks,
            skipped,
            layers,
            loss,
            running_losses,
            ..
        } = self;
        Self {
            chunks: *chunks,
            skipped: skipped.clone(),
            layers: layers.clone(),
            loss: *loss,
            running_losses: running_losses.clone(),
            squares: vec![],
        }
    }

    /// Takes back what an unfinished `layer` has added since `before`.
    pub(super) fn undo_layer(&mut self, model: &Model, layer: usize, before: &Self) {
        for ((slot, squares), before) in model
            .slots
            .iter()
            .zip(&mut self.squares)
            .zip(&before.squares)
        {
            if slot.layer == layer {
                squares.clone_from(before);
            }
        }
    }
}
