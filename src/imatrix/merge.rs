//! Adds one importance matrix to another.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::layout::{self, LATENT_KINDS, VIEW_SUFFIX};
use super::stored::NEUTRAL;
use super::{Entry, Imatrix, Kinship};
use crate::gguf::{layer_of, name_in_layer, split_name};

/// Kinds of entry that one file of a model may have and another lack, since ik_llama.cpp fuses the gate with the
/// up projection. It also drops experts with little data, and latent attention has several layouts.
const OPTIONAL_KINDS: &[&str] = &["ffn_gate", "ffn_gate_shexp"];
const DIFFERENT_MODELS: &str = "they come from different models";

impl Imatrix {
    /// Adds sums and counts. Where the layouts differ, the result has the entries of both, in the shapes of this
    /// one. On an error nothing has changed.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.check_same_model(other)?;
        let additions = other.in_shapes_of(self)?;
        if self.chunk_size == 0 {
            self.chunk_size = other.chunk_size;
        }
        let tokens = u64::from(other.chunk_count) * u64::from(other.chunk_size.max(1));
        let chunks = tokens.div_ceil(self.chunk_size.max(1).into());
        self.chunk_count = self
            .chunk_count
            .saturating_add(chunks.try_into().unwrap_or(u32::MAX));
        self.model.lineage = self
            .model
            .lineage
            .take()
            .or_else(|| other.model.lineage.clone());
        self.model.norms = self
            .model
            .norms
            .take()
            .or_else(|| other.model.norms.clone());
        self.provenance.extend(&other.provenance);
        self.datasets.extend(other.datasets.iter().cloned());
        let mut seen = HashSet::new();
        self.datasets.retain(|name| seen.insert(name.clone()));

