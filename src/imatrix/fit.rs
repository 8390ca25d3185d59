//! Gives an importance matrix the entries that the quantizers expect for one file of its model.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use super::layout::{self, LATENT_KINDS, VIEW_SUFFIX};
use super::{DIFFERENT_MODELS, Entry, Imatrix, ModelId, ModelMatch, abridged};
use crate::gguf::{Gguf, Tensor, kind_of, layer_of, split_name};

/// What it took to adapt an importance matrix to a model.
pub struct Fitting {
    /// Whether the fingerprints could not rule out another model.
    pub is_taken_on_trust: bool,
    /// One note for each kind of change.
    pub changes: Vec<String>,
}

/// The quantizers want one value per column of each expert or head.
fn wanted_len(tensor: &Tensor) -> usize {
    tensor.shape.first().unwrap_or(&1) * tensor.shape.get(2).unwrap_or(&1)
}

/// Whether every attention and FFN matrix in this entry's layer has an entry already. If so, this
/// one is only some program's alias for one of them.
fn is_in_full_layer(name: &str, fitted: &BTreeMap<String, Entry>, model: &Gguf) -> bool {
    let is_beside_it = |tensor: &&Tensor| {
        let (layer, kind) = split_name(&tensor.name);
        let is_matrix = tensor.shape.len() > 1 && tensor.name.ends_with(".weight");
        layer == layer_of(name)
            && is_matrix
            && (kind.starts_with("attn_") || kind.starts_with("ffn_"))
    };
    let matrices: Vec<_> = model.tensors().iter().filter(is_beside_it).collect();
    !matrices.is_empty() && matrices.iter().all(|it| fitted.contains_key(&it.name))
}

/// Fails unless each layer has an entry, apart from those for multi-token prediction.
fn check_layers_covered(fitted: &BTreeMap<String, Entry>, model: &Gguf) -> Result<()> {
    ensure!(
        !fitted.is_empty(),
        "it has no entry for any of the model's weights"
    );
    let covered: BTreeSet<_> = fitted.keys().filter_map(|name| layer_of(name)).collect();
    for tensor in model.tensors() {
        if let Some(layer) = layer_of(&tensor.name)
            && !covered.contains(&layer)
            && !model.is_for_prediction(&tensor.name)
        {
            bail!("it has no entry for layer {layer}");
        }
    }
    Ok(())
}

impl Imatrix {
    /// Checks the fingerprints against `id`, which is that of `model`, and fits the entries to it.
    /// With `is_trusted`, [`ModelMatch::Ambiguous`] counts as another layout of this model.
    pub fn adapt_to(&mut self, model: &Gguf, id: &ModelId, is_trusted: bool) -> Result<Fitting> {
        let found = self.model.compare(id);
        match found {
            ModelMatch::Different => bail!("{DIFFERENT_MODELS} (their fingerprints differ)"),
            ModelMatch::Ambiguous if !is_trusted => bail!(
                "{DIFFERENT_MODELS}, or from two layouts of one (their fingerprints differ); if it is one model, \
                 first convert the file with -m and no text"
            ),
            _ => {}
        }
        let changes = self.fit_to(model).context(DIFFERENT_MODELS)?;
        if found != ModelMatch::Unknown {
            self.model = id.clone();
        }
        Ok(Fitting {
            is_taken_on_trust: found == ModelMatch::Ambiguous,
            changes,
        })
    }

    /// Returns a note on each kind of change. Fails if the entries fit no layout of this model.
    pub fn fit_to(&mut self, model: &Gguf) -> Result<Vec<String>> {
        let mut fitted = BTreeMap::new();
        let mut changes = BTreeMap::<_, Vec<_>>::new();
        for tensor in model.tensors() {
            if wanted_len(tensor) > 0
                && let Some((entry, change)) = self.entry_for(tensor)?
            {
                fitted.insert(tensor.name.clone(), entry);
                changes.entry(change).or_default().push(&*tensor.name);
            }
        }
        check_layers_covered(&fitted, model)?;

        for (name, entry) in &self.entries {
            if model.tensor(name).is_some() {
                continue;
            }
            if layer_of(name).is_none() {
                // An extra entry outside the layers is harmless, such as the output's if it is
                // tied.
                fitted.insert(name.clone(), entry.clone());
            } else {
                let is_spare = self.is_of_another_layout(name, model)
                    || is_in_full_layer(name, &fitted, model);
                ensure!(is_spare, "the model has no tensor {name}");
                changes.entry(FitChange::Dropped).or_default().push(name);
            }
        }
        let mut notes = vec![];
        for (change, names) in changes {
            if let Some(words) = change.words() {
                notes.push(format!("{words} {}", abridged(&names)));
            }
        }
        self.entries = fitted;
        Ok(notes)
    }

