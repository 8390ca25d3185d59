//! From totals to the entries that quantizers expect.

use std::collections::BTreeMap;

use crate::gguf::Tensor;
use crate::imatrix::{Entry, Imatrix, ModelId, StoredScores};
use crate::jobs::shard::Shard;
use crate::model::{Model, Slot};
use crate::stats::{Squares, Totals, layer_scores};

pub fn entry_names(model: &Model) -> impl Iterator<Item = &str> {
    let indices = model.slots.iter().flat_map(|slot| &slot.tensors);
    indices.map(|&index| model.gguf.tensors()[index].name.as_str())
}

/// The imatrix records its chunks as part of a job that is taken to be the first `job_len` chunks.
pub fn to_imatrix(
    model: &Model,
    id: &ModelId,
    shard: &Shard,
    totals: &Totals,
    job_len: usize,
) -> Imatrix {
    let first = shard.share().start;
    Imatrix {
        entries: entries(model, totals),
        datasets: shard
            .corpus
            .names_in(totals.held().map(|chunk| first + chunk)),
        chunk_size: shard.corpus.chunk_size as u32,
        chunk_count: totals.held().count() as u32,
        model: id.clone(),
        provenance: shard.provenance(totals, job_len),
        scores: StoredScores::new(layer_scores(model, totals, None)),
    }
}

pub fn entries(model: &Model, totals: &Totals) -> BTreeMap<String, Entry> {
    let mut entries = BTreeMap::new();
    for (slot, squares) in model.slots.iter().zip(&totals.squares) {
        for &index in &slot.tensors {
            let tensor = &model.gguf.tensors()[index];
            entries.insert(tensor.name.clone(), entry(tensor, slot, squares));
        }
    }
    entries
}

fn entry(tensor: &Tensor, slot: &Slot, squares: &Squares) -> Entry {
    let Squares {
        sums,
        signed_sums,
        counts,
    } = squares.clone();
    let mut entry = Entry {
        sums,
        signed_sums,
        counts,
    };
    if !slot.site.is_per_head() {
        return entry;
    }
    if tensor.shape.get(2).is_some_and(|&heads| heads > 1) {
        // All heads see the same tokens, and llama.cpp keeps one count for them.
        entry.counts.truncate(1);
        return entry;
    }
    // ik_llama.cpp stores all heads as one matrix, whose entry pools them.
    entry.pooled(slot.width, entry.counts.iter().sum())
}
