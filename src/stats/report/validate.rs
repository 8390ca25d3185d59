//! The conditions that every user of a report relies on.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use super::Report;
use crate::stats::{Estimate, LayerScores, Probe, TensorSummary};

const MAX_LAYERS: usize = 1 << 12;
const MAX_TENSORS: usize = 1 << 15;
const MAX_NAME_BYTES: usize = 1024;
const MAX_SHARDS: u32 = 1 << 20;
/// The most weights, bytes or tokens. Their sums, even in bits, stay far inside 64 bits.
const MAX_COUNT: u64 = 1 << 50;
/// Below this, squares and sums of scores stay finite.
const MAX_SCORE: f64 = 1e50;

impl Report {
    pub fn validate(&self) -> Result<()> {
        ensure!(self.schema_version >= 1, "schema versions start at 1");
        ensure!(
            self.layers.len() <= MAX_LAYERS,
            "it has more than {MAX_LAYERS} layers"
        );
        ensure!(
            self.tensors.len() <= MAX_TENSORS,
            "it has more than {MAX_TENSORS} tensors"
        );
        ensure!(
            self.model.header_bytes <= MAX_COUNT,
            "its header size is out of range"
        );
        for cache in self.model.runtime.iter().flat_map(|shape| &shape.caches) {
            let is_in_range = |size: u64| (1..=MAX_COUNT).contains(&size);
            ensure!(
                is_in_range(cache.head_len) && is_in_range(cache.pool_len),
                "a shape of its KV cache is out of range"
            );
        }
        self.check_calibration()?;
        if let Some(loss) = &self.loss {
            check_estimate(loss).context("loss")?;
        }
        for (index, layer) in self.layers.iter().enumerate() {
            check_layer(layer).with_context(|| format!("layer {index}"))?;
        }

        let mut unprobed = HashSet::new();
        let mut weights = 0;
        for tensor in &self.tensors {
            ensure!(
                tensor.name.len() <= MAX_NAME_BYTES,
                "a tensor's name is over {MAX_NAME_BYTES} bytes"
            );
            ensure!(
                unprobed.insert(tensor.name.as_str()),
                "tensor {:?} appears twice",
                tensor.name
            );
            weights += check_tensor(tensor).with_context(|| format!("tensor {:?}", tensor.name))?;
            ensure!(
                weights <= MAX_COUNT,
                "its tensors have more than {MAX_COUNT} weights"
            );
        }
        for (index, probe) in self.probes.iter().enumerate() {
            check_probe(probe, &mut unprobed).with_context(|| format!("probe {index}"))?;
        }
        Ok(())
    }

    fn check_calibration(&self) -> Result<()> {
        let job = &self.calibration;
        let (shards, count) = (&job.shards, job.shard_count);
        ensure!(
            job.chunks.max(job.tokens) <= MAX_COUNT,
            "its count of chunks or tokens is out of range"
        );
        ensure!(
            (1..=MAX_SHARDS).contains(&count),
            "its shard count is not 1 to {MAX_SHARDS}"
        );
        let in_range = shards.iter().all(|shard| (1..=count).contains(shard));
        ensure!(
            in_range && !shards.is_empty() && shards.is_sorted_by(|a, b| a < b),
            "its shards are not an ascending list from 1 to {count}"
        );
        Ok(())
    }
}

fn check_layer(layer: &LayerScores) -> Result<()> {
    for scores in [&layer.similarity, &layer.lim] {
        check_estimate(&scores.layer)?;
        check_estimate(&scores.attention)?;
        check_estimate(&scores.ffn)?;
    }
    ensure!(
        layer.zd.is_none_or(|zd| (0.0..=1.0).contains(&zd)),
        "its zd is not between 0 and 1"
    );
    let tokens = layer.expert_tokens.iter().copied();
    let routed = tokens.fold(0, u64::saturating_add);
    ensure!(
        routed <= MAX_COUNT,
        "its experts' token counts are out of range"
    );
    Ok(())
}

/// Returns the number of weights.
fn check_tensor(tensor: &TensorSummary) -> Result<u64> {
    let (shape, rank) = (&tensor.shape, tensor.shape.len());
    ensure!(
        (1..=4).contains(&rank),
        "it has {rank} dimensions, not 1 to 4"
    );
    let sizes = shape.iter().map(|&size| size as u64);
    let weights = sizes.fold(1, u64::saturating_mul);
    ensure!(
        (1..=MAX_COUNT).contains(&weights),
        "its shape {shape:?} is out of range"
    );
    let ty = tensor.stored_type()?;
    ensure!(
        ty.row_bytes(shape[0]).is_some(),
        "rows of {} do not fit type {ty}",
        shape[0]
    );
    tensor.input_lim.iter().try_for_each(check_estimate)?;
    tensor.spectral_norm.iter().try_for_each(check_magnitude)?;
    tensor.sensitivity.iter().try_for_each(check_magnitude)?;
    Ok(weights)
}

/// Takes the probe's tensors out of `unprobed`, so that a second probe of one is noticed.
fn check_probe(probe: &Probe, unprobed: &mut HashSet<&str>) -> Result<()> {
    ensure!(!probe.tensors.is_empty(), "it has no tensors");
    for name in &probe.tensors {
        ensure!(
            unprobed.remove(name.as_str()),
            "tensor {name:?} is unknown or probed twice"
        );
    }
    let left_to_another_shard = probe.divergence.is_none() && probe.relative_errors.is_empty();
    ensure!(
        left_to_another_shard || probe.relative_errors.len() == probe.tensors.len(),
        "it has {} relative errors for {} tensors",
        probe.relative_errors.len(),
        probe.tensors.len()
    );
    probe.divergence.iter().try_for_each(check_estimate)?;
    probe.relative_errors.iter().try_for_each(check_magnitude)?;
    let mut roundings = probe.input_rounding.iter().flatten();
    roundings.try_for_each(check_magnitude)
}

fn check_estimate(estimate: &Estimate) -> Result<()> {
    let mean = estimate.mean;
    ensure!(mean.abs() <= MAX_SCORE, "the mean {mean:e} is out of range");
    ensure!(
        estimate.samples <= MAX_COUNT,
        "a count of samples is out of range"
    );
    check_magnitude(&estimate.standard_error)?;
    check_magnitude(&estimate.weight)
}

fn check_magnitude(value: &f64) -> Result<()> {
    ensure!(
        (0.0..=MAX_SCORE).contains(value),
        "the value {value:e} is out of range"
    );
    Ok(())
}
