//! From probes to one sensitivity per tensor.

use std::collections::{BTreeMap, HashMap};

use super::{Probe, Report};
use crate::gguf::split_name;

/// A probe's divergence per tensor, on the log scale, where noise is about as large up as down.
#[derive(Clone, Copy)]
struct Level {
    probe: usize,
    layer: usize,
    log_divergence: f64,
    variance: f64,
}

impl Report {
    /// Sets every tensor's `sensitivity` from the probes, or clears it if none has measured the tensor.
    pub fn derive_sensitivity(&mut self) {
        let mut by_name = HashMap::new();
        for (probe, factor) in self.probes.iter().zip(smoothing_factors(&self.probes)) {
            let Some(divergence) = probe.divergence else {
                continue;
            };
            // Rounding can leave a tiny divergence below zero.
            let total = divergence.mean.max(0.0) * factor;
            by_name.extend(
                probe
                    .tensors
                    .iter()
                    .zip(shares(probe))
                    .map(|(name, share)| (name, total * share)),
            );
        }
        for tensor in &mut self.tensors {
            tensor.sensitivity = by_name.get(&tensor.name).copied();
        }
    }
}

fn shares(probe: &Probe) -> Vec<f64> {
    let (count, total) = (
        probe.tensors.len(),
        probe.relative_errors.iter().sum::<f64>(),
    );
    if total > 0.0 && probe.relative_errors.len() == count {
        probe
            .relative_errors
            .iter()
            .map(|error| error / total)
            .collect()
    } else {
        vec![1.0 / count as f64; count]
    }
}

/// For each probe, the factor that moves it towards the probes of its kind before and after it.
fn smoothing_factors(probes: &[Probe]) -> Vec<f64> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for (kind, level) in probes
        .iter()
        .enumerate()
        .filter_map(|(index, probe)| level(index, probe))
    {
        by_kind.entry(kind).or_default().push(level);
    }
    let mut factors = vec![1.0; probes.len()];
    for levels in by_kind.values_mut() {
        levels.sort_by_key(|level| level.layer);
        // The first and last stay as measured: they have one neighbour, and are often truly unlike it.
        for window in levels.windows(3) {
            let (before, own, after) = (window[0], window[1], window[2]);
            let gap = (before.log_divergence + after.log_divergence) / 2.0 - own.log_divergence;
            // The gap itself stands in for the true spread. So a gap within the noise closes, a wide one
            // stays, and no value moves by more than half its standard error.
            let pull = own.variance / (own.variance + gap * gap);
            if pull.is_finite() {
                factors[own.probe] = (pull * gap).exp();
            }
        }
    }
    factors
}

/// `None` unless the probe has measured something, on one kind of tensor inside the layers.
fn level(index: usize, probe: &Probe) -> Option<(&str, Level)> {
    let divergence = probe
        .divergence
        .filter(|divergence| divergence.mean > 0.0)?;
    let (layer, kind) = split_name(probe.tensors.first()?);
    let level = Level {
        probe: index,
        layer: layer?,
        log_divergence: divergence.mean.ln() - (probe.tensors.len() as f64).ln(),
        // A mean of positive samples is never smaller than its standard error.
        variance: (divergence.standard_error / divergence.mean)
            .min(1.0)
            .powi(2),
    };
    probe
        .tensors
        .iter()
        .all(|name| split_name(name).1 == kind)
        .then_some((kind, level))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::TensorSummary;
    use crate::stats::Estimate;

    /// Each probe is its divergence, its relative standard error, and its tensors' relative errors.
    fn derived(probes: &[(f64, f64, &[f64])]) -> Vec<f64> {
        let mut report = Report::default();
        for &(mean, noise, errors) in probes {
            let layers = report.tensors.len()..report.tensors.len() + errors.len();
            let tensors: Vec<_> = layers
                .map(|layer| format!("blk.{layer}.attn_v.weight"))
                .collect();
            let summaries = tensors.iter().map(|name| TensorSummary {
                name: name.clone(),
                ..Default::default()
            });
            report.tensors.extend(summaries);
            let divergence = Some(Estimate {
                mean,
                standard_error: mean * noise,
                samples: 4,
                weight: 4.0,
            });
            report.probes.push(Probe {
                tensors,
                divergence,
                relative_errors: errors.to_vec(),
                input_rounding: None,
            });
        }
        report.derive_sensitivity();
        report
            .tensors
            .iter()
            .map(|tensor| tensor.sensitivity.unwrap())
            .collect()
    }

    #[test]
    fn a_probe_is_split_by_relative_errors() {
        assert_eq!(derived(&[(8.0, 0.1, &[0.25, 0.75])]), [2.0, 6.0]);
        assert_eq!(derived(&[(8.0, 0.1, &[0.0, 0.0])]), [4.0, 4.0]);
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
