//! The importance matrix in memory.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use xxhash_rust::xxh3::Xxh3;

use super::entry::{Entry, check_values};
use super::messages::abridged;
use super::model_id::ModelId;
use super::provenance::Provenance;
use super::scores::StoredScores;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Imatrix {
    /// The entries, by the name of their weight.
    pub entries: BTreeMap<String, Entry>,
    /// The calibration texts. Only their file names are written.
    pub datasets: Vec<String>,
    pub chunk_size: u32,
    pub chunk_count: u32,
    pub model: ModelId,
    pub provenance: Provenance,
    pub scores: StoredScores,
}

/// What a file holds, before its values have been checked.
pub struct Unchecked {
    pub imatrix: Imatrix,
    /// The names of the tensors that are no part of an entry here, such as later llama.cpp's plain
    /// sums.
    pub unread: Vec<String>,
}

impl Imatrix {
    pub fn check_entries(&self) -> Result<()> {
        for (name, entry) in &self.entries {
            entry.check_shape(name)?;
            check_values(name, &entry.sums)?;
        }
        Ok(())
    }

    /// Says which chunks and values are missing or bad. Each flaw is a phrase that follows the
    /// file's name.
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

    pub(super) fn names_where(&self, test: impl Fn(&Entry) -> bool) -> Vec<&str> {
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

    /// Returns the datasets without their folders, because quantizers copy them into published
    /// models.
    pub(super) fn dataset_names(&self) -> Vec<&str> {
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
