//! From totals to the entries that quantizers expect.

use super::Totals;
use crate::imatrix::{Entry, Imatrix};
use crate::model::{Model, Site};

pub fn entry_names(model: &Model) -> impl Iterator<Item = &str> {
    model
        .slots
        .iter()
        .flat_map(|slot| &slot.tensors)
        .map(|&index| model.gguf.tensors()[index].name.as_str())
}

/// `template` gives all but the entries and the number of chunks.
pub fn to_imatrix(model: &Model, totals: &Totals, template: &Imatrix) -> Imatrix {
    let mut imatrix = Imatrix {
        chunk_count: totals.held().count() as u32,
        ..template.clone()
    };
    for (slot, squares) in model.slots.iter().zip(&totals.squares) {
        for tensor in slot
            .tensors
            .iter()
            .map(|&index| &model.gguf.tensors()[index])
        {
            let mut entry = Entry {
                sums: squares.sums.clone(),
                counts: squares.counts.clone(),
            };
            if slot.site == Site::Heads && tensor.shape.get(2).is_none_or(|&heads| heads == 1) {
                // ik_llama.cpp stores all heads as one matrix, whose entry pools them.
                let pooled =
                    |column: usize| squares.sums[column..].iter().step_by(slot.width).sum();
                entry = Entry {
                    sums: (0..slot.width).map(pooled).collect(),
                    counts: vec![entry.counts.iter().sum()],
                };
            } else if slot.site == Site::Heads {
                entry.counts.truncate(1);
            }
            imatrix.entries.insert(tensor.name.clone(), entry);
        }
    }
    imatrix
}
