//! The plan in words, and the weights that will get no entry.

use std::collections::BTreeMap;

use super::is_quantizable;
use super::setup::Setup;
use crate::calibrate::{Job, Plan, entry_names};
use crate::gguf::layer_of;
use crate::model::{Model, Unused};
use crate::units::format_bytes;

pub fn describe(setup: &Setup, job: &Job, plan: &Plan, threads: usize) -> Vec<String> {
    let (model, bytes) = (job.model, |bytes: usize| format_bytes(bytes as u64));
    let (file_bytes, layers) = (model.gguf.file_bytes() as usize, model.blocks.len());
    let waves: Vec<_> = plan.waves(job.chunks).map(|wave| wave.len()).collect();
    let mut lines = vec![
        format!(
            "model: {}, {}, {layers} layers, {}",
            setup.summary.file.escape_debug(),
            model.architecture,
            bytes(file_bytes)
        ),
        format!("tokens: {}", job.tokens(0..job.chunks.len())),
        format!("chunks: {} of up to {} tokens", job.chunks.len(), model.context),
        format!("waves: {} of up to {} chunks", waves.len(), waves.iter().max().unwrap_or(&0)),
    ];
    let mut trips = waves.len();
    if let Some(set) = job.probes {
        let (probes, rows) = (set.own.len(), set.rows());
        trips += probes.div_ceil(plan.probes_in_wave(probes).max(1));
        let (group, chunks) = (set.group_len, set.tokens(&set.own) / model.context as f64);
        lines.push(format!(
            "probes: {probes} of {rows} tokens and up to {group} layers, as much work as {chunks:.0} chunks"
        ));
    }
    let reads = if plan.is_cached { "once, then from the page cache" } else { "the model once per wave" };
    let covered: Vec<_> = entry_names(model).collect();
    let in_layers = model
        .gguf
        .tensors()
        .iter()
        .filter(|tensor| is_quantizable(tensor) && layer_of(&tensor.name).is_some());
    let (all, with_entry) = (
        in_layers.clone().count(),
        in_layers.filter(|tensor| covered.contains(&tensor.name.as_str())).count(),
    );
    lines.extend([
        format!("bytes to read: {} ({reads})", bytes(file_bytes * if plan.is_cached { 1 } else { trips })),
        format!("peak memory: at most {} (limit {})", bytes(plan.peak_bytes), bytes(plan.limit)),
        format!("threads: {threads}, kernel {}", setup.kernel.name()),
        format!(
            "coverage: {} entries, for {with_entry} of the {all} quantizable weights in layers",
            covered.len()
        ),
    ]);
    lines
}

/// One line for each reason why quantizable weights get no entry.
pub fn uncovered(model: &Model) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for &(index, reason) in &model.unused {
        let tensor = &model.gguf.tensors()[index];
        if is_quantizable(tensor) {
            by_reason.entry(reason).or_default().push(tensor.name.escape_debug().to_string());
        }
    }
    let line = |(reason, names): (Unused, Vec<String>)| {
        let reason = match reason {
            Unused::PredictionLayer => "they belong to next-token-prediction layers, which are not run",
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
