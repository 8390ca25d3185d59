//! Chooses each token's experts and their weights.

use anyhow::{Context, Result, bail, ensure};

use super::architectures::{Gating, Routing};
use super::binder::Binder;
use crate::kernels::{Scratch, math};

pub struct Router {
    pub experts: usize,
    /// Experts per token.
    pub used: usize,
    gating: Gating,
    /// Added for the choice, but not to the weights.
    bias: Option<Vec<f32>>,
    /// How many groups the experts form, and from how many of them a token chooses.
    groups: Option<(usize, usize)>,
    normalised: bool,
    scale: f32,
}

impl Router {
    pub fn bind(binder: &mut Binder) -> Result<Self> {
        const BIAS: &str = "exp_probs_b.bias";
        let keys = binder.keys;
        let (experts, used) = (
            keys.size("expert_count", None)?,
            keys.size("expert_used_count", None)?,
        );
        let stored_gating = || match keys.count("expert_gating_func")? {
            None | Some(0) => Ok(None),
            Some(1) => Ok(Some(Gating::Softmax)),
            Some(2) => Ok(Some(Gating::Sigmoid)),
            Some(3) => Ok(Some(Gating::SoftmaxOfChosen)),
            Some(other) => bail!("expert gating function {other} is not supported"),
        };
        let (gating, bias, normalised, scale) = match binder.architecture.routing {
            Routing::Fixed { gating, normalised } => (gating, None, normalised, None),
            Routing::Biased => {
                let gating =
                    stored_gating()?.with_context(|| keys.missing("expert_gating_func"))?;
                (gating, Some(binder.vector(BIAS, experts)?), true, None)
            }
            Routing::FromKeys {
                default,
                needs_bias,
            } => {
                let default = if is_early_glm_flash(binder) {
                    Gating::Sigmoid
                } else {
                    default
                };
                let bias = (needs_bias || binder.has(BIAS))
                    .then(|| binder.vector(BIAS, experts))
                    .transpose()?;
                let normalised = keys.flag("expert_weights_norm")?.unwrap_or(false);
                (
                    stored_gating()?.unwrap_or(default),
                    bias,
                    normalised,
                    keys.nonzero("expert_weights_scale")?,
                )
            }
        };
        let groups = keys
            .count("expert_group_count")?
            .filter(|&groups| groups > 1);
        let groups = groups
            .map(|groups| anyhow::Ok((groups, keys.size("expert_group_used_count", None)?)))
            .transpose()?;
        let (all, open) = groups.unwrap_or((1, 1));
        ensure!(
            experts.is_multiple_of(all) && open <= all,
            "{experts} experts cannot form {all} groups with {open} in use"
        );
        ensure!(
            used <= experts / all * open,
            "a token cannot use {used} of {} experts",
            experts / all * open
        );
        Ok(Self {
            experts,
            used,
            gating,
            bias,
            groups,
            normalised,
            scale: scale.unwrap_or(1.0),
        })
    }

    fn probabilities(&self, logits: &[f32]) -> Scratch {
        let mut values = Scratch::new(self.experts);
        values.copy_from_slice(logits);
        match self.gating {
            Gating::Softmax => softmax(&mut values),
            Gating::Sigmoid => values
                .iter_mut()
                .for_each(|value| *value = math::sigmoid(*value)),
            Gating::SoftmaxOfChosen => {}
        }
        values
    }

    /// Writes the best experts, the best first.
    pub fn choose(&self, logits: &[f32], chosen: &mut [u32]) {
        let mut scores = self.probabilities(logits);
        if let Some(bias) = &self.bias {
            math::add_scaled(&mut scores, bias, 1.0);
        }
        if let Some((groups, open)) = self.groups {
            let len = self.experts / groups;
            let two_best = |group: &[f32]| {
                best(group, 2)
                    .iter()
                    .map(|&index| group[index as usize])
                    .sum()
            };
            let open = best(
                &scores.chunks_exact(len).map(two_best).collect::<Vec<f32>>(),
                open,
            );
            for (_, closed) in (0..)
                .zip(scores.chunks_exact_mut(len))
                .filter(|(group, _)| !open.contains(group))
            {
                closed.fill(f32::NEG_INFINITY);
            }
        }
        chosen.copy_from_slice(&best(&scores, self.used));
    }

    pub fn weigh(&self, logits: &[f32], chosen: &[u32], weights: &mut [f32]) {
        let probabilities = self.probabilities(logits);
        for (weight, &expert) in weights.iter_mut().zip(chosen) {
            *weight = probabilities[expert as usize];
        }
        if self.gating == Gating::SoftmaxOfChosen {
            softmax(weights);
        }
        // The floor is the smallest normal `f16`, as in llama.cpp.
        let total = if self.normalised {
            math::larger(weights.iter().sum(), 1.0 / 16_384.0)
        } else {
            1.0
        };
        math::scale(weights, self.scale / total);
    }
}

/// The first GLM-4.7-Flash files lack the key for their gating function; llama.cpp knows them by their sizes.
fn is_early_glm_flash(binder: &Binder) -> bool {
    let vocabulary = binder
        .gguf
        .tensor("token_embd.weight")
        .and_then(|tensor| tensor.shape.get(1));
    matches!(binder.layers, 47 | 48) && vocabulary == Some(&154_880)
}

fn softmax(values: &mut [f32]) {
    let total = math::exponentiate(values, math::max(values));
    math::scale(values, 1.0 / total);
}

/// The indices of the `count` largest scores, in falling order; of equal ones the first.
fn best(scores: &[f32], count: usize) -> Vec<u32> {
    let mut best: Vec<u32> = Vec::with_capacity(count + 1);
    for (index, &score) in (0..).zip(scores) {
        let place = best
            .iter()
            .rposition(|&other| scores[other as usize] >= score)
            .map_or(0, |place| place + 1);
        if place < count {
            best.insert(place, index);
            best.truncate(count);
        }
    }
    best
}
