//! The scores by which layers are ranked, and the order that each gives.

use super::estimate::Estimate;
use super::records::{LayerScores, Probe, TensorSummary};
use super::sensitivity::relative_noise;
use crate::gguf::split_name;
use crate::quant::is_quantizable;

/// A score per layer. Unless it says otherwise, a higher one is more important.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranking {
    /// The sum of the sensitivities of the layer's tensors, which is a KL divergence.
    Sensitivity,
    /// The cosine between the normed inputs of a layer and the next. Nearer to zero is more
    /// important.
    Layer,
    /// As [`Self::Layer`], across the attention half alone.
    Attention,
    /// As [`Self::Layer`], across the feed-forward half alone.
    Ffn,
    /// LIM = -cos(x, y), where x is the residual stream before a layer and y is the stream after
    /// it.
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
    /// Only layers with routed experts do. Scores that come from tensors then count the experts'
    /// tensors alone.
    Experts,
}

/// One layer's score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    pub layer: usize,
    pub score: f64,
    /// This is absent for scores that are exact, or that rest on one sample.
    pub standard_error: Option<f64>,
}

/// Everything that a ranking can be made from.
#[derive(Clone, Copy)]
pub struct ScoreRecords<'a> {
    pub layers: &'a [LayerScores],
    pub tensors: &'a [TensorSummary],
    pub probes: &'a [Probe],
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

impl Ranked {
    fn exact(layer: usize, score: f64) -> Self {
        Self {
            layer,
            score,
            standard_error: None,
        }
    }

    /// Returns `None` if the estimate has no samples.
    fn estimated(layer: usize, estimate: Estimate) -> Option<Self> {
        let standard_error = match estimate.samples {
            0 => return None,
            1 => None,
            _ => Some(estimate.standard_error),
        };
        Some(Self {
            layer,
            score: estimate.mean,
            standard_error,
        })
    }
}

impl ScoreRecords<'_> {
    /// Returns the layers that have this score, the most important first. Ties stay in order of
    /// depth.
    pub fn by_importance(self, by: Ranking, scope: Scope) -> Vec<Ranked> {
        let mut ranked = self.by_depth(by, scope);
        ranked.sort_by(|a, b| by.sort_key(a.score).total_cmp(&by.sort_key(b.score)));
        ranked
    }

    /// Returns the layers that have this score, in order of depth.
    pub fn by_depth(self, by: Ranking, scope: Scope) -> Vec<Ranked> {
        let mut scores = match by {
            Ranking::Sensitivity => self.summed_sensitivities(scope),
            Ranking::Layer => self.estimates(|layer| layer.similarity.layer),
            Ranking::Attention => self.estimates(|layer| layer.similarity.attention),
            Ranking::Ffn => self.estimates(|layer| layer.similarity.ffn),
            Ranking::Lim => self.estimates(|layer| layer.lim.layer),
            Ranking::LimAttention => self.estimates(|layer| layer.lim.attention),
            Ranking::LimFfn => self.estimates(|layer| layer.lim.ffn),
            Ranking::Zd => self.zd_shares(),
            Ranking::SpectralNorm => self.largest_spectral_norms(scope),
            Ranking::FirstLayers => self.depths(),
        };
        if scope == Scope::Experts {
            scores.retain(|score| self.layers[score.layer].has_experts());
        }
        scores
    }

    fn estimates(self, pick: fn(&LayerScores) -> Estimate) -> Vec<Ranked> {
        let mut scores = vec![];
        for (index, layer) in self.layers.iter().enumerate() {
            scores.extend(Ranked::estimated(index, pick(layer)));
        }
        scores
    }

    fn zd_shares(self) -> Vec<Ranked> {
        let mut scores = vec![];
        for (index, layer) in self.layers.iter().enumerate() {
            if let Some(zd) = layer.zd {
                scores.push(Ranked::exact(index, zd));
            }
        }
        scores
    }

    fn depths(self) -> Vec<Ranked> {
        (0..self.layers.len())
            .map(|layer| Ranked::exact(layer, layer as f64))
            .collect()
    }

    fn summed_sensitivities(self, scope: Scope) -> Vec<Ranked> {
        let noise = relative_noise(self.probes);
        let mut totals = vec![None; self.layers.len()];
        for tensor in self.tensors {
            if let Some(layer) = self.counting_layer(tensor, scope)
                && let Some(sensitivity) = tensor.sensitivity
            {
                let total = totals[layer].get_or_insert(Ranked::exact(layer, 0.0));
                total.score += sensitivity;
                if let Some(noise) = noise.get(tensor.name.as_str()) {
                    // All probes run on the same sequences, so their errors are not independent:
                    // add them whole.
                    *total.standard_error.get_or_insert(0.0) += sensitivity * noise;
                }
            }
        }
        totals.into_iter().flatten().collect()
    }

    fn largest_spectral_norms(self, scope: Scope) -> Vec<Ranked> {
        let mut maxima = vec![None; self.layers.len()];
        for tensor in self.tensors {
            if let Some(layer) = self.counting_layer(tensor, scope)
                && let Some(norm) = tensor.spectral_norm
            {
                let largest = maxima[layer].get_or_insert(Ranked::exact(layer, 0.0));
                largest.score = largest.score.max(norm);
            }
        }
        maxima.into_iter().flatten().collect()
    }

    /// Returns the layer whose score this tensor counts towards, if there is one.
    fn counting_layer(self, tensor: &TensorSummary, scope: Scope) -> Option<usize> {
        let (layer, kind) = split_name(&tensor.name);
        let is_in_scope = scope == Scope::AllLayers || kind.ends_with("_exps");
        if !is_in_scope || !is_quantizable(&tensor.name, &tensor.shape) {
            return None;
        }
        // Layers that only predict further tokens do not run, and have no scores.
        layer.filter(|&layer| layer < self.layers.len())
    }
}
