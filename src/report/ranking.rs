//! Orders of layers, the most important first.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::{LayerScores, Report};
use crate::gguf::split_name;
use crate::recipe::is_quantizable;
use crate::stats::Estimate;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Ranking {
    /// Measured KL divergence; needs a run with --sensitivity
    Sensitivity,
    /// Cosine between the normed inputs of a layer and the next, as in --layer-similarity
    #[value(alias = "cosine")]
    Layer,
    /// The same across the attention half
    #[value(alias = "attn")]
    Attention,
    /// The same across the feed-forward half
    Ffn,
    /// Minus the cosine between a layer's input and output on the residual stream
    #[value(alias = "lim-layer")]
    Lim,
    /// The same across the attention half
    #[value(alias = "lim-attn")]
    LimAttention,
    /// The same across the feed-forward half
    LimFfn,
    /// Share of weights with a z-score above 1; needs a run with --weight-scores
    Zd,
    /// Largest spectral norm in the layer; needs a run with --weight-scores
    SpectralNorm,
    /// Layer 0 first
    #[value(alias = "first")]
    FirstLayers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    AllLayers,
    /// Layers with routed experts. Scores that come from tensors then count the experts' tensors alone.
    Experts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    pub layer: usize,
    pub score: f64,
    /// Absent for scores that are exact, or that rest on one sample.
    pub standard_error: Option<f64>,
}

impl Ranking {
    /// The score's column heading.
    pub(super) fn heading(self) -> &'static str {
        match self {
            Self::Sensitivity => "KL at q3_K",
            Self::Layer | Self::Attention | Self::Ffn => "Cosine",
            Self::Lim | Self::LimAttention | Self::LimFfn => "LIM",
            Self::Zd => "ZD",
            Self::SpectralNorm => "Spectral norm",
            Self::FirstLayers => "Depth",
        }
    }

    fn estimate(self, layer: &LayerScores) -> Option<Estimate> {
        let estimate = match self {
            Self::Layer => layer.similarity.layer,
            Self::Attention => layer.similarity.attention,
            Self::Ffn => layer.similarity.ffn,
            Self::Lim => layer.lim.layer,
            Self::LimAttention => layer.lim.attention,
            Self::LimFfn => layer.lim.ffn,
            _ => return None,
        };
        (estimate.samples > 0).then_some(estimate)
    }

    /// Lower is more important.
    fn sort_key(self, score: f64) -> f64 {
        match self {
            // ik_llama.cpp compares in single precision, which decides its ties.
            Self::Layer | Self::Attention | Self::Ffn => (score.abs() as f32).into(),
            Self::FirstLayers => score,
            _ => -score,
        }
    }
}

impl Report {
    /// The layers in order of importance, ties by layer number. Fails if the report lacks the score.
    pub fn rank(&self, by: Ranking, scope: Scope) -> Result<Vec<Ranked>> {
        let has_experts = self
            .layers
            .iter()
            .any(|layer| !layer.expert_tokens.is_empty());
        ensure!(
            scope == Scope::AllLayers || has_experts,
            "the model has no layers with routed experts"
        );
        if by == Ranking::Sensitivity {
            self.check_probes()?;
        }
        let ranked = self.sorted(by, scope);
        let needs_flag = matches!(by, Ranking::Zd | Ranking::SpectralNorm);
        ensure!(
            !ranked.is_empty() || !needs_flag,
            "the report has no weight scores: run with --weight-scores"
        );
        ensure!(
            !ranked.is_empty(),
            "the report has no layer with this score"
        );
        Ok(ranked)
    }

    /// Fails unless the report has probes, and results for all of them.
    pub(super) fn check_probes(&self) -> Result<()> {
        ensure!(
            !self.probes.is_empty(),
            "the report has no sensitivities: run with --sensitivity, or choose another order with --by"
        );
        let pending = self
            .probes
            .iter()
            .filter(|probe| probe.divergence.is_none())
            .count();
        let cause = self
            .incompleteness()
            .unwrap_or_else(|| "the run did not finish".to_owned());
        ensure!(
            pending == 0,
            "{pending} of {} probes have no result: {cause}",
            self.probes.len()
        );
        Ok(())
    }

    pub(super) fn sorted(&self, by: Ranking, scope: Scope) -> Vec<Ranked> {
        let mut ranked = self.scores(by, scope);
        ranked.sort_by(|a, b| by.sort_key(a.score).total_cmp(&by.sort_key(b.score)));
        ranked
    }

    /// The layers that have this score, by depth.
    pub(super) fn scores(&self, by: Ranking, scope: Scope) -> Vec<Ranked> {
        let mut scores = match by {
            Ranking::Sensitivity | Ranking::SpectralNorm => self.tensor_scores(by, scope),
            _ => self
                .layers
                .iter()
                .enumerate()
                .filter_map(|(index, layer)| layer_score(by, index, layer))
                .collect(),
        };
        scores.retain(|score| {
            scope == Scope::AllLayers || !self.layers[score.layer].expert_tokens.is_empty()
        });
        scores
    }

    fn tensor_scores(&self, by: Ranking, scope: Scope) -> Vec<Ranked> {
        let noise = self.relative_noise();
        let mut layers = vec![None; self.layers.len()];
        for tensor in self
            .tensors
            .iter()
            .filter(|tensor| is_quantizable(&tensor.name, &tensor.shape))
        {
            let (Some(layer), kind) = split_name(&tensor.name) else {
                continue;
            };
            let value = if by == Ranking::Sensitivity {
                tensor.sensitivity
            } else {
                tensor.spectral_norm
            };
            let (Some(slot), Some(value)) = (layers.get_mut(layer), value) else {
                continue;
            };
            if scope == Scope::Experts && !kind.ends_with("_exps") {
                continue;
            }
            let total = slot.get_or_insert(Ranked {
                layer,
                score: 0.0,
                standard_error: None,
            });
            if by == Ranking::SpectralNorm {
                total.score = total.score.max(value);
                continue;
            }
            total.score += value;
            if let Some(noise) = noise.get(tensor.name.as_str()) {
                // All probes run on the same sequences, so their errors are not independent: add them whole.
                *total.standard_error.get_or_insert(0.0) += value * noise;
            }
        }
        layers.into_iter().flatten().collect()
    }

    /// For each probed tensor, its probe's standard error over its mean.
    fn relative_noise(&self) -> HashMap<&str, f64> {
        let mut noise = HashMap::new();
        for probe in &self.probes {
            if let Some(found) = probe
                .divergence
                .filter(|found| found.samples > 1 && found.mean > 0.0)
            {
                let ratio = (found.standard_error / found.mean).min(1.0);
                noise.extend(probe.tensors.iter().map(|name| (name.as_str(), ratio)));
            }
        }
        noise
    }
}

fn layer_score(by: Ranking, index: usize, layer: &LayerScores) -> Option<Ranked> {
    let (score, standard_error) = match by {
        Ranking::Zd => (layer.zd?, None),
        Ranking::FirstLayers => (index as f64, None),
        _ => by.estimate(layer).map(|found| {
            (
                found.mean,
                (found.samples > 1).then_some(found.standard_error),
            )
        })?,
    };
    Some(Ranked {
        layer: index,
        score,
        standard_error,
    })
}
