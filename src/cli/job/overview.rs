//! The plan in words, and the weights that will get no entry.

use std::collections::BTreeMap;

use super::is_quantizable;
use super::resume::Start;
use super::setup::Setup;
use crate::calibrate::{Job, Plan, entry_names};
use crate::gguf::layer_of;
use crate::model::{Model, Unused};
use crate::units::format_bytes;

/// The waves and the bytes to read are those that are left after the `start`.
pub fn describe(
    setup: &Setup,
    job: &Job,
    plan: &Plan,
    start: &Start,
    threads: usize,
) -> Vec<String> {
    let (model, bytes) = (job.model, |bytes: usize| format_bytes(bytes as u64));
    let (file_bytes, layers) = (model.gguf.file_bytes() as usize, model.blocks.len());
    let state = &start.state;
    let unfinished = state.wave_len().filter(|_| !state.is_probing(job));
    let later_waves = plan.waves(job.chunks, state.totals.chunks + unfinished.unwrap_or(0));
    let waves: Vec<_> = unfinished
        .into_iter()
        .chain(later_waves.map(|wave| wave.len()))
        .collect();
    let mut lines = vec![
        format!(
            "model: {}, {}, {layers} layers, {}",
            setup.summary.file.escape_debug(),
            model.architecture,
            bytes(file_bytes)
        ),
        format!("tokens: {}", job.tokens(0..job.chunks.len())),
        format!(
            "chunks: {} of up to {} tokens",
            job.chunks.len(),
            model.context
        ),
        format!(
            "waves: {} of up to {} chunks",
            waves.len(),
            waves.iter().max().unwrap_or(&0)
        ),
    ];
    let mut trips = waves.len();
    if let Some(set) = job.probes {
        let (probes, rows) = (set.own.len(), set.rows());
        let unfinished = state.wave_len().filter(|_| state.is_probing(job));
        let later = probes - state.probes.len() - unfinished.unwrap_or(0);
        trips +=
            usize::from(unfinished.is_some()) + later.div_ceil(plan.probes_in_wave(later).max(1));
        let (group, chunks) = (set.group_len, set.tokens(&set.own) / model.context as f64);
        lines.push(format!(
            "probes: {probes} of {rows} tokens and up to {group} layers, as much work as {chunks:.0} chunks"
        ));
    }
    let reads = if plan.is_cached {
        "once, then from the page cache"
    } else {
        "the model once per wave"
    };
    let trips = trips as f64 - state.layer().unwrap_or(0) as f64 / (layers + 1) as f64;
    let bytes_to_read = file_bytes as f64
        * if plan.is_cached {
            trips.min(1.0)
        } else {
            trips
        };
    let covered: Vec<_> = entry_names(model).collect();
    let in_layers = model
        .gguf
        .tensors()
        .iter()
        .filter(|tensor| is_quantizable(tensor) && layer_of(&tensor.name).is_some());
    let (all, with_entry) = (
        in_layers.clone().count(),
        in_layers
            .filter(|tensor| covered.contains(&tensor.name.as_str()))
            .count(),
    );
    lines.extend([
        format!("bytes to read: {} ({reads})", bytes(bytes_to_read as usize)),
        format!(
            "peak memory: at most {} (limit {})",
            bytes(plan.peak_bytes),
            bytes(plan.limit)
        ),
        format!("threads: {threads}, kernel {}", setup.kernel.name()),
        format!(
            "coverage: {} entries, for {with_entry} of the {all} quantizable weights in layers",
            covered.len()
        ),
    ]);
    lines.extend(start.line.clone());
    lines
}

/// One line for each reason why quantizable weights get no entry.
pub fn uncovered(model: &Model) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for &(index, reason) in &model.unused {
        let tensor = &model.gguf.tensors()[index];
        if is_quantizable(tensor) {
            by_reason
                .entry(reason)
                .or_default()
                .push(tensor.name.escape_debug().to_string());
        }
    }
    let line = |(reason, names): (Unused, Vec<String>)| {
        let reason = match reason {
            Unused::PredictionLayer => {
                "they belong to next-token-prediction layers, which are not run"
            }
            Unused::SharedKv => "their layers reuse the keys and values of earlier ones",
            Unused::OtherModality => "they are not part of the language model",
        };
        format!(
            "{} weights get no entry, because {reason}: {}. llama-quantize refuses IQ1, IQ2, IQ3_XXS and Q2_K_S for \
             them; give them another type with --tensor-type, as `lim-imatrix recipe` does",
            names.len(),
            names.join(", ")
        )
    };
    by_reason.into_iter().map(line).collect()
}
