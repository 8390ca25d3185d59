//! The importance matrix, its merging and its two file formats.

mod comparison;
mod dat;
mod entry;
mod files;
mod fingerprint;
mod fit;
mod gguf;
mod layout;
mod merge;
mod provenance;
mod scores;
mod statistics;
mod stats_tensor;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use anyhow::{Result, bail};
use xxhash_rust::xxh3::Xxh3;

pub use self::comparison::Comparison;
pub use self::entry::Entry;
pub use self::files::{Format, Unchecked};
pub use self::fingerprint::{
    ModelId, ModelMatch, chunk_digest, chunks_fingerprint, model_fingerprint, model_id,
    weights_fingerprint,
};
pub use self::provenance::{Provenance, RunRecord};
pub use self::scores::StoredScores;
pub use self::statistics::{LayerAverages, Statistics, layer_averages};

const DIFFERENT_MODELS: &str = "they come from different models";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Imatrix {
    /// The entries, by the name of their weight.
    pub entries: BTreeMap<String, Entry>,
    /// The calibration texts. Only their file names are written.
    pub datasets: Vec<String>,
    /// Tokens per chunk.
    pub chunk_size: u32,
    pub chunk_count: u32,
    pub model: ModelId,
    pub provenance: Provenance,
    pub scores: StoredScores,
}

impl Imatrix {
    pub fn check_entries(&self) -> Result<()> {
        for (name, entry) in &self.entries {
            entry.check_shape(name)?;
            if let Some(defect) = entry.defect() {
                bail!("entry {name} holds {defect}");
            }
        }
        Ok(())
    }

    /// Lists missing chunks and bad values, each as a phrase that follows the file's name.
    pub fn flaws(&self) -> Vec<String> {
        let mut flaws = self.provenance.flaws();
        let bad = self.names_where(|entry| entry.defect().is_some());
        if !bad.is_empty() {
            flaws.push(format!(
                "holds NaN, infinity or negative values in {}, so it is unfit for quantizing",
                abridged(&bad)
            ));
        }
        flaws
    }

    fn names_where(&self, test: impl Fn(&Entry) -> bool) -> Vec<&str> {
        let found = self.entries.iter().filter(|(_, entry)| test(entry));
        found.map(|(name, _)| name.as_str()).collect()
    }

    /// Returns a digest of the entries. Checkpoints hold it, so it must never change.
    pub fn fingerprint(&self) -> String {
        let mut hasher = Xxh3::new();
        for (name, entry) in &self.entries {
            hasher.update(name.as_bytes());
            hasher.update(bytemuck::cast_slice(&entry.counts));
            hasher.update(bytemuck::cast_slice(&entry.sums));
        }
        format!("{:016x}", hasher.digest())
    }

    /// The datasets without their folders, because quantizers copy them into published models.
    fn dataset_names(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        let mut names = vec![];
        for path in &self.datasets {
            let name = path.rsplit(['/', '\\']).next().unwrap_or_default();
            if !name.is_empty() && seen.insert(name) {
                names.push(name);
            }
        }
        names
    }
}

/// Lists tensors for a message: the first three, and the number of the rest.
pub fn abridged(names: &[&str]) -> String {
    match names.split_at_checked(3) {
        Some((shown, rest)) if rest.len() > 1 => {
            format!("{} and {} more tensors", shown.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

/// Escapes control characters, so that a name stays on its line and cannot drive a terminal.
pub fn printable(name: impl Display) -> String {
    let mut shown = String::new();
    for character in name.to_string().chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
