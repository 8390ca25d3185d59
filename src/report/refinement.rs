//! The summary of `refine`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use crate::gguf::{Tensor, split_name};
use crate::imatrix::printable;
use crate::jobs::{Kept, Outcomes, RefineRequest, Verdict};
use crate::quant::Codebook;
use crate::rounding::Outcome;

/// The refined tensors of one kind.
#[derive(Default)]
struct KindTotals {
    tensors: usize,
    types: BTreeSet<&'static str>,
    rows: usize,
    /// Each tensor's errors are counted as shares of its signal.
    shares: Outcome,
}

/// Prints what became of the request's `file`.
pub fn write_refinement(
    request: &RefineRequest,
    file: usize,
    outcomes: &Outcomes,
    verdict: &Verdict,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut kinds = BTreeMap::<_, KindTotals>::new();
    let mut copied = BTreeMap::<_, Vec<&Tensor>>::new();
    let refinement = request.files[file];
    for (index, tensor) in refinement.source().tensors().iter().enumerate() {
        let is_embedding = tensor.name == *request.base.head.weight.name;
        let pair = refinement.pairs.iter().find(|pair| pair.quantized == index);
        let is_no_smaller = pair.is_some_and(|pair| !request.has_more_bits(pair, tensor));
        let is_used = || {
            refinement
                .model
                .used_tensors()
                .any(|(used, _)| used == index)
        };
        let reason = match outcomes.get(&tensor.name) {
            _ if !tensor.ty.is_quantized() => continue,
            None if Codebook::of(tensor.ty).is_none() => "their types cannot be refined",
            None if is_no_smaller => "the base has them in no more bits",
            None if pair.is_none() && is_used() => "the base has them in another layout",
            None => "the text does not go through them in a product",
            Some(_) if verdict.kept == Kept::Nothing => "the file as a whole did not gain",
            Some(_) if verdict.kept == Kept::AllButEmbedding && is_embedding => {
                "a tied embedding is also looked up, and did not gain"
            }
            Some(outcome) => {
                kinds
                    .entry(split_name(&tensor.name).1)
                    .or_default()
                    .add(tensor, outcome);
                continue;
            }
        };
        copied.entry(reason).or_default().push(tensor);
    }

    writeln!(out, "{}", printable(refinement.draft.outputs[0].display()))?;
    if !kinds.is_empty() {
        write_table(&kinds, out)?;
    }
    for (reason, tensors) in copied {
        writeln!(out, "copied, because {reason}: {}", list_by_kind(&tensors))?;
    }
    let Verdict { before, after, .. } = *verdict;
    writeln!(
        out,
        "KL divergence on {} held-out chunks: {before:.6} before, {after:.6} after, a share of {:.3}",
        request.split.check.len(),
        share(after, before)
    )
}

fn write_table(kinds: &BTreeMap<&str, KindTotals>, out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        "{:<24} {:>7} {:>12} {:>12} {:>6} {:>10}  Types",
        "Kind", "Tensors", "Error before", "Error after", "Share", "New rows %"
    )?;
    for (kind, totals) in kinds {
        let Outcome {
            before,
            after,
            refined_rows,
            ..
        } = totals.shares;
        let count = totals.tensors as f64;
        writeln!(
            out,
            "{:<24} {:>7} {:>12.6} {:>12.6} {:>6.3} {:>10.1}  {}",
            kind.escape_debug().to_string(),
            totals.tensors,
            before / count,
            after / count,
            share(after, before),
            100.0 * refined_rows as f64 / totals.rows as f64,
            Vec::from_iter(totals.types.iter().copied()).join(" ")
        )?;
    }
    Ok(())
}

impl KindTotals {
    fn add(&mut self, tensor: &Tensor, outcome: &Outcome) {
        self.tensors += 1;
        self.types.insert(tensor.ty.name());
        self.rows += tensor.rows();
        if outcome.signal > 0.0 {
            self.shares += Outcome {
                signal: 1.0,
                before: outcome.before / outcome.signal,
                after: outcome.after / outcome.signal,
                ..*outcome
            };
        }
    }
}

/// Gives a list such as `24 attn_k (q8_0), 1 token_embd (q6_K)`.
fn list_by_kind(tensors: &[&Tensor]) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for tensor in tensors {
        *counts
            .entry((split_name(&tensor.name).1, tensor.ty.name()))
            .or_default() += 1;
    }
    let items = counts
        .iter()
        .map(|((kind, ty), count)| format!("{count} {} ({ty})", kind.escape_debug()));
    items.collect::<Vec<_>>().join(", ")
}

/// Where there was no error, none has been saved.
fn share(after: f64, before: f64) -> f64 {
    if before > 0.0 { after / before } else { 1.0 }
}
