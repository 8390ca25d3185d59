//! The plan in words, and the weights that will get no entry.

use std::collections::{BTreeMap, BTreeSet};

use super::resume::Start;
use super::setup::Setup;
use crate::cli::overview::{describe_datasets, describe_memory, describe_model, describe_threads};
use crate::engine::{Memory, Plan};
use crate::gguf::layer_of;
use crate::jobs::{ProbeSet, Request, State, entry_names};
use crate::model::{Model, Unused};
use crate::quant::is_quantizable;
use crate::units::format_bytes;

/// The waves and the bytes to read are those that are left after the `start`.
pub fn describe(setup: &Setup, plan: &Plan, start: &Start) -> Vec<String> {
    let request = setup.request();
    let model = request.model;
    let waves = chunk_waves_left(&request, plan, &start.state);
    let mut lines = vec![
        describe_model(model, &setup.summary.file),
        format!("tokens: {}", request.tokens(0..request.chunks.len())),
        format!(
            "chunks: {} of up to {} tokens",
            request.chunks.len(),
            model.context
        ),
        format!(
            "waves: {} of up to {} chunks",
            waves.len(),
            waves.iter().max().unwrap_or(&0)
        ),
    ];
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
    lines.extend([
        describe_reading(model, plan, trips_left(&request, plan, &start.state)),
        describe_memory(plan),
        describe_threads(plan, setup.kernel),
        describe_coverage(model),
    ]);
    if start.checkpoints.is_some() {
        let chunk_rows = waves.iter().max().unwrap_or(&0) * model.context;
        let probe_rows = request.probes.map_or(0, |set| {
            (1 + plan.probes_in_wave(set.own.len())) * set.rows()
        });
        // The old checkpoint stays until the new one is whole.
        let bytes = 2 * request.checkpoint_bytes(chunk_rows, probe_rows);
        lines.push(format!(
            "disk for checkpoints: up to {}",
            format_bytes(bytes as u64)
        ));
    }
    lines.extend(start.line.clone());
    lines
}

/// Warns if a few times the memory would cut the reading to a third or less.
pub fn advice_on_memory(
    setup: &Setup,
    plan: &Plan,
    start: &Start,
    memory: Memory,
) -> Option<String> {
    let request = setup.request();
    let reads_with = |plan: &Plan| match plan.is_cached {
        true => 1.0,
        false => trips_left(&request, plan, &start.state).ceil(),
    };
    let reads = reads_with(plan);
    [2, 4, 8].into_iter().find_map(|factor| {
        let limit = plan.limit.saturating_mul(factor);
        let available = memory.available.max(limit);
        let larger = setup.plan(
            Some(limit as u64),
            Memory {
                available,
                ..memory
            },
        );
        let fewer = reads_with(&larger.ok()?);
        (reads > 1.0 && 3.0 * fewer <= reads).then(|| {
            format!(
                "the model is read {reads} times with {} of memory; {} would cut that to {fewer}",
                format_bytes(plan.limit as u64),
                format_bytes(limit as u64)
            )
        })
    })
}

/// Counts the trips through the model, and what is left of an unfinished one by its share.
fn trips_left(request: &Request, plan: &Plan, state: &State) -> f64 {
    let of_chunks = chunk_waves_left(request, plan, state).len();
    let of_probes = request
        .probes
        .map_or(0, |set| probe_waves_left(set, plan, state));
    let share_done = state.stage().unwrap_or(0) as f64 / request.model.stage_count() as f64;
    (of_chunks + of_probes) as f64 - share_done
}

/// Gives the number of chunks in each wave.
fn chunk_waves_left(request: &Request, plan: &Plan, state: &State) -> Vec<usize> {
    let unfinished = state
        .chunk_wave
        .as_ref()
        .map(|wave| wave.cargo.chunks.clone());
    let next = unfinished
        .as_ref()
        .map_or(state.findings.totals.chunks, |chunks| chunks.end);
    let waves = unfinished
        .into_iter()
        .chain(plan.waves(request.chunks, next));
    waves.map(|chunks| chunks.len()).collect()
}

fn probe_waves_left(set: &ProbeSet, plan: &Plan, state: &State) -> usize {
    let unfinished = state.probe_wave.as_ref().map(|wave| wave.cargo.count);
    let later = set.own.len() - state.findings.probes.len() - unfinished.unwrap_or(0);
    usize::from(unfinished.is_some()) + later.div_ceil(plan.probes_in_wave(later).max(1))
}

fn describe_reading(model: &Model, plan: &Plan, trips: f64) -> String {
    let bytes_in = |reads: f64| format_bytes((model.gguf.file_bytes() as f64 * reads) as u64);
    if plan.is_cached {
        format!(
            "bytes to read: {} (once, then from the page cache)",
            bytes_in(trips.min(1.0))
        )
    } else {
        format!(
            "bytes to read: {} (the model once per wave)",
            bytes_in(trips)
        )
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
