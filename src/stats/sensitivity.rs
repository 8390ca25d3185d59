//! Turns probes into one sensitivity per tensor:
//!
//! ```text
//! sensitivity = its probe's divergence × smoothing factor / the probe's tensors
//! ```
//!
//! Reports up to release 0.3.0 have probes of several tensors. Those are split evenly, and not by
//! relative error: a tensor with huge inputs has the smallest error, and costs most.

use std::collections::{BTreeMap, HashMap};

use super::{Estimate, Probe, Report};
use crate::gguf::{kind_of, split_name};

/// A probe's divergence per tensor on the log scale, where its noise is roughly symmetric.
struct LogDivergence {
    /// The probe's index.
    probe: usize,
    layer: usize,
    value: f64,
    /// About the square of the relative standard error.
    variance: f64,
}

impl Report {
    /// Sets each tensor's `sensitivity` from the probes, or clears it if none has measured it.
    pub fn derive_sensitivity(&mut self) {
        let by_name = sensitivities(&self.probes);
        for tensor in &mut self.tensors {
            tensor.sensitivity = by_name.get(tensor.name.as_str()).copied();
        }
    }

    /// Forgets the cost of rounding the output matrix's input, so that only the weights count.
    pub fn drop_input_rounding(&mut self) {
        for probe in &mut self.probes {
            probe.input_rounding = None;
        }
    }
}

/// Returns the sensitivity of each tensor that a probe has measured, by the tensor's name.
fn sensitivities(probes: &[Probe]) -> HashMap<&str, f64> {
    let mut by_name = HashMap::new();
    for (probe, factor) in probes.iter().zip(smoothing_factors(probes)) {
        let Some(divergence) = probe.divergence else {
            continue;
        };
        // Rounding can leave a tiny divergence below zero.
        let total = divergence.mean.max(0.0) * factor;
        for name in &probe.tensors {
            by_name.insert(name.as_str(), total / probe.tensors.len() as f64);
        }
    }
    by_name
}

/// Returns, for each probed tensor, its probe's standard error over its mean.
pub fn relative_noise(probes: &[Probe]) -> HashMap<&str, f64> {
    let mut noise = HashMap::new();
    for probe in probes {
        if let Some(found) = probe.divergence
            && found.samples > 1
            && found.mean > 0.0
        {
            let names = probe.tensors.iter().map(String::as_str);
            noise.extend(names.map(|name| (name, relative_standard_error(found))));
        }
    }
    noise
}

/// At most 1, as it is for any mean of positive samples.
fn relative_standard_error(estimate: Estimate) -> f64 {
    (estimate.standard_error / estimate.mean).min(1.0)
}

/// For each probe, the factor that shrinks it towards its kind's probes in adjacent layers.
fn smoothing_factors(probes: &[Probe]) -> Vec<f64> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for (index, probe) in probes.iter().enumerate() {
        if let Some(divergence) = probe.divergence.filter(|it| it.mean > 0.0)
            && let Some((Some(layer), kind)) = probe.tensors.first().map(|name| split_name(name))
            && probe.tensors.iter().all(|name| kind_of(name) == kind)
        {
            by_kind.entry(kind).or_default().push(LogDivergence {
                probe: index,
                layer,
                value: divergence.mean.ln() - (probe.tensors.len() as f64).ln(),
                variance: relative_standard_error(divergence).powi(2),
            });
        }
    }
    let mut factors = vec![1.0; probes.len()];
    for levels in by_kind.values_mut() {
        levels.sort_by_key(|level| level.layer);
        // The first and last layers stay as measured: they often truly differ from the rest.
        for [before, own, after] in levels.array_windows() {
            let gap = (before.value + after.value) / 2.0 - own.value;
            // Shrinkage with gap² as the prior variance: a gap within the noise closes, a wide one
            // stays, and no value moves by more than half its standard error.
            let pull = own.variance / (own.variance + gap * gap);
            if pull.is_finite() {
                factors[own.probe] = (pull * gap).exp();
            }
        }
    }
    factors
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each probe is its divergence, its relative standard error, and its tensors' relative errors.
    fn derived(probes: &[(f64, f64, &[f64])]) -> Vec<f64> {
        let mut names = vec![];
        let mut measured = vec![];
        for &(mean, noise, errors) in probes {
            let layers = names.len()..names.len() + errors.len();
            let tensors: Vec<_> = layers
                .map(|layer| format!("blk.{layer}.attn_v.weight"))
                .collect();
            names.extend(tensors.clone());
            let divergence = Some(Estimate {
                mean,
                standard_error: mean * noise,
                samples: 4,
                weight: 4.0,
            });
            measured.push(Probe {
                tensors,
                divergence,
                relative_errors: errors.to_vec(),
                input_rounding: None,
            });
        }
        let by_name = sensitivities(&measured);
        names.iter().map(|name| by_name[name.as_str()]).collect()
    }

    #[test]
    fn a_probe_is_split_evenly_whatever_its_relative_errors() {
        assert_eq!(derived(&[(8.0, 0.1, &[0.001, 0.02])]), [4.0, 4.0]);
        assert_eq!(derived(&[(-1e-9, 0.0, &[0.5])]), [0.0]);
    }

    #[test]
    fn noise_is_smoothed_and_outliers_stay() {
        let middle = |mean, noise| {
            derived(&[
                (1.0, 0.2, &[1.0]),
                (mean, noise, &[1.0]),
                (1.0, 0.2, &[1.0]),
            ])[1]
        };
        assert!((1.0..1.03).contains(&middle(1.1, 0.2)));
        assert!((19.5..20.0).contains(&middle(20.0, 0.2)));
        assert_eq!(middle(1.1, 0.0), 1.1);
        assert_eq!(middle(1.0, 0.0), 1.0);
    }
}
