//! From mean cosines to the scores of layers and tensors.
//!
//! The layer input modification (LIM) is minus the cosine between what enters and what leaves:
//!
//! ```text
//! LIM of a layer or half = −cos(residual before it, residual after it)
//! LIM of a tensor        = −cos(its input, the input of its namesake in the next layer)
//! ```

use super::estimate::{Estimate, RunningMean};
use super::records::{BlockScores, LayerScores, TensorSummary};
use super::totals::Totals;
use super::weight_scores::WeightScores;
use crate::gguf::{name_in_layer, split_layer};
use crate::model::{Model, Site, Slot};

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
        let experts = model
            .slots_of(layer)
            .find(|&slot| model.slots[slot].site == Site::Experts);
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
            spectral_norm: weight_scores
                .and_then(|scores| scores.spectral_norms.get(&index).copied()),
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

/// Only a tensor with a namesake in the next layer has one.
fn tensor_lim(model: &Model, totals: &Totals, slot: &Slot, name: &str) -> Option<Estimate> {
    let (layer, kind) = split_layer(name)?;
    model.gguf.tensor(&name_in_layer(layer + 1, kind))?;
    let cosine = totals.layers.get(layer + 1)?.inputs.get(&slot.site)?;
    cosine.estimate().map(lim)
}