    /// Finds or makes the entry for one of the model's tensors, from the best source that there is.
    fn entry_for(&self, tensor: &Tensor) -> Result<Option<(Entry, FitChange)>> {
        let name = &tensor.name;
        let len = wanted_len(tensor);
        let view = format!("{name}{VIEW_SUFFIX}");
        let own = self.entries.get(name).or(self.entries.get(&view));
        Ok(if let Some(entry) = own {
            Some(self.resized(name, entry, len)?)
        } else if let Some(source) = self.same_input_entry(name, len) {
            Some((source.clone(), FitChange::Copied))
        } else if let Some(stacked) = self.stacked_experts(tensor) {
            Some((stacked, FitChange::Stacked))
        } else {
            self.latent_stand_in(name, len)
                .map(|entry| (entry, FitChange::Approximated))
        })
    }

    /// Gives a tensor's own entry `len` values. Only the number of heads in it may differ.
    fn resized(&self, name: &str, entry: &Entry, len: usize) -> Result<(Entry, FitChange)> {
        let own_len = entry.sums.len();
        if own_len == len {
            return Ok((entry.clone(), FitChange::None));
        }
        if layout::is_per_head(name)
            && let Some(fitted) = self.with_heads_fitted(name, entry, len)
        {
            let change = match own_len > len {
                true => FitChange::Pooled,
                false => FitChange::Repeated,
            };
            return Ok((fitted, change));
        }
        bail!("{name} has {own_len} values, and the model needs {len}")
    }

    /// Old files have an entry for each expert that saw a token, such as `blk.0.ffn_up.3.weight`.
    fn stacked_experts(&self, tensor: &Tensor) -> Option<Entry> {
        let stem = tensor.name.strip_suffix("_exps.weight")?;
        let &[width, _, experts] = &tensor.shape[..] else {
            return None;
        };
        let of_expert = |expert: usize| {
            let entry = self.entries.get(&format!("{stem}.{expert}.weight"));
            entry.filter(|entry| entry.sums.len() == width && entry.counts.len() == 1)
        };
        if (0..experts).all(|expert| of_expert(expert).is_none()) {
            return None;
        }
        let unseen = Entry::new(vec![0.0; width], vec![0]);
        let mut stacked = Entry::default();
        for expert in 0..experts {
            let entry = of_expert(expert).unwrap_or(&unseen);
            stacked.sums_mut().extend(entry.sums.iter());
            stacked.counts.extend(&entry.counts);
        }
        Some(stacked)
    }

    /// `attn_kv_b` reads the latent vectors, and `attn_v_b` reads averages of them. ik_llama.cpp's
    /// quantizer also lets either stand in for the other.
    fn latent_stand_in(&self, name: &str, len: usize) -> Option<Entry> {
        let other = match kind_of(name) {
            "attn_kv_b" => "attn_v_b",
            "attn_v_b" => "attn_kv_b",
            _ => return None,
        };
        let stand_in = self.entries.get(&layout::sibling(name, other)?)?;
        let fitted = self.with_heads_fitted(name, stand_in, len)?;
        Some(fitted.recounted(self.latent_tokens(name)))
    }

    /// Whether the model has this entry's weights under other names, or can do without them.
    fn is_of_another_layout(&self, name: &str, model: &Gguf) -> bool {
        let name = name.trim_end_matches(VIEW_SUFFIX);
        let (layer, kind) = split_name(name);
        let has = |name: &str| model.tensor(name).is_some();
        let has_kind = |kind: &str| layout::sibling(name, kind).is_some_and(|name| has(&name));
        let one_expert = kind
            .rsplit_once('.')
            .filter(|(_, expert)| expert.parse::<usize>().is_ok());
        has(name)
            || layout::same_input_names(name).any(|alias| has(&alias))
            || (LATENT_KINDS.contains(&kind) && LATENT_KINDS.into_iter().any(has_kind))
            || one_expert.is_some_and(|(stem, _)| has_kind(&format!("{stem}_exps")))
            || layer.is_some_and(|layer| self.is_prediction_layer(layer))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FitChange {
    None,
    Pooled,
    Repeated,
    Copied,
    Stacked,
    Approximated,
    Dropped,
}

impl FitChange {
    /// Returns the start of a note that ends with the names of the entries.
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
