//! Compares each probe's logits with the clean ones.

use std::collections::BTreeMap;
use std::ops::Range;

use super::coarse::QuantError;
use super::rows::ProbeRows;
use super::set::{ProbeResult, ProbeSpec};
use super::view::ProbeView;
use crate::kernels::{Matrix, math};
use crate::model::{Halt, Head, Pass};
use crate::stats::{Predictions, RunningMean};

/// On a CPU, llama.cpp rounds a product's input to 8 bits in blocks of one of these lengths.
const INPUT_BLOCKS: [usize; 2] = [32, 256];
/// A sequence counts for at most this many times the median one. Now and then a single token tips over and costs a
/// hundred times the usual, which in so small a sample would make all the layers before it look costly.
const MOST_OVER_MEDIAN: f64 = 3.0;
/// A divergence below this is only rounding.
const UNREACHED: f64 = 1e-7;

pub fn measure(
    layout: &ProbeRows,
    view: &ProbeView,
    head: &Head,
    pass: &Pass,
    residual: &Matrix,
) -> Result<Vec<ProbeResult>, Halt> {
    let sequences = pass.sequences;
    let per_probe = layout.clean.ranges.len();
    let (clean_sequences, probed_sequences) = sequences.ranges.split_at(per_probe);
    let mut clean = Predictions::at_once(
        head,
        pass,
        residual,
        compared_rows(clean_sequences),
        &|_| {},
    )?;
    let mut probed =
        Predictions::in_batches(head, pass, residual, compared_rows(probed_sequences))?;

    // The last norm's outliers can make the rounding of this input cost more than that of the weights.
    let is_output = |probe: &ProbeSpec| probe.tensors == [head.weight.tensor];
    let mut rounded = vec![];
    if layout.probes.iter().any(|probe| is_output(probe)) {
        for len in INPUT_BLOCKS {
            let round = |values: &mut [f32]| math::round_to_8_bits(values, len);
            rounded.push(Predictions::at_once(
                head,
                pass,
                residual,
                compared_rows(clean_sequences),
                &round,
            )?);
        }
    }

    for span in head.spans() {
        let base = clean.add_base_span(pass, &span)?;
        for predictions in rounded.iter_mut().chain([&mut probed]) {
            predictions.add_span(pass, &span, Some(&base))?;
        }
    }
    probed.check_finite(sequences)?;

    let by_sequence = probed.means(sequences, |index| {
        probed.by_row[index].divergence(&clean.by_row[index % clean.by_row.len()])
    });
    let quant_errors = view.quant_errors();
    let mut results = vec![];
    for (probe, means) in layout
        .probes
        .iter()
        .zip(by_sequence[per_probe..].chunks(per_probe))
    {
        results.push(ProbeResult {
            divergence: over_sequences(means),
            relative_errors: relative_errors(probe, &quant_errors),
            input_rounding: is_output(probe)
                .then(|| [0, 1].map(|index| mean_divergence(&rounded[index], &clean))),
        });
    }
    Ok(results)
}

/// Takes each sequence's mean divergence as one sample.
fn over_sequences(means: &[RunningMean]) -> RunningMean {
    let samples: Vec<_> = means.iter().filter_map(RunningMean::estimate).collect();
    let mut sorted: Vec<_> = samples.iter().map(|sample| sample.mean).collect();
    sorted.sort_by(f64::total_cmp);
    let median = sorted.get(sorted.len() / 2).copied().unwrap_or(0.0);
    // A tensor that most sequences never reach, such as an indexer's, has no typical cost to go by.
    let cap = if median > UNREACHED {
        MOST_OVER_MEDIAN * median
    } else {
        f64::INFINITY
    };
    let mut divergence = RunningMean::default();
    for sample in samples {
        divergence.add(sample.mean.min(cap), sample.weight);
    }
    divergence
}

/// The first eighth of a sequence has too little context to be like the rest of a text.
fn compared_rows(sequences: &[Range<usize>]) -> Vec<u32> {
    sequences
        .iter()
        .flat_map(|rows| (rows.start + rows.len().div_ceil(8)) as u32..rows.end as u32)
        .collect()
}

fn mean_divergence(predictions: &Predictions, base: &Predictions) -> f64 {
    let pairs = predictions.by_row.iter().zip(&base.by_row);
    let total: f64 = pairs.map(|(own, base)| own.divergence(base)).sum();
    (total / base.by_row.len() as f64).max(0.0)
}

/// A tensor that no row has reached is taken to be like the probe's others.
fn relative_errors(probe: &ProbeSpec, quant_errors: &BTreeMap<usize, QuantError>) -> Vec<f64> {
    let errors: Vec<_> = probe
        .tensors
        .iter()
        .map(|tensor| quant_errors.get(tensor)?.relative())
        .collect();
    let known = errors.iter().flatten();
    let typical = known.clone().sum::<f64>() / known.count().max(1) as f64;
    errors
        .iter()
        .map(|error| error.unwrap_or(typical))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sequence_cannot_outweigh_all_others() {
        let mean_of = |values: [f64; 4]| {
            let sequences = values.map(|value| {
                let mut mean = RunningMean::default();
                mean.add(value, 28.0);
                mean
            });
            over_sequences(&sequences).estimate().unwrap().mean
        };
        assert_eq!(mean_of([1.0, 1.0, 1.0, 3.0]), 1.5);
        assert_eq!(mean_of([1.0, 1.0, 1.0, 100.0]), 1.5);
        assert_eq!(mean_of([0.0, 0.0, 0.0, 8.0]), 2.0);
    }
}
