//! The files and tables of a job.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::files;
use super::setup::Setup;
use crate::atomic;
use crate::calibrate::{self, State, WeightScores};
use crate::cli::{NAME_AND_VERSION, console, inputs};
use crate::gguf;
use crate::model::{Model, Site};
use crate::report::{
    self, BlockScores, Calibration, LayerScores, Probe, Ranking, Report, Scope, TensorSummary,
};
use crate::stats::{Estimate, RunningMean};

/// Prints the tables first, so that a failed write does not lose them. The imatrix comes last, because once it
/// has been added to an `--in-file` of the same name, the job counts as done.
pub fn write(
    setup: &Setup,
    state: &State,
    weight_scores: Option<&WeightScores>,
    out: &mut dyn Write,
) -> Result<()> {
    let output = &setup.flags.output;
    let written = write_scores(setup, state, weight_scores, out);
    if setup.is_in_output_already() && setup.in_files.added == 0 {
        setup
            .console
            .say(&format!("left {} as it is", output.path().display()));
    } else if written.is_ok() || setup.saves_on_the_way() {
        files::write_imatrix(&setup.imatrix(&state.totals)?, output)?;
        setup
            .console
            .say(&format!("wrote {}", output.path().display()));
    }
    written
}

/// Writes what a run that cannot go on has found, and returns the name of its imatrix.
pub fn write_unfinished(setup: &Setup, state: &State, out: &mut dyn Write) -> Result<PathBuf> {
    let output = &setup.flags.output;
    if let Err(error) = write_scores(setup, state, None, out) {
        console::warn(&format!("{error:#}"));
    }
    // An output that is added to must stay as it is, or the resumed run would count these chunks twice.
    let is_added_to = setup.in_files.output.is_some();
    let path = if is_added_to {
        output.snapshot_path(state.totals.chunks)
    } else {
        output.path().to_owned()
    };
    setup
        .imatrix(&state.totals)?
        .write(&path, output.format())?;
    Ok(path)
}

/// The tables and reports, without the scores that are not there.
fn write_scores(
    setup: &Setup,
    state: &State,
    weight_scores: Option<&WeightScores>,
    out: &mut dyn Write,
) -> Result<()> {
    let scores = &setup.flags.scores;
    let report = build_report(setup, state, weight_scores);
    if scores.layer_similarity {
        report::write_similarity(&report, out)?;
    }
    if scores.lim_scores {
        report::write_lim_scores(&report, out)?;
    }
    if weight_scores.is_some() {
        report::write_weight_scores(&report, out)?;
    }
    let is_probed = setup
        .probes
        .as_ref()
        .is_some_and(|set| state.probes.len() == set.own.len());
    if is_probed && report.calibration.shard_count == 1 {
        writeln!(out)?;
        report::write_ranking(
            Ranking::Sensitivity,
            &report.rank(Ranking::Sensitivity, Scope::AllLayers)?,
            out,
        )?;
    }
    scores
        .report
        .iter()
        .try_for_each(|path| report.write(path))?;
    scores
        .html
        .iter()
        .try_for_each(|path| atomic::replace(path, |out| report::write_html(&report, out)))
}

fn negated(estimate: Estimate) -> Estimate {
    Estimate {
        mean: -estimate.mean,
        ..estimate
    }
}

fn block_scores(means: [RunningMean; 3], convert: fn(Estimate) -> Estimate) -> BlockScores {
    let [layer, attention, ffn] = means.map(|mean| convert(mean.estimate().unwrap_or_default()));
    BlockScores {
        layer,
        attention,
        ffn,
    }
}

fn build_report(setup: &Setup, state: &State, weight_scores: Option<&WeightScores>) -> Report {
    let (model, totals, job) = (&setup.model, &state.totals, setup.job());
    let (shard, shard_count) = setup.flags.run.shard.unwrap_or((1, 1));
    let layers = totals.layers.iter().enumerate().map(|(layer, means)| {
        let experts = model
            .slots
            .iter()
            .position(|slot| slot.layer == layer && slot.site == Site::Experts);
        LayerScores {
            similarity: block_scores(means.normed, |cosine| cosine),
            lim: block_scores(means.residual, negated),
            zd: weight_scores.map(|scores| scores.zd[layer]),
            expert_tokens: experts
                .map(|slot| totals.squares[slot].counts.clone())
                .unwrap_or_default(),
        }
    });
    let calibration = Calibration {
        texts: setup.corpus.names_in(0..setup.corpus.chunks.len()),
        imatrix: inputs::file_name(setup.flags.output.path()),
        fingerprint: calibrate::chunks_fingerprint(&setup.corpus.chunks),
        chunk_size: setup.corpus.chunk_size as u64,
        chunks: totals.held().count() as u64,
        tokens: totals
            .held()
            .map(|chunk| job.chunks[chunk].len() as u64)
            .sum(),
        missing_chunks: (job.chunks.len() - totals.held().count()) as u64,
        shards: vec![shard as u32],
        shard_count: shard_count as u32,
    };
    let mut report = Report {
        schema_version: calibration.schema_version(),
        generator: NAME_AND_VERSION.to_owned(),
        model: setup.summary.clone(),
        calibration,
        loss: totals.loss.estimate(),
        layers: layers.collect(),
        tensors: tensors(model, state, weight_scores),
        probes: probes(setup, state),
    };
    report.derive_sensitivity();
    report
}

fn tensors(
    model: &Model,
    state: &State,
    weight_scores: Option<&WeightScores>,
) -> Vec<TensorSummary> {
    let summary = |(index, tensor): (usize, &gguf::Tensor)| TensorSummary {
        name: tensor.name.clone(),
        shape: tensor.shape.clone(),
        ty: tensor.ty.name().to_owned(),
        spectral_norm: weight_scores.and_then(|scores| scores.spectral_norms.get(&index).copied()),
        ..TensorSummary::default()
    };
    let mut tensors: Vec<_> = model
        .gguf
        .tensors()
        .iter()
        .enumerate()
        .map(summary)
        .collect();
    for slot in &model.slots {
        let next = state
            .totals
            .layers
            .get(slot.layer + 1)
            .and_then(|layer| layer.inputs.get(&slot.site));
        for &index in &slot.tensors {
            let namesake = tensors[index].name.replacen(
                &format!(".{}.", slot.layer),
                &format!(".{}.", slot.layer + 1),
                1,
            );
            tensors[index].has_entry = true;
            tensors[index].input_lim = model
                .gguf
                .tensor(&namesake)
                .and(next)
                .and_then(RunningMean::estimate)
                .map(negated);
        }
    }
    tensors
}

fn probes(setup: &Setup, state: &State) -> Vec<Probe> {
    let Some(set) = &setup.probes else {
        return vec![];
    };
    let names = |tensors: &[usize]| {
        tensors
            .iter()
            .map(|&index| setup.model.gguf.tensors()[index].name.clone())
            .collect()
    };
    let mut probes: Vec<_> = set
        .probes
        .iter()
        .map(|probe| Probe {
            tensors: names(&probe.tensors),
            ..Probe::default()
        })
        .collect();
    for (&index, result) in set.own.iter().zip(&state.probes) {
        probes[index].divergence = result.divergence.estimate();
        probes[index].input_rounding = result.input_rounding;
        probes[index]
            .relative_errors
            .clone_from(&result.relative_errors);
    }
    probes
}
