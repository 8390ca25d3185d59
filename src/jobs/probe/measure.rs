//! Compares each probe's logits with the clean ones.

use std::collections::BTreeMap;
use std::ops::Range;

use super::coarse::Damage;
use super::set::{ProbeResult, ProbeSpec};
use super::twins::Twins;
use super::view::ProbeView;
use crate::kernels::{Matrix, math};
use crate::model::{Halt, Head, Pass};
use crate::stats::{Predictions, RunningMean};

/// On a CPU, llama.cpp rounds a product's input to 8 bits in blocks of one of these lengths.
const INPUT_BLOCKS: [usize; 2] = [32, 256];

pub fn measure(
    twins: &Twins,
    view: &ProbeView,
    head: &Head,
    pass: &Pass,
    residual: &Matrix,
) -> Result<Vec<ProbeResult>, Halt> {
    let sequences = pass.sequences;
    let per_probe = twins.clean.ranges.len();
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
    if twins.probes.iter().any(|probe| is_output(probe)) {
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
    let damage = view.damage();
    let mut results = vec![];
    for (probe, means) in twins
        .probes
        .iter()
        .zip(by_sequence[per_probe..].chunks(per_probe))
    {
        let mut divergence = RunningMean::default();
        for mean in means.iter().filter_map(RunningMean::estimate) {
            divergence.add(mean.mean, mean.weight);
        }
        results.push(ProbeResult {
            divergence,
            relative_errors: relative_errors(probe, &damage),
            input_rounding: is_output(probe)
                .then(|| [0, 1].map(|index| mean_divergence(&rounded[index], &clean))),
        });
    }
    Ok(results)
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
fn relative_errors(probe: &ProbeSpec, damage: &BTreeMap<usize, Damage>) -> Vec<f64> {
    let errors: Vec<_> = probe
        .tensors
        .iter()
        .map(|tensor| damage.get(tensor)?.relative())
        .collect();
    let known = errors.iter().flatten();
    let typical = known.clone().sum::<f64>() / known.count().max(1) as f64;
    errors
        .iter()
        .map(|error| error.unwrap_or(typical))
        .collect()
}
