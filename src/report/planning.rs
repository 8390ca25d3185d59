//! What a report tells the recipe planner: how much each tensor matters.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::{Ranking, Report, Scope, TensorSummary};
use crate::gguf::split_name;
use crate::quant::GgmlType;
use crate::recipe::{Palette, Planner, Subject, Ties, is_quantizable};

/// One more bit per weight divides the squared error by four, so a tensor that matters four times as much
/// per weight earns one more bit.
const ONE_BIT: f64 = 4.0;
/// A ranking says nothing about the output matrix. The stock mixes keep it about this far above the layers.
const OUTPUT_EXTRA_BITS: f64 = 2.5;

impl Report {
    /// Fails if the report lacks the score. With [`Ranking::Sensitivity`], a recipe's cost is a KL divergence.
    pub fn planner(&self, by: Ranking, palette: &Palette, ties: Ties) -> Result<Planner<'_>> {
        let sensitivities = if by == Ranking::Sensitivity {
            self.measured_sensitivities()?
        } else {
            self.ranked_sensitivities(by)?
        };
        let probes = self.probes.iter().filter(|_| by == Ranking::Sensitivity);
        let roundings: HashMap<_, _> = probes
            .filter_map(|probe| probe.tensors.first().zip(probe.input_rounding))
            .collect();
        let mut subjects = vec![];
        for (tensor, sensitivity) in self.tensors.iter().zip(sensitivities) {
            let TensorSummary {
                name,
                shape,
                ty,
                has_entry,
                ..
            } = tensor;
            let ty = GgmlType::from_name(ty).with_context(|| format!("type {ty:?} is unknown"))?;
            let input_rounding = roundings.get(name).copied().unwrap_or_default();
            subjects.push(Subject {
                name,
                shape,
                ty,
                has_entry: *has_entry,
                sensitivity,
                input_rounding,
            });
        }
        Ok(Planner::new(
            self.model.header_bytes,
            &subjects,
            palette,
            ties,
        ))
    }

    /// A tensor that calibration never used, such as one that predicts further tokens, may still be used later.
    /// It counts as the median of its kind, or else of the model.
    fn measured_sensitivities(&self) -> Result<Vec<f64>> {
        self.check_probes()?;
        let measured = |tensor: &TensorSummary| tensor.sensitivity.filter(|&value| value > 0.0);
        let mut per_weight = HashMap::<_, Vec<_>>::new();
        for tensor in self
            .tensors
            .iter()
            .filter(|tensor| is_quantizable(&tensor.name, &tensor.shape))
        {
            if let Some(value) = measured(tensor) {
                per_weight
                    .entry(split_name(&tensor.name).1)
                    .or_default()
                    .push(value / weights(tensor));
            }
        }
        let overall = median(per_weight.values().flatten().copied().collect())
            .context("no probe changed the model's output: choose another order with --by")?;
        let typical: HashMap<_, _> = per_weight
            .into_iter()
            .filter_map(|(kind, values)| Some((kind, median(values)?)))
            .collect();
        let assumed = |tensor: &TensorSummary| {
            typical.get(split_name(&tensor.name).1).unwrap_or(&overall) * weights(tensor)
        };
        Ok(self
            .tensors
            .iter()
            .map(|tensor| measured(tensor).unwrap_or_else(|| assumed(tensor)))
            .collect())
    }

    /// Spreads the layers evenly over one bit per weight. What the ranking does not cover lies in the middle.
    fn ranked_sensitivities(&self, by: Ranking) -> Result<Vec<f64>> {
        let ranked = self.rank(by, Scope::AllLayers)?;
        let bits_of_rank = |rank: usize| 0.5 - (rank as f64 + 0.5) / ranked.len() as f64;
        let layer_bits: HashMap<_, _> = ranked
            .iter()
            .enumerate()
            .map(|(rank, row)| (row.layer, bits_of_rank(rank)))
            .collect();
        let is_tied = self
            .tensors
            .iter()
            .all(|tensor| tensor.name != "output.weight");
        let extra_bits = |tensor: &TensorSummary| match split_name(&tensor.name) {
            (None, "output") => OUTPUT_EXTRA_BITS,
            (None, "token_embd") if is_tied => OUTPUT_EXTRA_BITS,
            (Some(layer), kind) if covers(by, kind) => {
                layer_bits.get(&layer).copied().unwrap_or(0.0)
            }
            _ => 0.0,
        };
        Ok(self
            .tensors
            .iter()
            .map(|tensor| weights(tensor) * ONE_BIT.powf(extra_bits(tensor)))
            .collect())
    }
}

fn covers(by: Ranking, kind: &str) -> bool {
    match by {
        Ranking::Ffn | Ranking::LimFfn => kind.starts_with("ffn_"),
        Ranking::Attention | Ranking::LimAttention => !kind.starts_with("ffn_"),
        _ => true,
    }
}

fn weights(tensor: &TensorSummary) -> f64 {
    tensor.shape.iter().map(|&size| size as f64).product()
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
