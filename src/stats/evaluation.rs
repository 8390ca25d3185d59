//! How one model's predictions differ from its base's, in the terms of `llama-perplexity`.

use serde::{Deserialize, Serialize};

use super::prediction::Prediction;
use super::{Perplexity, RunningMean};

/// A divergence below this is only rounding, and no ratio is taken to it.
const LEAST_DIVERGENCE: f64 = 1e-9;

/// One model's running figures, with one sample per scored token. Checkpoints store these fields under these names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Evaluation {
    #[serde(flatten)]
    pooled: TokenMeans,
    /// The same means for each chunk, by its rising position.
    #[serde(default)]
    chunks: Vec<(usize, TokenMeans)>,
    /// Every token's KL divergence, for percentiles.
    #[serde(skip)]
    pub divergences: Vec<f32>,
    /// Δp: the probability of the true next token, minus the base's.
    probability_change: RunningMean,
    squared_probability_change: RunningMean,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct TokenMeans {
    loss: RunningMean,
    divergence: RunningMean,
    /// The share of tokens whose likeliest successor is the base's.
    agreement: RunningMean,
}

/// A finished [`Evaluation`]. Checkpoints and results files store these fields under these names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunResult {
    #[serde(flatten)]
    pub figures: EvaluationFigures,
    #[serde(default)]
    chunks: Vec<(usize, TokenMeans)>,
}

/// The figures that any set of chunks has. `evaluate --json` prints these fields.
#[derive(Serialize)]
pub struct MeanFigures {
    pub perplexity: Measured,
    pub kl_divergence: Measured,
    pub same_top_token: Measured,
}

/// One file's mean KL divergence beside another's, on the same tokens. `evaluate --json` prints these fields.
#[derive(Serialize)]
pub struct Comparison {
    /// `None` if the other has no divergence.
    pub ratio: Option<Measured>,
    pub difference: Measured,
}

/// `evaluate --json` prints these fields, so they keep their names and meanings.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct EvaluationFigures {
    pub perplexity: Measured,
    pub kl_divergence: Measured,
    pub kl_median: f64,
    pub kl_99: f64,
    pub kl_99_9: f64,
    pub kl_max: f64,
    pub delta_p: Measured,
    pub delta_p_rms: f64,
    pub same_top_token: Measured,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Measured {
    pub mean: f64,
    pub standard_error: f64,
}

impl Evaluation {
    /// The most bytes for a text of so many scored tokens and chunks. A growing list has spare room, and a chunk's means
    /// take most as JSON values.
    pub fn bytes(scored_tokens: usize, chunks: usize) -> usize {
        4 * scored_tokens * size_of::<f32>() + 4096 * chunks
    }

    /// Adds a token of the chunk at this position. No earlier chunk may follow.
    pub fn add(&mut self, chunk: usize, own: &Prediction, base: &Prediction) {
        if self.chunks.last().is_none_or(|&(last, _)| last != chunk) {
            self.chunks.push((chunk, TokenMeans::default()));
        }
        let (_, in_chunk) = self.chunks.last_mut().expect("there is one");
        let divergence = own.divergence(base);
        for means in [&mut self.pooled, in_chunk] {
            means.loss.add(own.loss(), 1.0);
            means.divergence.add(divergence, 1.0);
            means
                .agreement
                .add(f64::from(own.top_token == base.top_token), 1.0);
        }
        self.divergences.push(divergence as f32);
        let change = (-own.loss()).exp() - (-base.loss()).exp();
        self.probability_change.add(change, 1.0);
        self.squared_probability_change.add(change * change, 1.0);
    }

    pub fn scored_tokens(&self) -> usize {
        self.divergences.len()
    }

    pub fn result(&self) -> RunResult {
        let mut sorted = self.divergences.clone();
        sorted.sort_by(f32::total_cmp);
        let at = |fraction: f64| percentile(&sorted, fraction).max(0.0);
        let means = self.pooled.figures();
        let figures = EvaluationFigures {
            perplexity: means.perplexity,
            kl_divergence: means.kl_divergence,
            kl_median: at(0.5),
            kl_99: at(0.99),
            kl_99_9: at(0.999),
            kl_max: at(1.0),
            delta_p: Measured::of(&self.probability_change),
            delta_p_rms: Measured::of(&self.squared_probability_change).mean.sqrt(),
            same_top_token: means.same_top_token,
        };
        RunResult {
            figures,
            chunks: self.chunks.clone(),
        }
    }
}

impl TokenMeans {
    /// A divergence that rounding has made negative is given as zero. JSON has no infinity for a perplexity.
    fn figures(&self) -> MeanFigures {
        let perplexity = Perplexity::from_loss(&self.loss.estimate().unwrap_or_default());
        let mut kl_divergence = Measured::of(&self.divergence);
        kl_divergence.mean = kl_divergence.mean.max(0.0);
        MeanFigures {
            perplexity: Measured {
                mean: perplexity.value.min(f64::MAX),
                standard_error: perplexity.standard_error.min(f64::MAX),
            },
            kl_divergence,
            same_top_token: Measured::of(&self.agreement),
        }
    }
}

/// Each `chunks` is a list of rising positions, or `None` for all.
impl RunResult {
    /// Counts the chunks that have a scored token.
    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    pub fn tokens(&self, chunks: Option<&[usize]>) -> usize {
        let loss = self.pooled(chunks).loss.estimate();
        loss.map_or(0, |loss| loss.samples as usize)
    }

