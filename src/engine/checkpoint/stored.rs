//! The checkpoints that lie beside an output.
//!
//! A run never replaces the checkpoint of another run, so there can be several: `OUTPUT.checkpoint`, then
//! `OUTPUT.checkpoint.2` and so on.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::container::{self, CheckpointHeader, Identity};
use crate::atomic::folder_of;

pub struct StoredCheckpoint {
    pub path: PathBuf,
    /// This is `None` if it cannot be read.
    pub(super) header: Option<CheckpointHeader>,
}

impl StoredCheckpoint {
    /// Names the checkpoint with this number, which counts from 1.
    pub fn path_beside(output: &Path, number: usize) -> PathBuf {
        match number {
            1 => output.with_added_extension("checkpoint"),
            _ => output.with_added_extension(format!("checkpoint.{number}")),
        }
    }

    /// Lists them in the order of their numbers.
    pub fn all_beside(output: &Path) -> Vec<Self> {
        let files = fs::read_dir(folder_of(output))
            .into_iter()
            .flatten()
            .flatten();
        let mut numbers: BTreeSet<usize> = files
            .filter_map(|file| file.path().extension()?.to_str()?.parse().ok())
            .collect();
        numbers.insert(1);
        let paths = numbers
            .into_iter()
            .map(|number| Self::path_beside(output, number));
        paths.filter(|path| path.exists()).map(Self::at).collect()
    }

    pub(super) fn at(path: PathBuf) -> Self {
        Self {
            header: container::peek(&path),
            path,
        }
    }

    /// Whether a file that starts with these bytes is a checkpoint.
    pub fn is_start_of_one(start: &[u8]) -> bool {
        start.starts_with(container::MAGIC)
    }

    /// Whether it agrees with everything that `identity` names.
    pub fn is_of(&self, identity: &Identity) -> bool {
        let Some(header) = &self.header else {
            return false;
        };
        identity
            .iter()
            .all(|(name, value)| header.setting(name) == value)
    }
}
