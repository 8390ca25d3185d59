//! Layouts: the ways in which converters and programs name and shape one model's entries.

use std::collections::BTreeSet;

use super::{Entry, Imatrix};
use crate::gguf::{kind_of, layer_of, name_in_layer};

/// Kinds of weight that read the same input. A layout has some of each list.
const SAME_INPUT: &[&[&str]] = &[
    &[
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_qkv",
        "attn_gate",
        "ssm_in",
    ],
    &["ffn_up", "ffn_gate"],
    &["ffn_up_shexp", "ffn_gate_shexp"],
    &["ffn_up_exps", "ffn_gate_exps", "ffn_gate_up_exps"],
];

/// Latent attention has the first of these, the other two, or all three.
pub const LATENT_KINDS: [&str; 3] = ["attn_kv_b", "attn_k_b", "attn_v_b"];

/// ik_llama.cpp names an entry after the view of a tensor that it multiplied.
pub const VIEW_SUFFIX: &str = " (reshaped)";

/// Returns the name of the weight of another `kind` in the same layer.
pub fn sibling(name: &str, kind: &str) -> Option<String> {
    Some(name_in_layer(layer_of(name)?, &format!("{kind}.weight")))
}

/// Returns the names of the other weights that may read the same input.
pub fn same_input_names(name: &str) -> impl Iterator<Item = String> {
    let kind = kind_of(name);
    let kinds = SAME_INPUT.iter().find(|kinds| kinds.contains(&kind));
    let kinds = kinds.copied().unwrap_or_default().iter();
    kinds.filter_map(move |&other| sibling(name, other).filter(|_| other != kind))
}

/// Whether layouts differ in this entry: a block of columns per head, or one for all heads.
pub fn is_per_head(name: &str) -> bool {
    matches!(kind_of(name), "attn_k_b" | "attn_v_b" | "attn_output_a")
}

impl Imatrix {
    /// Finds an entry of `len` values that has seen the same input as the weight `name`.
    pub(super) fn same_input_entry(&self, name: &str, len: usize) -> Option<&Entry> {
        same_input_names(name)
            .filter_map(|alias| self.entries.get(&alias))
            .find(|entry| entry.sums.len() == len)
    }

    /// Whether `layer` is for multi-token prediction, so that a file may leave it out.
    pub(super) fn is_prediction_layer(&self, layer: usize) -> bool {
        let prefix = name_in_layer(layer, "nextn.");
        let first = self.entries.range(prefix.clone()..).next();
        first.is_some_and(|(name, _)| name.starts_with(&prefix))
    }

    pub(super) fn prediction_layers(&self) -> impl Iterator<Item = usize> {
        let layers = BTreeSet::from_iter(self.entries.keys().filter_map(|name| layer_of(name)));
        layers
            .into_iter()
            .filter(|&layer| self.is_prediction_layer(layer))
    }

    /// Counts the tokens that went through the latent attention of this weight's layer.
    pub(super) fn latent_tokens(&self, name: &str) -> Option<u64> {
        let entry_of = |kind: &str| self.entries.get(&sibling(name, kind)?);
        let latent = entry_of("attn_kv_a_mqa").or_else(|| entry_of("attn_kv"))?;
        latent.counts.first().copied().filter(|&tokens| tokens > 0)
    }

    /// Resizes an entry of latent attention to `len` values, by pooling its heads or by repeating
    /// it for each head, if either fits.
    pub(super) fn with_heads_fitted(&self, name: &str, entry: &Entry, len: usize) -> Option<Entry> {
        let own_len = entry.sums.len();
        let count = entry.counts.iter().copied().fold(0, u64::saturating_add);
        if own_len == len {
            Some(entry.clone())
        } else if own_len.is_multiple_of(len) {
            let heads_per_count = (entry.width() / len).max(1) as u64;
            Some(entry.pooled(len, count.saturating_mul(heads_per_count)))
        } else if len.is_multiple_of(own_len) {
            let repeated = entry.mapped(count, |sums| sums.repeat(len / own_len));
            Some(repeated.recounted(self.latent_tokens(name)))
        } else {
            None
        }
    }
}

impl Entry {
    /// Keeps the means, but sets the count, which is their weight in a merge. With pooled heads, we
    /// count each token once per head, and ik_llama.cpp once.
    pub(super) fn recounted(self, count: Option<u64>) -> Self {
        let (Some(count), &[own @ (1..)]) = (count, &self.counts[..]) else {
            return self;
        };
        let factor = count as f64 / own as f64;
        self.mapped(count, |sums| sums.iter().map(|sum| sum * factor).collect())
    }
}
