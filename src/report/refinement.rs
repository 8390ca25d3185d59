//! The summary of `refine`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use super::format::table;
use crate::gguf::{Tensor, kind_of};
use crate::imatrix::printable;
use crate::jobs::{Kept, Outcomes, RefineRequest, Verdict};
use crate::quant::Codebook;
use crate::rounding::Outcome;
use crate::stats::{RefinedErrors, remaining_share};

/// Prints which tensors of `request.files[file]` were refined, and why the others were copied.
pub fn write_refinement(
    request: &RefineRequest,
    file: usize,
    outcomes: &Outcomes,
    verdict: &Verdict,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    let mut copied = BTreeMap::<_, Vec<&Tensor>>::new();
    let refinement = request.files[file];
    for (index, tensor) in refinement.source().tensors().iter().enumerate() {
        let is_embedding = tensor.name == *request.base.head.weight.name;
        let pair = refinement.pairs.iter().find(|pair| pair.quantized == index);
        let is_no_smaller = pair.is_some_and(|pair| !request.has_more_bits(pair, tensor));
        let is_used = || refinement.model.used_tensors().any(|it| it.0 == index);
        let reason = match outcomes.get(&tensor.name) {
            _ if !tensor.ty.is_quantized() => continue,
            None if Codebook::for_refining(tensor.ty).is_none() => "their types cannot be refined",
            None if is_no_smaller => "the base has them in no more bits",
            None if pair.is_none() && is_used() => "the base has them in another layout",
            None => "the text does not go through them in a product",
            Some(_) if verdict.kept == Kept::Nothing => "the file as a whole did not gain",
            Some(_) if verdict.kept == Kept::AllButEmbedding && is_embedding => {
                "a tied embedding is also looked up, and did not gain"
            }
            Some(outcome) => {
                let kind = kind_of(&tensor.name);
                kinds.entry(kind).or_default().push((tensor, outcome));
                continue;
            }
        };
        copied.entry(reason).or_default().push(tensor);
    }

    writeln!(out, "{}", printable(refinement.draft.outputs[0].display()))?;
    if !kinds.is_empty() {
        writeln!(out, "{}", kind_table(&kinds))?;
    }
    for (reason, tensors) in copied {
        writeln!(out, "copied, because {reason}: {}", list_by_kind(&tensors))?;
    }
    let Verdict { before, after, .. } = *verdict;
    writeln!(
        out,
        "KL divergence on {} held-out chunks: {before:.6} before, {after:.6} after, a share of {:.3}",
        request.split.check.len(),
        remaining_share(after, before)
    )
}

fn kind_table(kinds: &BTreeMap<&str, Vec<(&Tensor, &Outcome)>>) -> String {
    let headings = [
        "Kind",
        "Tensors",
        "Error before",
        "Error after",
        "Share",
        "New rows %",
        "Types",
    ];
    let rows = kinds.iter().map(|(kind, tensors)| {
        let errors = RefinedErrors::of(tensors);
        let types: BTreeSet<_> = tensors.iter().map(|(tensor, _)| tensor.ty.name()).collect();
        [
            kind.escape_debug().to_string(),
            tensors.len().to_string(),
            format!("{:.6}", errors.before),
            format!("{:.6}", errors.after),
            format!("{:.3}", remaining_share(errors.after, errors.before)),
            format!("{:.1}", 100.0 * errors.refined_rows),
            Vec::from_iter(types).join(" "),
        ]
    });
    table(headings, &[0, 6], rows)
}

/// Gives a list such as `24 attn_k (q8_0), 1 token_embd (q6_K)`.
fn list_by_kind(tensors: &[&Tensor]) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for Tensor { name, ty, .. } in tensors {
        *counts.entry((kind_of(name), ty.name())).or_default() += 1;
    }
    let items = counts
        .iter()
        .map(|((kind, ty), count)| format!("{count} {} ({ty})", kind.escape_debug()));
    items.collect::<Vec<_>>().join(", ")
}
