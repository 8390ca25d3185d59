//! The rows of one wave of probes: the clean sequences, then a copy of them for each probe that has begun.

use std::collections::HashMap;

use super::{ProbeResult, ProbeSet, ProbeSpec};
use crate::calibrate::scoring::Scored;
use crate::kernels::Matrix;
use crate::model::{Coarse, Damage, Halt, Head, Pass, Sequences};
use crate::stats::RunningMean;

pub struct ProbeWave<'a> {
    clean: &'a Sequences,
    probes: Vec<&'a ProbeSpec>,
}

impl<'a> ProbeWave<'a> {
    /// `count` of the shard's probes from `first` on.
    pub fn new(set: &'a ProbeSet, first: usize, count: usize) -> Self {
        Self {
            clean: &set.sequences,
            probes: set.own[first..][..count]
                .iter()
                .map(|&index| &set.probes[index])
                .collect(),
        }
    }

    pub fn sequences_in(&self, layer: usize) -> Sequences {
        let copies = 1 + self
            .probes
            .partition_point(|probe| probe.first_layer <= layer);
        let clean = self
            .clean
            .ranges
            .iter()
            .map(|rows| &self.clean.tokens[rows.clone()]);
        Sequences::new(std::iter::repeat_n(clean, copies).flatten())
    }

    pub fn coarse(&self, damage_by_tensor: HashMap<usize, Damage>) -> Coarse {
        let clean_rows = self.clean.rows();
        let mut rows_by_tensor = HashMap::new();
        for (copy, probe) in (1..).zip(&self.probes) {
            let rows = copy * clean_rows..(copy + 1) * clean_rows;
            rows_by_tensor.extend(probe.tensors.iter().map(|&tensor| (tensor, rows.clone())));
        }
        Coarse {
            clean_rows,
            rows_by_tensor,
            damage_by_tensor,
            ..Coarse::default()
        }
    }

    /// Compares each probe's logits with the clean ones.
    pub fn measure(
        &self,
        head: &Head,
        pass: &mut Pass,
        residual: &Matrix,
    ) -> Result<Vec<ProbeResult>, Halt> {
        let (sequences, per_probe) = (pass.sequences, self.clean.ranges.len());
        // The first tokens have too little context to be like the rest of a text.
        let rows_of = |ranges: &[std::ops::Range<usize>]| -> Vec<u32> {
            ranges
                .iter()
                .flat_map(|rows| (rows.start + rows.len() / 8) as u32..rows.end as u32)
                .collect()
        };
        let (clean, probed) = sequences.ranges.split_at(per_probe);
        let mut clean = Scored::new(head, pass, residual, rows_of(clean), usize::MAX);
        let mut probed = Scored::new(
            head,
            pass,
            residual,
            rows_of(probed),
            pass.engine.batch_rows,
        );
        // The last norm's outliers can make llama.cpp's rounding of this input cost more than the weights' own.
        let is_output = |probe: &ProbeSpec| probe.tensors == [head.weight.tensor];
        let has_output = self.probes.iter().any(|probe| is_output(probe));
        let mut rounded =
            has_output.then(|| [32, 256].map(|len| clean.rounded(pass, residual, len)));
        for tile in head.tiles() {
            let base = clean.base_tile(pass, &tile)?;
            for scored in rounded.iter_mut().flatten().chain([&mut probed]) {
                scored.add_tile(pass, &tile, Some(&base))?;
            }
        }
        probed.check(sequences)?;
        let base = |index: usize| &clean.predictions[index % clean.rows.len()];
        let means = probed.means(sequences, |index| {
            probed.predictions[index].divergence(base(index))
        });

        let mean_divergence = |scored: Scored| {
            let rows = scored.predictions.iter().zip(&clean.predictions);
            (rows.map(|(own, base)| own.divergence(base)).sum::<f64>() / clean.rows.len() as f64)
                .max(0.0)
        };
        let input_rounding = rounded.map(|rounded| rounded.map(mean_divergence));

        let damage = pass.coarse.as_ref().map(|coarse| &coarse.damage_by_tensor);
        let result = |(probe, means): (&&ProbeSpec, &[RunningMean])| {
            let mut divergence = RunningMean::default();
            means
                .iter()
                .filter_map(RunningMean::estimate)
                .for_each(|mean| divergence.add(mean.mean, mean.weight));
            let errors: Vec<_> = probe
                .tensors
                .iter()
                .map(|tensor| damage?.get(tensor)?.relative())
                .collect();
            // A tensor that no row reached is taken to be like the others.
            let typical = errors.iter().flatten().sum::<f64>()
                / errors.iter().flatten().count().max(1) as f64;
            ProbeResult {
                divergence,
                input_rounding: input_rounding.filter(|_| is_output(probe)),
                relative_errors: errors
                    .iter()
                    .map(|error| error.unwrap_or(typical))
                    .collect(),
            }
        };
        Ok(self
            .probes
            .iter()
            .zip(means[per_probe..].chunks(per_probe))
            .map(result)
            .collect())
    }
}
