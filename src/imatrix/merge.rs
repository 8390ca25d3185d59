//! Adds one importance matrix to another.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail, ensure};

use super::stored::NEUTRAL;
use super::{Entry, Imatrix};
use crate::gguf::{layer_of, name_in_layer, split_name};

/// Kinds of entry that one file of a model may have and another lack: ik_llama.cpp fuses the gate with the
/// up projection, drops experts with little data, and has its own forms of latent attention.
const OPTIONAL_KINDS: &[&str] = &["ffn_gate", "ffn_gate_shexp", "attn_kv_b", "attn_k_b", "attn_v_b"];
const DIFFERENT_MODELS: &str = "they come from different models";

impl Imatrix {
    /// Adds sums and counts. On an error nothing has changed.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.check_same_model(other)?;
        if self.chunk_size == 0 {
            self.chunk_size = other.chunk_size;
        }
        let tokens = u64::from(other.chunk_count) * u64::from(other.chunk_size.max(1));
        let chunks = tokens.div_ceil(self.chunk_size.max(1).into());
        self.chunk_count = self.chunk_count.saturating_add(chunks.try_into().unwrap_or(u32::MAX));
        self.model = self.model.take().or_else(|| other.model.clone());
        self.datasets.extend(other.datasets.iter().cloned());
        let mut seen = HashSet::new();
        self.datasets.retain(|name| seen.insert(name.clone()));

        for (name, added) in &other.entries {
            let experts = other.experts_by_router(name);
            match self.entries.get_mut(name) {
                Some(entry) => entry.add(added, experts),
                None => drop(self.entries.insert(name.clone(), added.clone())),
            }
        }
        Ok(())
    }

    fn check_same_model(&self, other: &Self) -> Result<()> {
        for (name, entry) in self.entries.iter().chain(&other.entries) {
            entry.check_shape(name)?;
        }
        match (&self.model, &other.model) {
            (Some(ours), Some(theirs)) => {
                ensure!(ours == theirs, "{DIFFERENT_MODELS} (fingerprints {ours:?} and {theirs:?})");
            }
            _ if self.entries.is_empty() || other.entries.is_empty() => {}
            _ => self.check_same_names(other)?,
        }
        for (name, ours) in &self.entries {
            let Some(theirs) = other.entries.get(name) else { continue };
            let (a, b) = (ours.sums.len(), theirs.sums.len());
            ensure!(a == b, "{DIFFERENT_MODELS} ({name} has {a} values in one and {b} in the other)");
            let (a, b) = (ours.counts.len(), theirs.counts.len());
            ensure!(
                a == b || a == 1 || b == 1,
                "{DIFFERENT_MODELS} ({name} has {a} experts in one and {b} in the other)"
            );
        }
        Ok(())
    }

    fn check_same_names(&self, other: &Self) -> Result<()> {
        for (one, another) in [(self, other), (other, self)] {
            let blocks: BTreeSet<_> = another.entries.keys().filter_map(|name| layer_of(name)).collect();
            for name in one.entries.keys().filter(|&name| !another.entries.contains_key(name)) {
                // Entries outside the blocks depend on `--process-output`.
                let (Some(block), kind) = split_name(name) else { continue };
                if !blocks.contains(&block) || !(OPTIONAL_KINDS.contains(&kind) || kind.ends_with("_exps")) {
                    bail!("{DIFFERENT_MODELS} (only one has {name})");
                }
            }
        }
        let overlap = self.entries.keys().any(|name| other.entries.contains_key(name));
        ensure!(overlap, "{DIFFERENT_MODELS} (they have no entry in common)");
        Ok(())
    }

    /// The number of experts in an entry, for files that do not say: they take the same input as the router.
    fn experts_by_router(&self, name: &str) -> Option<usize> {
        let block = layer_of(name).filter(|_| split_name(name).1.ends_with("_exps"))?;
        let len = |kind| Some(self.entries.get(&name_in_layer(block, &format!("{kind}.weight")))?.sums.len());
        let (all, one) = (len("ffn_up_exps").or_else(|| len("ffn_gate_up_exps"))?, len("ffn_gate_inp")?);
        let experts = all.is_multiple_of(one).then_some(all / one)?;
        self.entries[name].sums.len().is_multiple_of(experts).then_some(experts)
    }
}

impl Entry {
    fn add(&mut self, other: &Self, experts_by_router: Option<usize>) {
        let blocks = match self.counts.len().max(other.counts.len()) {
            // The router's number is a guess, so it is used only to keep neutral values out.
            1 => experts_by_router
                .filter(|&experts| {
                    [&*self, other].iter().any(|entry| entry.split(experts).counts.contains(&0))
                })
                .unwrap_or(1),
            stated => stated,
        };
        if let Cow::Owned(split) = self.split(blocks) {
            *self = split;
        }
        let other = other.split(blocks);
        self.sums.iter_mut().zip(&other.sums).for_each(|(sum, added)| *sum += added);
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
        let mut split = Self { sums: self.sums.clone(), counts: vec![self.counts[0]; blocks] };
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
