//! The scores by which layers are ranked, and the order that each gives.

use std::ops::Add;

use anyhow::{Result, ensure};

use super::sensitivity::relative_noise;
use super::{Estimate, LayerScores, Report, TensorSummary};
use crate::gguf::{is_routed_experts, layer_of};
use crate::quant::is_quantizable;

/// A score per layer. Unless it says otherwise, a higher one is more important.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranking {
    /// The sum of the sensitivities of the layer's tensors, which is a KL divergence.
    Sensitivity,
    /// The cosine between the normed inputs of a layer and the next. Nearer 0 is more important.
    Layer,
    /// As [`Self::Layer`], across the attention half alone.
    Attention,
    /// As [`Self::Layer`], across the feed-forward half alone.
    Ffn,
    /// Minus the cosine between the residual stream before and after the layer.
    Lim,
    /// As [`Self::Lim`], across the attention half alone.
    LimAttention,
    /// As [`Self::Lim`], across the feed-forward half alone.
    LimFfn,
    /// The share of the layer's weights whose z-score is above 1.
    Zd,
    /// The largest singular value of any matrix in the layer.
    SpectralNorm,
    /// The layer's number. Lower is more important.
    FirstLayers,
}

/// Which layers take part in a ranking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    AllLayers,
    /// Layers with routed experts. Scores of tensors then count only the experts' tensors.
    Experts,
}

/// One layer's score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    pub layer: usize,
    pub score: f64,
    /// `None` if the score is exact, or has only one sample.
    pub standard_error: Option<f64>,
}

impl Ranking {
    pub const ALL: &[Self] = &[
        Self::Sensitivity,
        Self::Layer,
        Self::Attention,
        Self::Ffn,
        Self::Lim,
        Self::LimAttention,
        Self::LimFfn,
        Self::Zd,
        Self::SpectralNorm,
        Self::FirstLayers,
    ];

    /// Turns a score into a key that is lowest for the most important layer.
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
    /// Like [`Self::by_importance`], but fails with advice if the report lacks the score.
    pub fn rank(&self, by: Ranking, scope: Scope) -> Result<Vec<Ranked>> {
        self.check_scope(scope)?;
        if by == Ranking::Sensitivity {
            self.check_probes()?;
        }
        let ranked = self.by_importance(by, scope);
        let cause = match by {
            Ranking::Zd | Ranking::SpectralNorm => "no weight scores: run with --weight-scores",
            _ => "no layer with this score",
        };
        ensure!(!ranked.is_empty(), "the report has {cause}");
        Ok(ranked)
    }

    pub fn check_scope(&self, scope: Scope) -> Result<()> {
        ensure!(
            scope == Scope::AllLayers || self.layers.iter().any(LayerScores::has_experts),
            "the model has no layers with routed experts"
        );
        Ok(())
    }

    /// Fails unless the report has probes, and results for all of them.
    pub fn check_probes(&self) -> Result<()> {
        let all = self.probes.len();
        ensure!(
            all > 0,
            "the report has no sensitivities: run with --sensitivity, or choose another order with --by"
        );
        let pending = all - self.probes.iter().flat_map(|it| it.divergence).count();
        let cause = self.incompleteness();
        let cause = cause.as_deref().unwrap_or("the run did not finish");
        ensure!(
            pending == 0,
            "{pending} of {all} probes have no result: {cause}"
        );
        Ok(())
    }

    /// Returns the layers that have this score, the most important first. Ties go by depth.
    pub fn by_importance(&self, by: Ranking, scope: Scope) -> Vec<Ranked> {
        let mut ranked = self.by_depth(by, scope);
        ranked.sort_by(|a, b| by.sort_key(a.score).total_cmp(&by.sort_key(b.score)));
        ranked
    }

    /// Returns the layers that have this score, in order of depth.
    pub fn by_depth(&self, by: Ranking, scope: Scope) -> Vec<Ranked> {
        let noise = relative_noise(&self.probes);
        let exact = |score: f64| (score, None);
        let estimated = |estimate: Estimate| {
            let error = (estimate.samples > 1).then_some(estimate.standard_error);
            (estimate.samples > 0).then_some((estimate.mean, error))
        };
        let summed_sensitivity = |tensors: &[&TensorSummary]| {
            let error = |it: &&TensorSummary| Some(it.sensitivity? * noise.get(it.name.as_str())?);
            // All probes run on the same sequences, so their errors are correlated and add linearly.
            let error = tensors.iter().filter_map(error).reduce(f64::add);
            let sum = tensors
                .iter()
                .flat_map(|it| it.sensitivity)
                .reduce(f64::add);
            Some((sum?, error))
        };

        let mut ranked = vec![];
        for (layer, tensors) in self.tensors_by_layer(scope).into_iter().enumerate() {
            let scores = &self.layers[layer];
            let norms = tensors.iter().filter_map(|tensor| tensor.spectral_norm);
            let score = match by {
                _ if scope == Scope::Experts && !scores.has_experts() => None,
                Ranking::Sensitivity => summed_sensitivity(&tensors),
                Ranking::Layer => estimated(scores.similarity.layer),
                Ranking::Attention => estimated(scores.similarity.attention),
                Ranking::Ffn => estimated(scores.similarity.ffn),
                Ranking::Lim => estimated(scores.lim.layer),
                Ranking::LimAttention => estimated(scores.lim.attention),
                Ranking::LimFfn => estimated(scores.lim.ffn),
                Ranking::Zd => scores.zd.map(exact),
                Ranking::SpectralNorm => norms.reduce(f64::max).map(exact),
                Ranking::FirstLayers => Some(exact(layer as f64)),
            };
            ranked.extend(score.map(|(score, standard_error)| Ranked {
                layer,
                score,
                standard_error,
            }));
        }
        ranked
    }

    /// For each layer, the tensors that count towards its score.
    fn tensors_by_layer(&self, scope: Scope) -> Vec<Vec<&TensorSummary>> {
        let mut by_layer = vec![vec![]; self.layers.len()];
        for tensor in &self.tensors {
            // Multi-token prediction layers have tensors, but no scores.
            if let Some(tensors) = layer_of(&tensor.name).and_then(|it| by_layer.get_mut(it))
                && is_quantizable(&tensor.name, &tensor.shape)
                && (scope == Scope::AllLayers || is_routed_experts(&tensor.name))
            {
                tensors.push(tensor);
            }
        }
        by_layer
    }
}
