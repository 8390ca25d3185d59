//! The files and tables of a finished job.

use std::io::Write;

use anyhow::Result;

use super::setup::Setup;
use crate::atomic;
use crate::calibrate::{self, State, WeightScores};
use crate::cli::{NAME_AND_VERSION, console, inputs};
use crate::gguf::{self, Gguf, Metadata, Value};
use crate::importance::{Estimate, RunningMean};
use crate::model::{Model, Site};
use crate::report::{
    self, BlockScores, Calibration, LayerScores, Probe, Ranking, Report, Scope, TensorSummary,
};

/// Prints the tables first, so that a failed write does not lose them. The imatrix comes last: it may replace
/// an `--in-file`, after which the job could not be resumed.
pub fn write(
    setup: &Setup,
    state: &State,
    weight_scores: Option<&WeightScores>,
    out: &mut dyn Write,
) -> Result<()> {
    let (scores, path) = (&setup.flags.scores, &setup.flags.output.path);
    let report = build_report(setup, state, weight_scores);
    if scores.layer_similarity {
        report::write_similarity(&report, out)?;
    }
    if scores.lim_scores {
        report::write_lim_scores(&report, out)?;
    }
    if scores.weight_scores {
        report::write_weight_scores(&report, out)?;
    }
    if scores.sensitivity && report.calibration.shard_count == 1 {
        writeln!(out)?;
        report::write_ranking(
            Ranking::Sensitivity,
            &report.rank(Ranking::Sensitivity, Scope::AllLayers)?,
            out,
        )?;
    }
    let written = scores.report.iter().try_for_each(|path| report.write(path)).and_then(|()| {
        scores.html.iter().try_for_each(|path| atomic::replace(path, |out| report::write_html(&report, out)))
    });
    if written.is_ok() || setup.saves_on_the_way {
        setup.save(&state.totals, path)?.iter().for_each(|warning| console::warn(warning));
        setup.console.say(&format!("wrote {}", path.display()));
    }
    written
}

/// The header that the quantizers write, but for the keys that name the imatrix.
pub fn quantized_header_bytes(gguf: &Gguf) -> u64 {
    let mut keys = Metadata::default();
    let is_kept = |key: &str| !key.starts_with("split.") && !key.starts_with("quantize.imatrix.");
    for (key, value) in gguf.metadata.iter().filter(|(key, _)| is_kept(key)) {
        keys.set(key, value.clone());
    }
    keys.set("general.file_type", Value::U32(0));
    keys.set("general.quantization_version", Value::U32(0));
    gguf::header_len(&keys, gguf.tensors().iter().map(|tensor| (tensor.name.as_str(), &tensor.shape[..])))
        as u64
}

fn negated(estimate: Estimate) -> Estimate {
    Estimate { mean: -estimate.mean, ..estimate }
}

fn block_scores(means: [RunningMean; 3], convert: fn(Estimate) -> Estimate) -> BlockScores {
    let [layer, attention, ffn] = means.map(|mean| convert(mean.estimate().unwrap_or_default()));
    BlockScores { layer, attention, ffn }
}

fn build_report(setup: &Setup, state: &State, weight_scores: Option<&WeightScores>) -> Report {
    let (model, totals, job) = (&setup.model, &state.totals, setup.job());
    let (shard, shard_count) = setup.flags.run.shard.unwrap_or((1, 1));
    let layers = totals.layers.iter().enumerate().map(|(layer, means)| {
        let experts = model.slots.iter().position(|slot| slot.layer == layer && slot.site == Site::Experts);
        LayerScores {
            similarity: block_scores(means.normed, |cosine| cosine),
            lim: block_scores(means.residual, negated),
            zd: weight_scores.map(|scores| scores.zd[layer]),
            expert_tokens: experts.map(|slot| totals.squares[slot].counts.clone()).unwrap_or_default(),
        }
    });
    let mut report = Report {
        schema_version: report::SCHEMA_VERSION,
        generator: NAME_AND_VERSION.to_owned(),
        model: setup.summary.clone(),
        calibration: Calibration {
            texts: setup.corpus.names.clone(),
            imatrix: inputs::file_name(&setup.flags.output.path),
            fingerprint: calibrate::chunks_fingerprint(&setup.corpus.chunks),
            chunk_size: setup.flags.text.ctx_size as u64,
            chunks: job.chunks.len() as u64,
            tokens: job.tokens(0..job.chunks.len()) as u64,
            shards: vec![shard as u32],
            shard_count: shard_count as u32,
        },
        loss: totals.loss.estimate(),
        layers: layers.collect(),
        tensors: tensors(model, state, weight_scores),
        probes: probes(setup, state),
    };
    report.derive_sensitivity();
    report
}

fn tensors(model: &Model, state: &State, weight_scores: Option<&WeightScores>) -> Vec<TensorSummary> {
    let summary = |(index, tensor): (usize, &gguf::Tensor)| TensorSummary {
        name: tensor.name.clone(),
        shape: tensor.shape.clone(),
        ty: tensor.ty.name().to_owned(),
        spectral_norm: weight_scores.and_then(|scores| scores.spectral_norms.get(&index).copied()),
        ..TensorSummary::default()
    };
    let mut tensors: Vec<_> = model.gguf.tensors().iter().enumerate().map(summary).collect();
    for slot in &model.slots {
        let next = state.totals.layers.get(slot.layer + 1).and_then(|layer| layer.inputs.get(&slot.site));
        for &index in &slot.tensors {
            let namesake = tensors[index].name.replacen(
                &format!(".{}.", slot.layer),
                &format!(".{}.", slot.layer + 1),
                1,
            );
            tensors[index].has_entry = true;
            tensors[index].input_lim =
                model.gguf.tensor(&namesake).and(next).and_then(RunningMean::estimate).map(negated);
        }
    }
    tensors
}

fn probes(setup: &Setup, state: &State) -> Vec<Probe> {
    let Some(set) = &setup.probes else { return vec![] };
    let names = |tensors: &[usize]| {
        tensors.iter().map(|&index| setup.model.gguf.tensors()[index].name.clone()).collect()
    };
    let mut probes: Vec<_> =
        set.probes.iter().map(|probe| Probe { tensors: names(&probe.tensors), ..Probe::default() }).collect();
    for (&index, result) in set.own.iter().zip(&state.probes) {
        probes[index].divergence = result.divergence.estimate();
        probes[index].input_rounding = result.input_rounding;
        probes[index].relative_errors.clone_from(&result.relative_errors);
    }
    probes
}
