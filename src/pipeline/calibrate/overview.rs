//! The main job's plan in words, and the weights that will get no entry.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use anyhow::Result;

use super::setup::Setup;
use crate::engine::{Memory, Plan, PlanOptions};
use crate::gguf::layer_of;
use crate::jobs::{Balances, ProbeSet, Request, State, entry_names};
use crate::model::{Model, Unused};
use crate::pipeline::overview::{describe_datasets, describe_work, note_on_nodes};
use crate::pipeline::{Pipeline, console};
use crate::quant::is_quantizable;
use crate::units::format_bytes;

/// The plans of the chunks and of the probes.
type Plans<'a> = [&'a Plan; 2];

pub fn announce(
    pipeline: &mut Pipeline,
    setup: &Setup,
    plans: Plans,
    state: &State,
    out: &mut dyn Write,
) -> Result<()> {
    let on_nodes = note_on_nodes(plans[0]).filter(|_| !setup.settings.console.is_quiet);
    for note in setup.in_files.notes.iter().chain(&on_nodes) {
        console::note(note);
    }
    let advice = advice_on_memory(pipeline, setup, plans, state);
    pipeline.warnings.extend(setup.warnings_about_in_files());
    pipeline.warnings.extend(advice);
    let mut lines = describe(pipeline, setup, plans, state);
    match setup.settings.is_dry_run {
        true => lines.extend(uncovered(&setup.model)),
        false => pipeline.warnings.extend(uncovered(&setup.model)),
    }
    pipeline.announce(plans[0], lines, out)
}

/// The waves and the bytes to read are those that are left after `state`.
fn describe(pipeline: &Pipeline, setup: &Setup, plans: Plans, state: &State) -> Vec<String> {
    let request = setup.request();
    let model = request.model;
    let waves = chunk_waves_left(&request, plans[0], state);
    let largest_wave = waves.iter().copied().max().unwrap_or(0);
    let mut lines = describe_work(model, &setup.summary.file, request.chunks);
    lines.push(format!(
        "waves: {} of up to {largest_wave} chunks",
        waves.len()
    ));
    lines.extend(describe_datasets(&setup.shard.corpus));
    if let Some(set) = request.probes {
        lines.push(format!(
            "probes: {} of {} tokens in {} sequences, as much work as {:.0} chunks",
            set.own.len(),
            set.rows(),
            set.sequences.ranges.len(),
            set.work_of(&set.own) / model.context as f64
        ));
    }
    lines.push(describe_reading(
        model,
        plans,
        reads_left(setup, plans, state),
    ));
    lines.extend(pipeline.describe_resources(&plans));
    lines.push(describe_coverage(model));
    if pipeline.checkpoints.is_some() {
        let probe_rows = request.probes.map_or(0, |set| {
            (1 + set.count_in_wave(plans[1], set.own.len())) * set.rows()
        });
        // The old checkpoint stays until the new one is whole.
        let bytes = 2 * request.checkpoint_bytes(largest_wave * model.context, probe_rows);
        lines.push(format!(
            "disk for checkpoints: up to {}",
            format_bytes(bytes as u64)
        ));
    }
    lines
}

/// Warns if a few times the memory would cut the reading to a third or less.
fn advice_on_memory(
    pipeline: &mut Pipeline,
    setup: &Setup,
    plans: Plans,
    state: &State,
) -> Option<String> {
    let memory = pipeline.memory();
    let reads_with = |plans: Plans| reads_left(setup, plans, state).ceil();
    let reads = reads_with(plans);
    [2, 4, 8].into_iter().find_map(|factor| {
        let limit = plans[0].limit.saturating_mul(factor);
        let options = PlanOptions {
            limit: Some(limit),
            ..pipeline.plan_options()
        };
        let available = memory.available.max(limit);
        let larger = setup
            .plan(
                options,
                Memory {
                    available,
                    ..memory
                },
            )
            .ok()?;
        let fewer = reads_with(larger.each_ref());
        (reads > 1.0 && 3.0 * fewer <= reads).then(|| {
            format!(
                "the model is read {reads} times with {} of memory; {} would cut that to {fewer}",
                format_bytes(plans[0].limit as u64),
                format_bytes(limit as u64)
            )
        })
    })
}

fn is_cached(plans: Plans) -> bool {
    plans.iter().all(|plan| plan.is_cached)
}

