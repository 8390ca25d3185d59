//! What may differ when rounding sends a token on a near tie to another expert.

use std::collections::BTreeMap;

use lim_imatrix::gguf::layer_of;

use super::entries::Entries;

/// The first layer in which two runs route differently.
#[derive(Debug)]
pub struct Rerouting {
    layer: usize,
    /// The fewest changes of expert that explain the counts there.
    pub tokens: f64,
    /// The same over all layers. A changed token changes those after it, so later layers may have more.
    pub tokens_in_all_layers: f64,
}

impl Rerouting {
    /// From the counts of the two runs.
    pub fn between(
        one: &BTreeMap<String, Vec<f64>>,
        other: &BTreeMap<String, Vec<f64>>,
    ) -> Option<Self> {
        let mut by_layer = BTreeMap::new();
        for (name, counts) in one.iter().filter(|&(name, counts)| *counts != other[name]) {
            let moved: f64 = counts
                .iter()
                .zip(&other[name])
                .map(|(a, b)| (a - b).abs())
                .sum();
            by_layer.insert(layer_of(name).unwrap(), moved / 2.0);
        }
        let (&layer, &tokens) = by_layer.first_key_value()?;
        Some(Self {
            layer,
            tokens,
            tokens_in_all_layers: by_layer.values().sum(),
        })
    }

    /// The entries whose inputs come before the first changed choice.
    pub fn unaffected(&self, entries: &Entries) -> Entries {
        let is_before = |name: &str| {
            layer_of(name).is_some_and(|layer| {
                layer < self.layer || (layer == self.layer && !name.contains("_exps"))
            })
        };
        entries
            .iter()
            .filter(|(name, _)| is_before(name))
            .map(|(name, values)| (name.clone(), values.clone()))
            .collect()
    }
}
