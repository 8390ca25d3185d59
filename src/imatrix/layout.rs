//! The ways in which converters and programs name and shape the entries of one and the same model.

use std::sync::Arc;

use super::entry::Entry;
use super::matrix::Imatrix;
use crate::gguf::{layer_of, name_in_layer, split_name};

/// The kinds in each list read the same input, and a layout has some of them.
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
pub fn twins(name: &str) -> impl Iterator<Item = String> {
    let kind = split_name(name).1;
    let kinds = SAME_INPUT
        .iter()
        .filter(move |kinds| kinds.contains(&kind))
        .flat_map(|kinds| kinds.iter());
    kinds
        .filter(move |&&other| other != kind)
        .filter_map(|other| sibling(name, other))
}

/// Tells whether the entry has a block of columns per head in some layouts, and one block for all
/// heads in others.
pub fn is_per_head(name: &str) -> bool {
    matches!(
        split_name(name).1,
        "attn_k_b" | "attn_v_b" | "attn_output_a"
    )
}

impl Imatrix {
    /// Finds an entry of `len` values that has seen the same input as the weight `name`.
    pub(super) fn twin_of(&self, name: &str, len: usize) -> Option<&Entry> {
        twins(name)
            .filter_map(|twin| self.entries.get(&twin))
            .find(|entry| entry.sums.len() == len)
    }

    /// Tells whether the entries of `layer` are those of a next-token-prediction layer, which a
    /// file may leave out.
    pub(super) fn is_prediction_layer(&self, layer: usize) -> bool {
        let prefix = name_in_layer(layer, "nextn.");
        self.entries
            .range(prefix.clone()..)
            .next()
            .is_some_and(|(name, _)| name.starts_with(&prefix))
    }

    /// Counts the tokens that went through the latent attention of this weight's layer.
    pub(super) fn latent_tokens(&self, name: &str) -> Option<u64> {
        let entry_of = |kind: &str| self.entries.get(&sibling(name, kind)?);
        let latent = entry_of("attn_kv_a_mqa").or_else(|| entry_of("attn_kv"))?;
        latent.counts.first().copied().filter(|&tokens| tokens > 0)
    }

    /// Gives an entry of latent attention `len` values, by pooling its heads or by repeating it for
    /// each head. `name` places it in a layer. Returns `None` if neither gives that length.
    pub(super) fn with_heads_fitted(&self, name: &str, entry: &Entry, len: usize) -> Option<Entry> {
        let own_len = entry.sums.len();
        let count = entry
            .counts
            .iter()
            .fold(0, |total: u64, &count| total.saturating_add(count));
        if own_len == len {
            Some(entry.clone())
        } else if own_len.is_multiple_of(len) {
            let heads_per_count = (entry.width() / len).max(1) as u64;
            let pooled = |column: usize| entry.sums[column..].iter().step_by(len).sum();
            Some(Entry {
                sums: Arc::new((0..len).map(pooled).collect()),
                counts: vec![count.saturating_mul(heads_per_count)],
            })
        } else if len.is_multiple_of(own_len) {
            let repeated = Entry {
                sums: Arc::new(entry.sums.repeat(len / own_len)),
                counts: vec![count],
            };
            Some(repeated.recounted(self.latent_tokens(name)))
        } else {
            None
        }
    }
}

impl Entry {
    /// Keeps the means, but gives them the weight of `count` rows in a merge. An entry that pools
    /// its heads needs this, since it counts each token once per head in our files, and once in
    /// ik_llama.cpp's.
    pub(super) fn recounted(mut self, count: Option<u64>) -> Self {
        if let Some(count) = count
            && let [own] = &mut self.counts[..]
            && *own > 0
        {
            let factor = count as f64 / *own as f64;
            *own = count;
            for sum in self.sums_mut() {
                *sum *= factor;
            }
        }
        self
    }
}
