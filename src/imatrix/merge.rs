//! Adds one importance matrix to another.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::layout::{self, LATENT_KINDS, VIEW_SUFFIX};
use super::stored::NEUTRAL;
use super::{DIFFERENT_MODELS, Entry, Imatrix, ModelMatch};
use crate::gguf::{is_routed_experts, layer_of, split_name};

/// Kinds that ik_llama.cpp's files may lack, since it fuses the gate with the up projection.
const OPTIONAL_KINDS: &[&str] = &["ffn_gate", "ffn_gate_shexp"];

impl Imatrix {
    /// Adds sums and counts. Where the layouts differ, the result has the entries of both, in the
    /// shapes of this one. On an error nothing has changed.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.check_same_model(other)?;
        let additions = other.in_shapes_of(self)?;
        self.merge_descriptions(other);

        // A weight that only `other` names starts from our entry with the same input.
        let mut copies = vec![];
        for (name, added) in &additions {
            if !self.entries.contains_key(name)
                && let Some(alias) = self.same_input_entry(name, added.sums.len())
            {
                copies.push((name.clone(), alias.clone()));
            }
        }
        self.entries.extend(copies);

        for (name, added) in additions {
            let experts = other.experts_by_router(&name, added.sums.len());
            if let Some(entry) = self.entries.get_mut(&name) {
                entry.add(&added, experts);
            } else {
                self.entries.insert(name, added.into_owned());
            }
        }
        Ok(())
    }

    /// Merges all but the entries. The other file's chunks are counted in this one's chunk size.
    fn merge_descriptions(&mut self, other: &Self) {
        if self.chunk_size == 0 {
            self.chunk_size = other.chunk_size;
        }
        let tokens = u64::from(other.chunk_count) * u64::from(other.chunk_size.max(1));
        let chunks = tokens.div_ceil(self.chunk_size.max(1).into());
        let chunks = chunks.try_into().unwrap_or(u32::MAX);
        self.chunk_count = self.chunk_count.saturating_add(chunks);
        if self.model.lineage.is_none() {
            self.model.lineage.clone_from(&other.model.lineage);
        }
        if self.model.norms.is_none() {
            self.model.norms.clone_from(&other.model.norms);
        }
        self.provenance.extend(&other.provenance);
        self.scores.pool(&other.scores);
        self.datasets.extend(other.datasets.iter().cloned());
        let mut seen = HashSet::new();
        self.datasets.retain(|name| seen.insert(name.clone()));
    }

    /// Returns what this file adds to `target`, by name and in the sizes of `target`'s entries.
    fn in_shapes_of<'a>(&'a self, target: &Self) -> Result<Vec<(String, Cow<'a, Entry>)>> {
        let mut additions = vec![];
        for (name, theirs) in &target.entries {
            let len = theirs.sums.len();
            let Some(ours) = self
                .entries
                .get(name)
                .or_else(|| self.same_input_entry(name, len))
            else {
                continue;
            };
            let own_len = ours.sums.len();
            let ours = if layout::is_per_head(name) {
                let count = self.count_like(target, name, theirs);
                self.with_heads_fitted(name, ours, len)
                    .map(|fitted| Cow::Owned(fitted.recounted(count)))
            } else {
                (own_len == len).then_some(Cow::Borrowed(ours))
            };
            let ours = ours.with_context(|| {
                format!(
                    "{DIFFERENT_MODELS} ({name} has {len} values in one and {own_len} in the other)"
                )
            })?;
            let (a, b) = (theirs.counts.len(), ours.counts.len());
            ensure!(
                a == b || a == 1 || b == 1,
                "{DIFFERENT_MODELS} ({name} has {a} experts in one and {b} in the other)"
            );
            additions.push((name.clone(), ours));
        }
        for (name, entry) in &self.entries {
            if !target.entries.contains_key(name) {
                additions.push((name.clone(), Cow::Borrowed(entry)));
            }
        }
        Ok(additions)
    }

    /// Counts this file's tokens in a per-head entry as `target` counts its own in `theirs`: once,
    /// or once per head. Otherwise one side would outweigh the other.
    fn count_like(&self, target: &Self, name: &str, theirs: &Entry) -> Option<u64> {
        let rows_per_token = (theirs.counts[0] / target.latent_tokens(name)?).max(1);
        Some(self.latent_tokens(name)?.saturating_mul(rows_per_token))
    }

    fn check_same_model(&self, other: &Self) -> Result<()> {
        for (name, entry) in self.entries.iter().chain(&other.entries) {
            entry.check_shape(name)?;
        }
        match self.model.compare(&other.model) {
            ModelMatch::SameLayout => Ok(()),
            ModelMatch::Different => bail!("{DIFFERENT_MODELS} (their fingerprints differ)"),
            ModelMatch::Ambiguous => bail!(
                "{DIFFERENT_MODELS}, or from two layouts of one (their fingerprints differ); if it is one model, \
                 merge them with -m and no text"
            ),
            _ if self.entries.is_empty() || other.entries.is_empty() => Ok(()),
            ModelMatch::OtherLayout | ModelMatch::Unknown => self.check_same_names(other),
        }
    }

    fn check_same_names(&self, other: &Self) -> Result<()> {
        for (one, another) in [(self, other), (other, self)] {
            let has = |name: &String| another.entries.contains_key(name);
            let layers = BTreeSet::from_iter(another.entries.keys().map(|name| layer_of(name)));
            for name in one.entries.keys().filter(|name| !has(name)) {
                // Entries outside the layers depend on `--process-output`.
                let (Some(layer), kind) = split_name(name) else {
                    continue;
                };
                // Latent attention has several layouts, and ik_llama.cpp drops experts with little data.
                let is_optional = OPTIONAL_KINDS.contains(&kind)
                    || LATENT_KINDS.contains(&kind)
                    || is_routed_experts(name)
                    || kind.ends_with(VIEW_SUFFIX)
                    || layout::same_input_names(name).any(|alias| has(&alias));
                ensure!(
                    (is_optional && layers.contains(&Some(layer)))
                        || one.is_prediction_layer(layer),
                    "{DIFFERENT_MODELS} (only one has {name})"
                );
            }
        }
        let overlap = self.entries.keys().any(|it| other.entries.contains_key(it));
        ensure!(overlap, "{DIFFERENT_MODELS} (they have no entry in common)");
        Ok(())
    }

    /// Infers the number of experts in an entry: their input is as wide as the router's.
    pub(super) fn experts_by_router(&self, name: &str, entry_len: usize) -> Option<usize> {
        let len = |kind| Some(self.entries.get(&layout::sibling(name, kind)?)?.sums.len());
        let all = len("ffn_up_exps").or_else(|| len("ffn_gate_up_exps"))?;
        let one = len("ffn_gate_inp")?;
        let fits = all.is_multiple_of(one) && entry_len.is_multiple_of(all / one);
        (fits && is_routed_experts(name)).then(|| all / one)
    }
}

