//! Adds one importance matrix to another.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::entry::Entry;
use super::layout::{self, LATENT_KINDS, VIEW_SUFFIX};
use super::matrix::Imatrix;
use super::messages::DIFFERENT_MODELS;
use super::model_id::Kinship;
use super::stored::NEUTRAL;
use crate::gguf::{layer_of, name_in_layer, split_name};

/// Kinds of entry that one file of a model may have and another lack, since ik_llama.cpp fuses the
/// gate with the up projection. It also drops experts with little data, and latent attention has
/// several layouts.
const OPTIONAL_KINDS: &[&str] = &["ffn_gate", "ffn_gate_shexp"];

impl Imatrix {
    /// Adds sums and counts. Where the layouts differ, the result has the entries of both, in the
    /// shapes of this one. On an error nothing has changed.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.check_same_model(other)?;
        let additions = other.in_shapes_of(self)?;
        self.merge_descriptions(other);

        // A weight that only the other file names starts from what its twin has seen here.
        let mut twins = vec![];
        for (name, added) in &additions {
            if !self.entries.contains_key(name)
                && let Some(twin) = self.twin_of(name, added.sums.len())
            {
                twins.push((name.clone(), twin.clone()));
            }
        }
        self.entries.extend(twins);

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
        self.chunk_count = self
            .chunk_count
            .saturating_add(chunks.try_into().unwrap_or(u32::MAX));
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

    /// Returns what this file adds to each of its own entries and of `target`'s, in the size that
    /// `target` has for it.
    fn in_shapes_of<'a>(&'a self, target: &Self) -> Result<Vec<(String, Cow<'a, Entry>)>> {
        let mut additions = vec![];
        for (name, theirs) in &target.entries {
            let len = theirs.sums.len();
            let Some(ours) = self.entries.get(name).or_else(|| self.twin_of(name, len)) else {
                continue;
            };
            let own_len = ours.sums.len();
            let ours = if layout::is_per_head(name) {
                let count = self.count_like(target, name, theirs);
                self.with_heads_fitted(name, ours, len)
                    .map(|fitted| Cow::Owned(fitted.recounted(count)))
            } else if own_len == len {
                Some(Cow::Borrowed(ours))
            } else {
                None
            };
            let ours = ours.with_context(|| {
                format!(
                    "{DIFFERENT_MODELS} ({name} has {len} values in one and {own_len} in the other)"
                )
            })?;
            let a = theirs.counts.len();
            let b = ours.counts.len();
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

    /// Counts this file's tokens in a per-head entry as often as `target` counts its own in
    /// `theirs`. Otherwise one side would drown the other.
    fn count_like(&self, target: &Self, name: &str, theirs: &Entry) -> Option<u64> {
        let rows_per_token = (theirs.counts[0] / target.latent_tokens(name)?).max(1);
        Some(self.latent_tokens(name)?.saturating_mul(rows_per_token))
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
            for name in one.entries.keys() {
                if another.entries.contains_key(name) {
                    continue;
                }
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

    /// Guesses the number of experts in an entry, for files that do not say: they take the same
    /// input as the router.
    pub(super) fn experts_by_router(&self, name: &str, entry_len: usize) -> Option<usize> {
        let (Some(block), kind) = split_name(name) else {
            return None;
        };
        if !kind.ends_with("_exps") {
            return None;
        }
        let len = |kind| {
            let entry = self
                .entries
                .get(&name_in_layer(block, &format!("{kind}.weight")))?;
            Some(entry.sums.len())
        };
        let all = len("ffn_up_exps").or_else(|| len("ffn_gate_up_exps"))?;
        let one = len("ffn_gate_inp")?;
        if all.is_multiple_of(one) && entry_len.is_multiple_of(all / one) {
            Some(all / one)
        } else {
            None
        }
    }
}

impl Entry {
    fn add(&mut self, other: &Self, experts_by_router: Option<usize>) {
        let mut blocks = self.counts.len().max(other.counts.len());
        // The router's number is a guess, so it is used only to keep neutral values out.
        if blocks == 1
            && let Some(experts) = experts_by_router
            && (self.has_unseen(experts) || other.has_unseen(experts))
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
        for (count, &added) in self.counts.iter_mut().zip(&other.counts) {
            *count = count.saturating_add(added);
        }
    }

    /// Tells whether one of the experts has seen no token, if the entry holds this many.
    fn has_unseen(&self, experts: usize) -> bool {
        self.split(experts).counts.contains(&0)
    }

    /// Gives each expert the single count that another program's `.dat` file has for them all,
    /// except for those that hold only the neutral value.
    pub(super) fn split(&self, blocks: usize) -> Cow<'_, Self> {
        if self.counts.len() == blocks {
            return Cow::Borrowed(self);
        }
        let mut split = Self {
            sums: self.sums.clone(),
            counts: vec![self.counts[0]; blocks],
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
