//! How much is at stake in each tensor: the cost of storing it as q3_K, measured or guessed from a
//! ranking.

use std::collections::HashMap;

use crate::gguf::split_name;
use crate::quant::is_quantizable;
use crate::stats::{Ranked, Ranking, TensorSummary};

/// One more bit per weight divides the squared error by four, so a tensor that matters four times
/// as much per weight earns one more bit.
const ONE_BIT: f64 = 4.0;
/// A ranking says nothing about the output matrix. The stock mixes keep it about this far above the
/// layers.
const OUTPUT_EXTRA_BITS: f64 = 2.5;

/// Returns each tensor's measured sensitivity, or `None` if no probe changed the model's output.
///
/// A tensor that calibration never used, such as one that predicts further tokens, may still be
/// used later. Per weight, it counts as the median of its kind, or else of the model.
pub fn measured_stakes(tensors: &[TensorSummary]) -> Option<Vec<f64>> {
    let measured = |tensor: &TensorSummary| tensor.sensitivity.filter(|&value| value > 0.0);
    let mut per_weight = HashMap::<&str, Vec<f64>>::new();
    for tensor in tensors {
        if is_quantizable(&tensor.name, &tensor.shape)
            && let Some(value) = measured(tensor)
        {
            let (_, kind) = split_name(&tensor.name);
            per_weight
                .entry(kind)
                .or_default()
                .push(value / weights(tensor));
        }
    }
    let overall = median(per_weight.values().flatten().copied().collect())?;
    let mut typical = HashMap::new();
    for (kind, values) in per_weight {
        typical.insert(kind, median(values)?);
    }

    let mut stakes = vec![];
    for tensor in tensors {
        let (_, kind) = split_name(&tensor.name);
        let assumed = typical.get(kind).unwrap_or(&overall) * weights(tensor);
        stakes.push(measured(tensor).unwrap_or(assumed));
    }
    Some(stakes)
}

/// Spreads the `ranked` layers evenly over one bit per weight. What the ranking does not cover lies
/// in the middle.
pub fn ranked_stakes(tensors: &[TensorSummary], by: Ranking, ranked: &[Ranked]) -> Vec<f64> {
    let mut layer_bits = HashMap::new();
    for (rank, row) in ranked.iter().enumerate() {
        layer_bits.insert(row.layer, 0.5 - (rank as f64 + 0.5) / ranked.len() as f64);
    }
    let is_tied = tensors.iter().all(|tensor| tensor.name != "output.weight");
    let mut stakes = vec![];
    for tensor in tensors {
        let extra_bits = match split_name(&tensor.name) {
            (None, "output") => OUTPUT_EXTRA_BITS,
            (None, "token_embd") if is_tied => OUTPUT_EXTRA_BITS,
            (Some(layer), kind) if covers(by, kind) => {
                layer_bits.get(&layer).copied().unwrap_or(0.0)
            }
            _ => 0.0,
        };
        stakes.push(weights(tensor) * ONE_BIT.powf(extra_bits));
    }
    stakes
}

/// Tells whether a ranking says anything about this kind of tensor.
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
