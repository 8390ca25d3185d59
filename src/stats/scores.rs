//! The scores of layers, tensors and probes. Reports store them, so released fields keep their
//! names and meanings.
//!
//! The layer input modification (LIM) is minus the cosine between what enters and what leaves:
//!
//! ```text
//! LIM of a layer or half = −cos(residual stream before it, residual stream after it)
//! LIM of a tensor        = −cos(its input, the same tensor's input in the next layer)
//! ```

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Estimate, RunningMean, Totals, WeightScores};
use crate::gguf::{name_in_layer, split_layer};
use crate::model::{Model, Site, Slot};
use crate::quant::GgmlType;

/// One score for a layer and its two halves. A sample is one chunk, weighted by its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BlockScores {
    pub layer: Estimate,
    pub attention: Estimate,
    pub ffn: Estimate,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerScores {
    /// Cosines between normed inputs, as in `--layer-similarity`. Nearer to zero is more important.
    pub similarity: BlockScores,
    /// Minus the cosine between input and output on the residual stream. Higher is more important.
    pub lim: BlockScores,
    /// The share of the layer's weights with a z-score above 1, from `--weight-scores`.
    pub zd: Option<f64>,
    /// Tokens routed to each expert. Empty for a dense layer.
    pub expert_tokens: Vec<u64>,
}

impl BlockScores {
    fn pool(&mut self, other: &Self) {
        self.layer.pool(other.layer);
        self.attention.pool(other.attention);
        self.ffn.pool(other.ffn);
    }
}

impl LayerScores {
    /// Adds the scores of the same layer on other chunks.
    pub fn pool(&mut self, other: &Self) {
        self.similarity.pool(&other.similarity);
        self.lim.pool(&other.lim);
        self.zd = self.zd.or(other.zd);
        for (tokens, &more) in self.expert_tokens.iter_mut().zip(&other.expert_tokens) {
            *tokens = tokens.saturating_add(more);
        }
    }

    pub fn has_experts(&self) -> bool {
        !self.expert_tokens.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TensorSummary {
    pub name: String,
    /// Sizes in ggml order, the row length first.
    pub shape: Vec<usize>,
    /// The ggml type in the calibrated file.
    #[serde(rename = "type")]
    pub ty: String,
    /// Whether the imatrix has an entry for it.
    pub has_entry: bool,
    /// The LIM of its input, if the next layer has the same kind of tensor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_lim: Option<Estimate>,
    /// The largest singular value, over all its experts or heads, from `--weight-scores`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spectral_norm: Option<f64>,
    /// The KL divergence expected from storing this tensor alone as q3_K, derived from the probes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sensitivity: Option<f64>,
}

impl TensorSummary {
    pub fn stored_type(&self) -> Result<GgmlType> {
        GgmlType::from_name(&self.ty).with_context(|| format!("type {:?} is unknown", self.ty))
    }

    pub fn weights(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }
}

/// One measurement: `tensors` were rounded as q3_K does, and all others left exact.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub tensors: Vec<String>,
    /// The KL divergence from the exact model in nats, with one sample per sequence. `None` if
    /// another shard runs this probe.
    pub divergence: Option<Estimate>,
    /// For each tensor, the squared error of its product over the squared product, both as the
    /// imatrix predicts them.
    pub relative_errors: Vec<f64>,
    /// The KL divergence from rounding the input to 8 bits in blocks of 32 and of 256, as llama.cpp
    /// does on a CPU for weights with such blocks. Only the probe of the output matrix has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_rounding: Option<[f64; 2]>,
}

fn lim(cosine: Estimate) -> Estimate {
    Estimate {
        mean: -cosine.mean,
        ..cosine
    }
}

fn block_scores(cosines: [RunningMean; 3], score: fn(Estimate) -> Estimate) -> BlockScores {
    let [layer, attention, ffn] = cosines.map(|mean| score(mean.estimate().unwrap_or_default()));
    BlockScores {
        layer,
        attention,
        ffn,
    }
}

pub fn layer_scores(
    model: &Model,
    totals: &Totals,
    weight_scores: Option<&WeightScores>,
) -> Vec<LayerScores> {
    let mut scores = vec![];
    for (layer, cosines) in totals.layers.iter().enumerate() {
        let is_routed = |&slot: &usize| model.slots[slot].site == Site::Experts;
        let experts = model.slots_of(layer).find(is_routed);
        scores.push(LayerScores {
            similarity: block_scores(cosines.normed, |cosine| cosine),
            lim: block_scores(cosines.residual, lim),
            zd: weight_scores.map(|scores| scores.zd[layer]),
            expert_tokens: experts.map_or(vec![], |slot| totals.squares[slot].counts.clone()),
        });
    }
    scores
}

/// Describes every tensor of the file, in its order.
pub fn tensor_scores(
    model: &Model,
    totals: &Totals,
    weight_scores: Option<&WeightScores>,
) -> Vec<TensorSummary> {
    let mut summaries = vec![];
    for (index, tensor) in model.gguf.tensors().iter().enumerate() {
        summaries.push(TensorSummary {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            ty: tensor.ty.name().to_owned(),
            spectral_norm: weight_scores.and_then(|it| it.spectral_norms.get(&index).copied()),
            ..TensorSummary::default()
        });
    }
    for slot in &model.slots {
        for &index in &slot.tensors {
            let summary = &mut summaries[index];
            summary.has_entry = true;
            summary.input_lim = tensor_lim(model, totals, slot, &summary.name);
        }
    }
    summaries
}

fn tensor_lim(model: &Model, totals: &Totals, slot: &Slot, name: &str) -> Option<Estimate> {
    let (layer, kind) = split_layer(name)?;
    model.gguf.tensor(&name_in_layer(layer + 1, kind))?;
    let cosine = totals.layers.get(layer + 1)?.inputs.get(&slot.site)?;
    cosine.estimate().map(lim)
}