/// Counts the reads of the model from the disk. An unfinished wave counts by the share of its stages that are left.
fn reads_left(setup: &Setup, plans: Plans, state: &State) -> f64 {
    let request = &setup.request();
    let of_chunks = chunk_waves_left(request, plans[0], state).len();
    let of_probes = request
        .probes
        .map_or(0, |set| probe_waves_left(set, plans[1], state));
    let share_done = state.stage().unwrap_or(0) as f64 / request.model.stage_count() as f64;
    let of_sample = usize::from(
        setup.is_8_bit && of_chunks > 0 && Balances::need_own_pass(&setup.shard, state),
    );
    let waves = (of_sample + of_chunks + of_probes) as f64 - share_done;
    if is_cached(plans) {
        waves.min(1.0)
    } else {
        waves
    }
}

/// Gives the number of chunks in each wave.
fn chunk_waves_left(request: &Request, plan: &Plan, state: &State) -> Vec<usize> {
    let unfinished = state
        .chunk_wave
        .as_ref()
        .map(|wave| wave.payload.chunks.clone());
    let next = unfinished
        .as_ref()
        .map_or(state.findings.totals.chunks, |chunks| chunks.end);
    let waves = unfinished
        .into_iter()
        .chain(plan.waves(request.chunks, next));
    waves.map(|chunks| chunks.len()).collect()
}

fn probe_waves_left(set: &ProbeSet, plan: &Plan, state: &State) -> usize {
    let unfinished = state.probe_wave.as_ref().map(|wave| wave.payload.count);
    let later = set.own.len() - state.findings.probes.len() - unfinished.unwrap_or(0);
    usize::from(unfinished.is_some()) + later.div_ceil(set.count_in_wave(plan, later).max(1))
}

fn describe_reading(model: &Model, plans: Plans, reads: f64) -> String {
    let bytes = format_bytes((model.gguf.file_bytes() as f64 * reads) as u64);
    match is_cached(plans) {
        true => format!("bytes to read: {bytes} (once, then from the page cache)"),
        false => format!("bytes to read: {bytes} (the model once per wave)"),
    }
}

fn describe_coverage(model: &Model) -> String {
    let covered: BTreeSet<_> = entry_names(model).collect();
    let mut quantizable = 0;
    let mut with_entry = 0;
    for tensor in model.gguf.tensors() {
        if is_quantizable(&tensor.name, &tensor.shape) && layer_of(&tensor.name).is_some() {
            quantizable += 1;
            with_entry += usize::from(covered.contains(tensor.name.as_str()));
        }
    }
    format!(
        "coverage: {} entries, for {with_entry} of the {quantizable} quantizable weights in layers",
        covered.len()
    )
}

/// Gives one line for each reason why quantizable weights get no entry.
pub fn uncovered(model: &Model) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for &(index, reason) in &model.unused {
        let tensor = &model.gguf.tensors()[index];
        if is_quantizable(&tensor.name, &tensor.shape) {
            by_reason
                .entry(reason)
                .or_default()
                .push(tensor.name.escape_debug().to_string());
        }
    }
    let line = |(reason, names): (Unused, Vec<String>)| {
        let reason = match reason {
            Unused::PredictionLayer => {
                "they belong to next-token-prediction layers, which only --nextn runs"
            }
            Unused::SharedKv => "their layers reuse the keys and values of earlier ones",
            Unused::SharedIndexer => "their layers reuse the indexer of an earlier one",
            Unused::OtherModality => "they are not part of the language model",
            Unused::Classifier => "they score whole texts, and take no part in predicting tokens",
            Unused::Ignored => "llama.cpp does not use them in this architecture",
        };
        describe_uncovered(reason, &names)
    };
    let mut lines: Vec<_> = by_reason.into_iter().map(line).collect();
    let unobserved = unobserved(model);
    if !unobserved.is_empty() {
        lines.push(describe_uncovered(
            "llama.cpp records none for them",
            &unobserved,
        ));
    }
    lines
}

/// Lists the quantizable weights that take part in the pass, but not in a product whose input is recorded.
fn unobserved(model: &Model) -> Vec<String> {
    // The quantizers need no entry for these.
    const EXEMPT: [&str; 3] = [
        "token_embd.weight",
        "per_layer_token_embd.weight",
        "output.weight",
    ];
    let covered: BTreeSet<_> = entry_names(model).collect();
    model
        .used_tensors()
        .map(|(_, tensor)| tensor)
        .filter(|tensor| is_quantizable(&tensor.name, &tensor.shape))
        .map(|tensor| tensor.name.as_str())
        .filter(|name| !covered.contains(name) && !EXEMPT.contains(name))
        .map(|name| name.escape_debug().to_string())
        .collect()
}

fn describe_uncovered(reason: &str, names: &[String]) -> String {
    format!(
        "{} weights get no entry, because {reason}: {}. llama-quantize refuses IQ1, IQ2, IQ3_XXS and Q2_K_S for \
         them; give them another type with --tensor-type, as `lim-imatrix recipe` does",
        names.len(),
        names.join(", ")
    )
}
