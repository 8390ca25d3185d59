//! The checkpoints that lie beside an output.
//!
//! A run never replaces the checkpoint of another run, so there can be several: `OUTPUT.checkpoint`, then
//! `OUTPUT.checkpoint.2` and so on.

use std::fs;
use std::path::{Path, PathBuf};

use super::format::{self, Identity};
use crate::atomic::folder_of;

pub struct StoredCheckpoint {
    pub path: PathBuf,
    /// `None` if the header cannot be read.
    pub identity: Option<Identity>,
    /// Of two checkpoints of one job, the one with the larger number got further.
    pub progress: f64,
}

impl StoredCheckpoint {
    /// The name of the checkpoint with this number, from 1.
    pub fn path_beside(output: &Path, number: usize) -> PathBuf {
        match number {
            1 => output.with_added_extension("checkpoint"),
            _ => output.with_added_extension(format!("checkpoint.{number}")),
        }
    }

    /// In the order of their numbers.
    pub fn all_beside(output: &Path) -> Vec<Self> {
        let files = fs::read_dir(folder_of(output))
            .into_iter()
            .flatten()
            .flatten();
        let mut numbers: Vec<usize> = files
            .filter_map(|file| file.path().extension()?.to_str()?.parse().ok())
            .collect();
        numbers.push(1);
        numbers.sort_unstable();
        numbers.dedup();
        let paths = numbers
            .into_iter()
            .map(|number| Self::path_beside(output, number));
        paths.filter(|path| path.exists()).map(Self::at).collect()
    }

    pub fn at(path: PathBuf) -> Self {
        let (identity, progress) = format::peek(&path).unzip();
        Self {
            path,
            identity,
            progress: progress.unwrap_or(0.0),
        }
    }

    pub fn is_start_of_one(start: &[u8]) -> bool {
        start.starts_with(format::MAGIC)
    }

    /// Whether it agrees with everything that `identity` names.
    pub fn is_of(&self, identity: &Identity) -> bool {
        let agrees = |own: &Identity| {
            identity
                .iter()
                .all(|(name, value)| own.get(name) == Some(value))
        };
        self.identity.as_ref().is_some_and(agrees)
    }
}
