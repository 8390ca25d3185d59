//! The finished chunks of a checkpoint as an imatrix, for a run that cannot go on. This needs no text.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::StateHeader;
use super::read::{read_totals, slots_named};
use crate::engine::{DAMAGED, open_checkpoint};
use crate::gguf::Gguf;
use crate::imatrix::{Imatrix, model_fingerprint, model_id};
use crate::jobs::calibrate::export::entries;
use crate::model::{Model, ModelOptions};

/// `gguf` says which tensors share each set of sums.
pub fn imatrix_from_checkpoint(path: &Path, gguf: &Gguf) -> Result<Imatrix> {
    let (stored, mut arrays) = open_checkpoint(path)?;
    let fingerprint = stored.setting("model").to_owned();
    let chunk_size: u32 = stored.setting("chunk size").parse().unwrap_or(0);
    let header: StateHeader = serde_json::from_value(stored.content)
        .ok()
        .context("it is a checkpoint without the sums of an imatrix")?;
    ensure!(
        fingerprint == model_fingerprint(gguf)?,
        "it is the checkpoint of another model, or of a run with other -md, --ple or --override-kv"
    );

    let is_output = |name: &String| ["output.weight", "token_embd.weight"].contains(&name.as_str());
    let options = ModelOptions {
        context: 1,
        records_output: header.slots.iter().any(is_output),
        runs_prediction_layers: header.slots.iter().any(|name| gguf.is_for_prediction(name)),
        ..ModelOptions::default()
    };
    let model = Model::bind(gguf.clone(), &options)?;
    let slots = slots_named(&header.slots, &model).context(DAMAGED)?;
    let totals = read_totals(
        header.totals,
        &model,
        &slots,
        header.has_signed_sums,
        &mut arrays,
    )?;
    let skipped = totals
        .skipped
        .iter()
        .filter(|&&chunk| chunk < totals.chunks);
    let chunks = totals.chunks.saturating_sub(skipped.count());
    ensure!(
        chunks > 0,
        "it is a checkpoint in which no chunk is finished"
    );
    Ok(Imatrix {
        entries: entries(&model, &totals),
        chunk_size,
        chunk_count: chunks.try_into().context(DAMAGED)?,
        model: model_id(gguf),
        ..Imatrix::default()
    })
}
