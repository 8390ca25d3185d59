//! What each tensor takes and costs in each type.
//!
//! ```text
//! cost = sensitivity × the type's relative error + ROUNDING_SHARE × the cost of rounding the input
//! ```
//!
//! A sensitivity is the cost of storing the tensor as q3_K: measured, or guessed from a ranking.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::{Palette, Quantizer, TypeChoice};
use crate::gguf::{DEFAULT_ALIGNMENT, kind_of, split_name};
use crate::quant::{GgmlType, is_quantizable};
use crate::stats::{Ranking, Report, Scope, TensorSummary};

/// Only CPUs round an input as was measured, while an error in the weights costs on any device.
/// Counted in full, the rounding can take so many bits from the layers that the file is worse.
const ROUNDING_SHARE: f64 = 0.5;
/// One more bit per weight quarters the squared error, so this factor in sensitivity earns a bit.
const ONE_BIT: f64 = 4.0;
/// Bits per weight by which the stock mixes favour the output matrix, which no ranking covers.
const OUTPUT_EXTRA_BITS: f64 = 2.5;

/// The relative errors that were measured on some tensors themselves, by the tensor's name and the type.
pub type OwnErrors<'a> = HashMap<(&'a str, GgmlType), f64>;

#[derive(Clone, Copy)]
pub struct TensorCosts<'a> {
    pub summary: &'a TensorSummary,
    /// Its type in the calibrated file.
    pub stored: GgmlType,
    sensitivity: f64,
    /// The cost of rounding its input in blocks of 32, and of 256.
    input_rounding: [f64; 2],
}

impl<'a> TensorCosts<'a> {
    /// Returns one for each tensor. Fails if the report lacks the score.
    pub fn of_all(report: &'a Report, by: Ranking) -> Result<Vec<Self>> {
        let mut roundings = HashMap::new();
        let sensitivities = if by == Ranking::Sensitivity {
            report.check_probes()?;
            let probes = report.probes.iter();
            roundings.extend(probes.filter_map(|it| it.tensors.first().zip(it.input_rounding)));
            measured_sensitivities(&report.tensors)
                .context("no probe changed the model's output: choose another order with --by")?
        } else {
            guessed_sensitivities(report, by)?
        };
        let mut tensors = vec![];
        for (summary, sensitivity) in report.tensors.iter().zip(sensitivities) {
            tensors.push(Self {
                summary,
                stored: summary.stored_type()?,
                sensitivity,
                input_rounding: roundings.get(&summary.name).copied().unwrap_or_default(),
            });
        }
        Ok(tensors)
    }

    /// Returns one for each tensor, for a plan that only has to find out which sizes can be reached.
    pub fn of_equal_weights(report: &'a Report) -> Result<Vec<Self>> {
        let of = |summary: &'a TensorSummary| {
            Ok(Self {
                summary,
                stored: summary.stored_type()?,
                sensitivity: summary.weights() as f64,
                input_rounding: [0.0; 2],
            })
        };
        report.tensors.iter().map(of).collect()
    }

    /// Returns the types that suit it, with their relative errors.
    pub fn types(&self, palette: &Palette) -> Vec<(GgmlType, f64)> {
        let mut types = palette.for_tensor(self.summary.shape[0], self.summary.has_entry);
        // The quantizer copies a tensor that keeps its type, which adds no error.
        if palette.keeps(self.stored) {
            types.insert(0, (self.stored, 0.0));
        }
        types
    }

    pub fn cost(&self, ty: GgmlType, error: f64, quantizer: Quantizer) -> f64 {
        let [short_blocks, long_blocks] = self.input_rounding;
        let rounding = match quantizer.input_block_len(ty) {
            None => 0.0,
            Some(256) => long_blocks,
            Some(_) => short_blocks,
        };
        self.sensitivity * error + ROUNDING_SHARE * rounding
    }

    pub fn choice(&self, ty: GgmlType, palette: &Palette) -> TypeChoice<'a> {
        let shape = &self.summary.shape;
        let bytes = ty.row_bytes(shape[0]).unwrap_or(0) * shape[1..].iter().product::<usize>();
        TypeChoice {
            name: &self.summary.name,
            ty,
            bytes: bytes.next_multiple_of(DEFAULT_ALIGNMENT) as u64,
            is_requantized: self.stored.is_quantized() && self.stored != ty,
            is_fallback: !palette.contains(ty),
        }
    }
}

/// Returns `None` if no probe changed the model's output.
///
/// Calibration never uses some tensors, such as those for multi-token prediction. Per weight, they
/// get the median of their kind, or else of the model.
fn measured_sensitivities(tensors: &[TensorSummary]) -> Option<Vec<f64>> {
    let measured = |tensor: &TensorSummary| tensor.sensitivity.filter(|&value| value > 0.0);
    let mut per_weight = HashMap::<&str, Vec<f64>>::new();
    for tensor in tensors {
        if is_quantizable(&tensor.name, &tensor.shape)
            && let Some(value) = measured(tensor)
        {
            let of_kind = per_weight.entry(kind_of(&tensor.name)).or_default();
            of_kind.push(value / tensor.weights() as f64);
        }
    }
    let overall = median(per_weight.values().flatten().copied().collect())?;
    let mut by_kind = HashMap::new();
    for (kind, values) in per_weight {
        by_kind.insert(kind, median(values)?);
    }
    let sensitivity = |tensor: &TensorSummary| {
        let typical = by_kind.get(kind_of(&tensor.name)).unwrap_or(&overall);
        measured(tensor).unwrap_or(typical * tensor.weights() as f64)
    };
    Some(tensors.iter().map(sensitivity).collect())
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Spreads the ranked layers evenly over one bit per weight, with all other tensors in the middle.
fn guessed_sensitivities(report: &Report, by: Ranking) -> Result<Vec<f64>> {
    let ranked = report.rank(by, Scope::AllLayers)?;
    let mut layer_bits = HashMap::new();
    for (rank, row) in ranked.iter().enumerate() {
        layer_bits.insert(row.layer, 0.5 - (rank as f64 + 0.5) / ranked.len() as f64);
    }
    let is_ranked = |kind: &str| match by {
        Ranking::Ffn | Ranking::LimFfn => kind.starts_with("ffn_"),
        Ranking::Attention | Ranking::LimAttention => !kind.starts_with("ffn_"),
        _ => true,
    };
    let is_tied = report.has_tied_embedding();
    let sensitivity = |tensor: &TensorSummary| {
        let extra_bits = match split_name(&tensor.name) {
            (None, "output") => OUTPUT_EXTRA_BITS,
            (None, "token_embd") if is_tied => OUTPUT_EXTRA_BITS,
            (Some(layer), kind) if is_ranked(kind) => *layer_bits.get(&layer).unwrap_or(&0.0),
            _ => 0.0,
        };
        tensor.weights() as f64 * ONE_BIT.powf(extra_bits)
    };
    Ok(report.tensors.iter().map(sensitivity).collect())
}
