//! The figures of llama.cpp's `--show-statistics`.

use std::borrow::Cow;

use super::stored::NEUTRAL;
use super::{Entry, Format, Imatrix};
use crate::gguf::{name_in_layer, split_layer};

const ACTIVE_THRESHOLD: f64 = 1e-5;

/// A description of one entry's mean squared activations.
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
    /// In bits, of the values as shares of their total.
    pub entropy: f64,
    /// The share of values more than one deviation above the mean.
    pub zd: f64,
    /// With the same entry of the layer before, or 0 if there is none.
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

impl Imatrix {
    /// Describes each entry that has data, as llama.cpp sees it in a file of this format.
    pub fn statistics(&self, format: Format) -> Vec<Statistics<'_>> {
        let rows = self.entries.iter().filter_map(|(name, entry)| {
            let defect = entry.defect();
            let entry = as_stored_in(format, entry);
            let block = split_layer(name);
            let previous = block.and_then(|(layer, rest)| {
                self.entries
                    .get(&name_in_layer(layer.checked_sub(1)?, rest))
            });
            Some(Statistics {
                layer: block.map(|(layer, _)| layer),
                kind: name
                    .strip_suffix(".weight")
                    .and_then(|stem| stem.rsplit('.').next())
                    .unwrap_or(name),
                cosine: previous.map_or(0.0, |previous| {
                    cosine(&entry.sums, &as_stored_in(format, previous).sums)
                }),
                defect,
                ..describe(&entry)?
            })
        });
        rows.collect()
    }
}

/// Without our extension a `.dat` file holds only means, with the neutral value for unseen experts.
fn as_stored_in(format: Format, entry: &Entry) -> Cow<'_, Entry> {
    if format == Format::Gguf {
        return Cow::Borrowed(entry);
    }
    let means = entry.blocks().flat_map(|(sums, count)| {
        sums.iter().map(move |sum| {
            if count == 0 {
                NEUTRAL
            } else {
                sum / count as f64
            }
        })
    });
    Cow::Owned(Entry {
        sums: means.collect(),
        counts: vec![1],
    })
}

fn describe(entry: &Entry) -> Option<Statistics<'static>> {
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
        layer: None,
        kind: "",
        len: means.len(),
        total,
        min: values().reduce(f64::min)?,
        max: values().reduce(f64::max)?,
        mean,
        deviation,
        active: share_above(ACTIVE_THRESHOLD),
        entropy: shares.fold(0.0, |entropy, share| entropy - share * share.log2()),
        zd: if deviation > 0.0 {
            share_above(mean + deviation)
        } else {
            0.0
        },
        cosine: 0.0,
        defect: None,
    })
}

/// 0 where it is undefined: for a zero or infinite vector, or where the width changes between layers.
fn cosine(a: &[f64], b: &[f64]) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let norms = dot(a, a).sqrt() * dot(b, b).sqrt();
    if a.len() == b.len() && norms.is_normal() {
        dot(a, b) / norms
    } else {
        0.0
    }
}