impl Entry {
    fn add(&mut self, other: &Self, experts_by_router: Option<usize>) {
        let mut blocks = self.counts.len().max(other.counts.len());
        let has_unseen = |entry: &Self, experts| entry.split(experts).counts.contains(&0);
        // The router's number is a guess, so it is used only to keep neutral values out.
        if blocks == 1
            && let Some(experts) = experts_by_router
            && (has_unseen(self, experts) || has_unseen(other, experts))
        {
            blocks = experts;
        }
        if let Cow::Owned(split) = self.split(blocks) {
            *self = split;
        }
        let other = other.split(blocks);
        for (sum, added) in self.sums_mut().iter_mut().zip(other.sums.iter()) {
            *sum += added;
        }
        let both = self.signed_sums.take().zip(other.signed_sums.as_ref());
        self.signed_sums = both.map(|(own, added)| {
            Arc::new(
                own.iter()
                    .zip(added.iter())
                    .map(|(own, added)| own + added)
                    .collect(),
            )
        });
        for (count, &added) in self.counts.iter_mut().zip(&other.counts) {
            *count = count.saturating_add(added);
        }
    }

    /// Turns the single count of another program's `.dat` entry into one per expert. An expert that
    /// holds only the neutral value gets 0.
    pub(super) fn split(&self, blocks: usize) -> Cow<'_, Self> {
        if self.counts.len() == blocks {
            return Cow::Borrowed(self);
        }
        let mut split = Self {
            counts: vec![self.counts[0]; blocks],
            ..self.clone()
        };
        for (sums, count) in split.blocks_mut() {
            if sums.iter().all(|&sum| sum == NEUTRAL * *count as f64) {
                sums.fill(0.0);
                *count = 0;
            }
        }
        Cow::Owned(split)
    }
}