        // A weight that only the other file names starts from what its twin has seen here.
        let is_new = |(name, _): &&(String, Cow<Entry>)| !self.entries.contains_key(name);
        let twins = additions.iter().filter(is_new).filter_map(|(name, added)| {
            Some((name.clone(), self.twin_of(name, added.sums.len())?.clone()))
        });
        self.entries.extend(twins.collect::<Vec<_>>());
        for (name, added) in additions {
            let experts = other.experts_by_router(&name, added.sums.len());
            match self.entries.get_mut(&name) {
                Some(entry) => entry.add(&added, experts),
                None => drop(self.entries.insert(name, added.into_owned())),
            }
        }
        Ok(())
    }

    /// What this file adds to each of its own entries and of `target`'s, in the size that `target` has for it.
    fn in_shapes_of<'a>(&'a self, target: &Self) -> Result<Vec<(String, Cow<'a, Entry>)>> {
        let mut additions = vec![];
        for (name, theirs) in &target.entries {
            let len = theirs.sums.len();
            let Some(ours) = self.entries.get(name).or_else(|| self.twin_of(name, len)) else {
                continue;
            };
            let own_len = ours.sums.len();
            let ours = if layout::is_per_head(name) {
                // Both sides must count a token equally often, or one would drown the other.
                let rows_per_token = target
                    .latent_tokens(name)
                    .map(|tokens| (theirs.counts[0] / tokens).max(1));
                let count = self
                    .latent_tokens(name)
                    .zip(rows_per_token)
                    .map(|(a, b)| a.saturating_mul(b));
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
        let own = self
            .entries
            .iter()
            .filter(|(name, _)| !target.entries.contains_key(*name));
        additions.extend(own.map(|(name, entry)| (name.clone(), Cow::Borrowed(entry))));
        Ok(additions)
    }

    fn check_same_model(&self, other: &Self) -> Result<()> {
        for (name, entry) in self.entries.iter().chain(&other.entries) {
            entry.check_shape(name)?;
        }
        match self.model.kinship(&other.model) {
            Kinship::SameLayout => Ok(()),
            Kinship::Different => bail!("{DIFFERENT_MODELS} (their fingerprints differ)"),
            Kinship::Doubtful => bail!(
                "{DIFFERENT_MODELS}, or from two layouts of one (their fingerprints differ); if it is one model, \
                 merge them with -m and no text"
            ),
            _ if self.entries.is_empty() || other.entries.is_empty() => Ok(()),
            Kinship::OtherLayout | Kinship::Unknown => self.check_same_names(other),
        }
    }

    fn check_same_names(&self, other: &Self) -> Result<()> {
        for (one, another) in [(self, other), (other, self)] {
            let blocks: BTreeSet<_> = another
                .entries
                .keys()
                .filter_map(|name| layer_of(name))
                .collect();
            for name in one
                .entries
                .keys()
                .filter(|&name| !another.entries.contains_key(name))
            {
                // Entries outside the blocks depend on `--process-output`.
                let (Some(block), kind) = split_name(name) else {
                    continue;
                };
                let is_optional = OPTIONAL_KINDS.contains(&kind)
                    || LATENT_KINDS.contains(&kind)
                    || kind.ends_with("_exps")
                    || kind.ends_with(VIEW_SUFFIX)
                    || layout::twins(name).any(|twin| another.entries.contains_key(&twin));
                ensure!(
                    (is_optional && blocks.contains(&block)) || one.is_prediction_layer(block),
                    "{DIFFERENT_MODELS} (only one has {name})"
                );
            }
        }
        let overlap = self
            .entries
            .keys()
            .any(|name| other.entries.contains_key(name));
        ensure!(overlap, "{DIFFERENT_MODELS} (they have no entry in common)");
        Ok(())
    }

    /// The number of experts in an entry, for files that do not say: they take the same input as the router.
    fn experts_by_router(&self, name: &str, entry_len: usize) -> Option<usize> {
        let block = layer_of(name).filter(|_| split_name(name).1.ends_with("_exps"))?;
        let len = |kind| {
            Some(
                self.entries
                    .get(&name_in_layer(block, &format!("{kind}.weight")))?
                    .sums
                    .len(),
            )
        };
        let (all, one) = (
            len("ffn_up_exps").or_else(|| len("ffn_gate_up_exps"))?,
            len("ffn_gate_inp")?,
        );
        let experts = all.is_multiple_of(one).then_some(all / one)?;
        entry_len.is_multiple_of(experts).then_some(experts)
    }
}

impl Entry {
    fn add(&mut self, other: &Self, experts_by_router: Option<usize>) {
        let blocks = match self.counts.len().max(other.counts.len()) {
            // The router's number is a guess, so it is used only to keep neutral values out.
            1 => experts_by_router
                .filter(|&experts| {
                    [&*self, other]
                        .iter()
                        .any(|entry| entry.split(experts).counts.contains(&0))
                })
                .unwrap_or(1),
            stated => stated,
        };
        if let Cow::Owned(split) = self.split(blocks) {
            *self = split;
        }
        let other = other.split(blocks);
        self.sums
            .iter_mut()
            .zip(&other.sums)
            .for_each(|(sum, added)| *sum += added);
        self.counts
            .iter_mut()
            .zip(&other.counts)
            .for_each(|(count, &added)| *count = count.saturating_add(added));
    }

    /// Gives each expert the single count that another program's `.dat` file has for them all, except for
    /// those that hold only the neutral value.
    fn split(&self, blocks: usize) -> Cow<'_, Self> {
        if self.counts.len() == blocks {
            return Cow::Borrowed(self);
        }
        let mut split = Self {
            sums: self.sums.clone(),
            counts: vec![self.counts[0]; blocks],
        };
        let width = split.width();
        for (sums, count) in split.sums.chunks_exact_mut(width).zip(&mut split.counts) {
            if sums.iter().all(|&sum| sum == NEUTRAL * *count as f64) {
                sums.fill(0.0);
                *count = 0;
            }
        }
        Cow::Owned(split)
    }
}
