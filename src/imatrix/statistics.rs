//! The figures of llama.cpp's `--show-statistics`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::stored::NEUTRAL;
use super::{Entry, Format, Imatrix};
use crate::gguf::{layer_of, name_in_layer, split_layer};

/// Statistics of one entry's mean squared activations.
#[derive(Clone, Copy, Debug)]
pub struct Statistics<'a> {
    pub layer: Option<usize>,
    pub kind: &'a str,
    pub len: usize,
    pub total: f64,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    pub deviation: f64,
    /// The share of values above 1e-5.
    pub active: f64,
    /// The entropy in bits of the values, taken as shares of their total.
    pub entropy: f64,
    /// The share of values more than one deviation above the mean.
    pub zd: f64,
    /// The cosine with the same entry of the layer before, or 0 if there is none.
    pub cosine: f64,
    /// See [`Entry::defect`]. The other figures of such an entry mean little.
    pub defect: Option<&'static str>,
}

impl Statistics<'_> {
    pub fn normalised_entropy(&self) -> f64 {
        if self.len > 1 {
            self.entropy / (self.len as f64).log2()
        } else {
            0.0
        }
    }
}

/// Means over a layer's [`Statistics`], weighted by their `len`.
pub struct LayerAverages {
    pub total: f64,
    pub zd: f64,
    pub cosine: f64,
}

/// Averages the rows of each layer, leaving out those with a defect.
pub fn layer_averages(rows: &[Statistics]) -> BTreeMap<usize, LayerAverages> {
    let mut by_layer = BTreeMap::<usize, Vec<&Statistics>>::new();
    for row in rows {
        if let Some(layer) = row.layer
            && row.defect.is_none()
        {
            by_layer.entry(layer).or_default().push(row);
        }
    }
    let mut averages = BTreeMap::new();
    for (layer, rows) in by_layer {
        let len: usize = rows.iter().map(|row| row.len).sum();
        let average = |value: fn(&Statistics) -> f64| {
            let sum: f64 = rows.iter().map(|row| row.len as f64 * value(row)).sum();
            sum / len as f64
        };
        let of_layer = LayerAverages {
            total: average(|row| row.total),
            zd: average(|row| row.zd),
            cosine: average(|row| row.cosine),
        };
        averages.insert(layer, of_layer);
    }
    averages
}

impl Imatrix {
    /// Describes each entry that has data, as llama.cpp sees it in a file of this format.
    pub fn statistics(&self, format: Format) -> Vec<Statistics<'_>> {
        let mut rows = vec![];
        for (name, entry) in &self.entries {
            let stored = as_stored_in(format, entry);
            let cosine = self.in_layer_before(name).map_or(0.0, |previous| {
                cosine(&stored.sums, &as_stored_in(format, previous).sums)
            });
            rows.extend(describe(name, &stored, cosine, entry.defect()));
        }
        rows
    }

    fn in_layer_before(&self, name: &str) -> Option<&Entry> {
        let (layer, rest) = split_layer(name)?;
        self.entries
            .get(&name_in_layer(layer.checked_sub(1)?, rest))
    }
}

/// Without our extension a `.dat` file holds only means, with the neutral value for unseen experts.
fn as_stored_in(format: Format, entry: &Entry) -> Cow<'_, Entry> {
    if format == Format::Gguf {
        return Cow::Borrowed(entry);
    }
    let means = entry.blocks().flat_map(|(sums, count)| {
        sums.iter().map(move |sum| match count {
            0 => NEUTRAL,
            _ => sum / count as f64,
        })
    });
    Cow::Owned(Entry::new(means.collect(), vec![1]))
}

/// Returns `None` if the entry has seen no token.
fn describe<'a>(
    name: &'a str,
    entry: &Entry,
    cosine: f64,
    defect: Option<&'static str>,
) -> Option<Statistics<'a>> {
    let stem = name.strip_suffix(".weight");
    let kind = stem.and_then(|stem| stem.rsplit('.').next());
    let seen = entry.blocks().filter(|&(_, count)| count > 0);
    let means: Vec<f64> = seen
        .flat_map(|(sums, count)| sums.iter().map(move |sum| sum / count as f64))
        .collect();
    let values = || means.iter().copied();
    let len = means.len() as f64;
    let share_above = |limit: f64| values().filter(|&value| value > limit).count() as f64 / len;
    let total: f64 = values().sum();
    let mean = total / len;
    let deviation = (values().map(|value| (value - mean).powi(2)).sum::<f64>() / len).sqrt();
    let shares = values()
        .map(|value| value / total)
        .filter(|&share| share > 0.0);
    Some(Statistics {
        layer: layer_of(name),
        kind: kind.unwrap_or(name),
        len: means.len(),
        total,
        min: values().reduce(f64::min)?,
        max: values().reduce(f64::max)?,
        mean,
        deviation,
        active: share_above(1e-5),
        entropy: shares.fold(0.0, |entropy, share| entropy - share * share.log2()),
        zd: if deviation > 0.0 {
            share_above(mean + deviation)
        } else {
            0.0
        },
        cosine,
        defect,
    })
}

/// Returns 0 for a zero or infinite vector, and for vectors of different lengths.
fn cosine(a: &[f64], b: &[f64]) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let norms = dot(a, a).sqrt() * dot(b, b).sqrt();
    if a.len() == b.len() && norms.is_normal() {
        dot(a, b) / norms
    } else {
        0.0
    }
}
