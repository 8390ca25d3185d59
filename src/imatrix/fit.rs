//! Gives an importance matrix the entries that the quantizers expect for one file of its model.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use super::layout::{self, LATENT_KINDS, VIEW_SUFFIX};
use super::{Entry, Imatrix, abridged};
use crate::gguf::{Gguf, Tensor, layer_of, split_name};

/// The quantizers want one value per column of each expert or head.
fn wanted_len(tensor: &Tensor) -> usize {
    tensor.shape.first().unwrap_or(&1) * tensor.shape.get(2).unwrap_or(&1)
}

/// Whether all attention and FFN matrices in the layer of this entry have their own. It is then only a further
/// name that some program had for one of them.
fn is_in_full_layer(name: &str, fitted: &BTreeMap<String, Entry>, model: &Gguf) -> bool {
    let is_beside_it = |tensor: &&Tensor| {
        let (layer, kind) = split_name(&tensor.name);
        let is_matrix = tensor.shape.len() > 1 && tensor.name.ends_with(".weight");
        layer == layer_of(name)
            && is_matrix
            && (kind.starts_with("attn_") || kind.starts_with("ffn_"))
    };
    let matrices: Vec<_> = model.tensors().iter().filter(is_beside_it).collect();
    !matrices.is_empty()
        && matrices
            .iter()
            .all(|tensor| fitted.contains_key(&tensor.name))
}

impl Imatrix {
    /// Fails if the entries are not those of this model in any layout. Returns a note on each kind of change.
    pub fn fit_to(&mut self, model: &Gguf) -> Result<Vec<String>> {
        let mut fitted = BTreeMap::new();
        let mut changes = BTreeMap::<_, Vec<_>>::new();
        for tensor in model
            .tensors()
            .iter()
            .filter(|tensor| wanted_len(tensor) > 0)
        {
            if let Some((entry, change)) = self.entry_for(tensor)? {
                fitted.insert(tensor.name.clone(), entry);
                changes
                    .entry(change)
                    .or_default()
                    .push(tensor.name.as_str());
            }
        }
        ensure!(
            !fitted.is_empty(),
            "it has no entry for any of the model's weights"
        );
        let covered: BTreeSet<_> = fitted.keys().filter_map(|name| layer_of(name)).collect();
        let layers = model
            .tensors()
            .iter()
            .filter(|tensor| !model.is_for_prediction(&tensor.name));
        if let Some(layer) = layers
            .filter_map(|tensor| layer_of(&tensor.name))
            .find(|layer| !covered.contains(layer))
        {
            bail!("it has no entry for layer {layer}");
        }

        for (name, entry) in self
            .entries
            .iter()
            .filter(|(name, _)| model.tensor(name).is_none())
        {
            if layer_of(name).is_none() {
                // The output's entry has another name where the embedding is tied, and does no harm.
                fitted.insert(name.clone(), entry.clone());
            } else {
                let is_spare = self.is_of_another_layout(name, model)
                    || is_in_full_layer(name, &fitted, model);
                ensure!(is_spare, "the model has no tensor {name}");
                changes.entry(Change::Dropped).or_default().push(name);
            }
        }
        let describe = |(change, names): (Change, Vec<&str>)| {
            Some(format!("{} {}", change.words()?, abridged(&names)))
        };
        let notes = changes.into_iter().filter_map(describe).collect();
        self.entries = fitted;
        Ok(notes)
    }

    fn entry_for(&self, tensor: &Tensor) -> Result<Option<(Entry, Change)>> {
        let (name, len) = (&tensor.name, wanted_len(tensor));
        if let Some(entry) = self
            .entries
            .get(name)
            .or_else(|| self.entries.get(&format!("{name}{VIEW_SUFFIX}")))
        {
            let own_len = entry.sums.len();
            if own_len == len {
                return Ok(Some((entry.clone(), Change::None)));
            }
            let fitted = self
                .with_heads_fitted(name, entry, len)
                .filter(|_| layout::is_per_head(name));
            let fitted = fitted.with_context(|| {
                format!("{name} has {own_len} values, and the model needs {len}")
            })?;
            return Ok(Some((
                fitted,
                if own_len > len {
                    Change::Pooled
                } else {
                    Change::Repeated
                },
            )));
        }
        let found = (self
            .twin_of(name, len)
            .map(|twin| (twin.clone(), Change::Copied)))
        .or_else(|| Some((self.stacked_experts(tensor)?, Change::Stacked)))
        .or_else(|| Some((self.latent_stand_in(name, len)?, Change::Approximated)));
        Ok(found)
    }

    /// Old files have an entry per expert, such as `blk.0.ffn_up.3.weight`, and none for an unseen one.
    fn stacked_experts(&self, tensor: &Tensor) -> Option<Entry> {
        let stem = tensor.name.strip_suffix("_exps.weight")?;
        let &[width, _, experts] = &tensor.shape[..] else {
            return None;
        };
        let of_expert = |expert: usize| {
            let entry = self.entries.get(&format!("{stem}.{expert}.weight"));
            entry.filter(|entry| entry.sums.len() == width && entry.counts.len() == 1)
        };
        (0..experts).find_map(of_expert)?;
        let unseen = Entry {
            sums: vec![0.0; width],
            counts: vec![0],
        };
        let mut stacked = Entry::default();
        for entry in (0..experts).map(|expert| of_expert(expert).unwrap_or(&unseen)) {
            stacked.sums.extend(&entry.sums);
            stacked.counts.extend(&entry.counts);
        }
        Some(stacked)
    }

    /// `attn_kv_b` reads the latent vectors, and `attn_v_b` reads averages of them. ik_llama.cpp's quantizer
    /// also lets either stand in for the other.
    fn latent_stand_in(&self, name: &str, len: usize) -> Option<Entry> {
        let other = match split_name(name).1 {
            "attn_kv_b" => "attn_v_b",
            "attn_v_b" => "attn_kv_b",
            _ => return None,
        };
        let fitted =
            self.with_heads_fitted(name, self.entries.get(&layout::sibling(name, other)?)?, len)?;
        Some(fitted.recounted(self.latent_tokens(name)))
    }

    /// Whether the model has the weights of this entry under other names, or may do without them.
    fn is_of_another_layout(&self, name: &str, model: &Gguf) -> bool {
        let name = name.trim_end_matches(VIEW_SUFFIX);
        let (layer, kind) = split_name(name);
        let has = |name: &str| model.tensor(name).is_some();
        let has_kind = |kind: &str| layout::sibling(name, kind).is_some_and(|name| has(&name));
        let one_expert = kind
            .rsplit_once('.')
            .filter(|(_, expert)| expert.parse::<usize>().is_ok());
        has(name)
            || layout::twins(name).any(|twin| has(&twin))
            || (LATENT_KINDS.contains(&kind) && LATENT_KINDS.into_iter().any(has_kind))
            || one_expert.is_some_and(|(stem, _)| has_kind(&format!("{stem}_exps")))
            || layer.is_some_and(|layer| self.is_prediction_layer(layer))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    None,
    Pooled,
    Repeated,
    Copied,
    Stacked,
    Approximated,
    Dropped,
}

impl Change {
    /// The start of a note that ends with the names of the entries.
    fn words(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Pooled => Some("the heads are pooled in"),
            Self::Repeated => Some("one entry is repeated for each head in"),
            Self::Copied => Some("the entry of a weight with the same input is copied to"),
            Self::Stacked => Some("the entries of single experts are joined into"),
            Self::Approximated => Some("a nearby input of latent attention stands in for that of"),
            Self::Dropped => Some("this layout has no use for"),
        }
    }
}