    pub fn means(&self, chunks: Option<&[usize]>) -> MeanFigures {
        match chunks {
            Some(_) => self.pooled(chunks).figures(),
            None => MeanFigures {
                perplexity: self.figures.perplexity,
                kl_divergence: self.figures.kl_divergence,
                same_top_token: self.figures.same_top_token,
            },
        }
    }

    /// Both files find the same passages hard, so the errors are those of paired differences. Tokens of one chunk are
    /// alike too, so each of the n chunks is one sample, with a share s of the tokens and the mean divergences a and b:
    ///
    /// ```text
    /// error² of Σ s·(a − k·b) = n / (n − 1) · Σ s² · (a − k·b − their mean)²
    /// ```
    ///
    /// The difference has k = 1. The ratio's error is that for k = ratio, divided by Σ s·b. One chunk gives no error.
    pub fn compare(&self, other: &Self, chunks: Option<&[usize]>) -> Option<Comparison> {
        let mut pairs = vec![];
        for (chunk, own) in self.among(chunks) {
            let place = other.chunks.binary_search_by_key(chunk, |it| it.0).ok()?;
            let theirs = other.chunks[place].1.divergence.estimate()?;
            pairs.push((theirs.weight, own.divergence.estimate()?.mean, theirs.mean));
        }
        let tokens = pairs.iter().map(|pair| pair.0).reduce(|a, b| a + b)?;
        let count = pairs.len() as f64;
        let combined = |k: f64| {
            let terms = || {
                pairs
                    .iter()
                    .map(|(weight, a, b)| (weight / tokens, a - k * b))
            };
            let mean: f64 = terms().map(|(share, value)| share * value).sum();
            let squares: f64 = terms()
                .map(|(share, value)| (share * (value - mean)).powi(2))
                .sum();
            Measured {
                mean,
                standard_error: (squares * count / (count - 1.0).max(1.0)).sqrt(),
            }
        };
        let (own, difference) = (combined(0.0).mean, combined(1.0));
        let theirs = own - difference.mean;
        let ratio = (theirs > LEAST_DIVERGENCE).then(|| Measured {
            mean: own.max(0.0) / theirs,
            standard_error: combined(own / theirs).standard_error / theirs,
        });
        Some(Comparison { ratio, difference })
    }

    fn among(&self, chunks: Option<&[usize]>) -> impl Iterator<Item = &(usize, TokenMeans)> {
        let is_wanted =
            move |chunk: &usize| chunks.is_none_or(|it| it.binary_search(chunk).is_ok());
        self.chunks
            .iter()
            .filter(move |(chunk, _)| is_wanted(chunk))
    }

    fn pooled(&self, chunks: Option<&[usize]>) -> TokenMeans {
        let mut pooled = TokenMeans::default();
        for (_, means) in self.among(chunks) {
            pooled.loss.merge(&means.loss);
            pooled.divergence.merge(&means.divergence);
            pooled.agreement.merge(&means.agreement);
        }
        pooled
    }
}

impl Measured {
    fn of(samples: &RunningMean) -> Self {
        let estimate = samples.estimate().unwrap_or_default();
        Self {
            mean: estimate.mean,
            standard_error: estimate.standard_error,
        }
    }
}

/// Interpolates between the two values around the place `fraction · (count − 1)`.
fn percentile(sorted: &[f32], fraction: f64) -> f64 {
    let place = fraction * sorted.len().saturating_sub(1) as f64;
    let at = |index: f64| f64::from(sorted.get(index as usize).copied().unwrap_or(0.0));
    let (low, high) = (at(place.floor()), at(place.ceil()));
    low + (high - low) * place.fract()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result_of(divergences: [f64; 4]) -> RunResult {
        let mut result = RunResult::default();
        for (chunk, divergence) in divergences.into_iter().enumerate() {
            let mut means = TokenMeans::default();
            means.divergence.add(divergence, 31.0);
            result.chunks.push((chunk, means));
        }
        result
    }

    #[test]
    fn errors_are_those_of_paired_samples() {
        let [ours, theirs] = [[1.0, 2.0, 3.0, 6.0], [2.0, 4.0, 6.0, 12.0]].map(result_of);
        let Comparison { ratio, difference } = ours.compare(&theirs, None).unwrap();
        // Every chunk has the same ratio, however much the chunks differ.
        assert_eq!(
            (ratio.unwrap().mean, ratio.unwrap().standard_error),
            (0.5, 0.0)
        );
        assert_eq!(difference.mean, -3.0);
        assert!((difference.standard_error - (14.0_f64 / 3.0 / 4.0).sqrt()).abs() < 1e-12);

        let even = ours.compare(&result_of([2.0; 4]), Some(&[0, 2])).unwrap();
        let ratio = even.ratio.unwrap();
        assert_eq!((ratio.mean, ratio.standard_error), (1.0, 0.5));
        assert!(
            ours.compare(&result_of([0.0; 4]), None)
                .unwrap()
                .ratio
                .is_none()
        );
    }

    #[test]
    fn percentiles_are_interpolated_as_numpy_does() {
        let sorted = [1.0, 2.0, 4.0, 104.0];
        for (fraction, expected) in [(0.0, 1.0), (0.5, 3.0), (0.99, 101.0), (1.0, 104.0)] {
            assert!((percentile(&sorted, fraction) - expected).abs() < 1e-9);
        }
    }
}
