//! Turns probes into one sensitivity per tensor:
//!
//! ```text
//! sensitivity = its probe's divergence × smoothing factor / the probe's tensors
//! ```
//!
//! Reports up to release 0.3.0 have probes of several layers. Their relative errors do not split those: a tensor
//! with huge inputs has the smallest, and costs most.

use std::collections::{BTreeMap, HashMap};

use super::records::Probe;
use crate::gguf::split_name;

/// A probe's divergence per tensor, on the log scale, where noise is about as large up as down.
#[derive(Clone, Copy)]
struct ProbeLevel {
    /// The probe's position in the list of all probes.
    probe: usize,
    layer: usize,
    log_divergence: f64,
    /// The variance of `log_divergence`, which is about the square of the relative standard error.
    variance: f64,
}

/// Returns the sensitivity of each tensor that a probe has measured, by the tensor's name.
pub fn sensitivities(probes: &[Probe]) -> HashMap<&str, f64> {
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
            let ratio = (found.standard_error / found.mean).min(1.0);
            for name in &probe.tensors {
                noise.insert(name.as_str(), ratio);
            }
        }
    }
    noise
}

/// Returns, for each probe, the factor that moves it towards the probes of its kind before and
/// after it.
fn smoothing_factors(probes: &[Probe]) -> Vec<f64> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for (index, probe) in probes.iter().enumerate() {
        if let Some((kind, level)) = level(index, probe) {
            by_kind.entry(kind).or_default().push(level);
        }
    }
    let mut factors = vec![1.0; probes.len()];
    for levels in by_kind.values_mut() {
        levels.sort_by_key(|level| level.layer);
        // The first and last stay as measured: they have one neighbour, and are often truly unlike
        // it.
        for [before, own, after] in levels.array_windows() {
            let gap = (before.log_divergence + after.log_divergence) / 2.0 - own.log_divergence;
            // The gap itself stands in for the true spread. So a gap within the noise closes, a
            // wide one stays, and no value moves by more than half its standard error.
            let pull = own.variance / (own.variance + gap * gap);
            if pull.is_finite() {
                factors[own.probe] = (pull * gap).exp();
            }
        }
    }
    factors
}

/// Returns the probe's kind of tensor and its level, if it has measured something on one kind
/// inside the layers.
fn level(index: usize, probe: &Probe) -> Option<(&str, ProbeLevel)> {
    let divergence = probe
        .divergence
        .filter(|divergence| divergence.mean > 0.0)?;
    let (layer, kind) = split_name(probe.tensors.first()?);
    if probe.tensors.iter().any(|name| split_name(name).1 != kind) {
        return None;
    }
    let level = ProbeLevel {
        probe: index,
        layer: layer?,
        log_divergence: divergence.mean.ln() - (probe.tensors.len() as f64).ln(),
        // A mean of positive samples is never smaller than its standard error.
        variance: (divergence.standard_error / divergence.mean)
            .min(1.0)
            .powi(2),
    };
    Some((kind, level))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::Estimate;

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
