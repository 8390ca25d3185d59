//! An opened model: its keys and its tensors, from however many shards.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::map::{FileChanged, Mapping};
use super::metadata::Metadata;
use super::names::layer_of;
use super::shards::{self, ShardFile};
use super::tensor::Tensor;

/// One GGUF file, or all the shards of a split one.
#[derive(Debug)]
pub struct Gguf {
    pub metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    files: Vec<(PathBuf, Arc<Mapping>)>,
}

impl Gguf {
    /// Opens a file. If it is any shard of a split model, opens the others too.
    pub fn open(path: &Path) -> Result<Self> {
        let named = ShardFile::open(path)?;
        Self::join(shards::with_siblings(named)?)
            .with_context(|| format!("cannot read {}", path.display()))
    }

    /// Parses a single file held in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        let only = ShardFile::parse(PathBuf::new(), Mapping::from_bytes(bytes))?;
        Self::join(vec![only])
    }

    /// The keys are those of the first shard.
    fn join(parts: Vec<ShardFile>) -> Result<Self> {
        let mut joined = Self {
            metadata: Metadata::default(),
            tensors: vec![],
            by_name: HashMap::new(),
            files: vec![],
        };
        for part in parts {
            if joined.files.is_empty() {
                joined.metadata = part.metadata;
            }
            joined.files.push((part.path, part.mapping));
            for tensor in part.tensors {
                let index = joined.tensors.len();
                if joined.by_name.insert(tensor.name.clone(), index).is_some() {
                    bail!("tensor {:?} appears twice", tensor.name);
                }
                joined.tensors.push(tensor);
            }
        }
        Ok(joined)
    }

    /// Returns all tensors, in file order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Returns a tensor's position in [`Self::tensors`].
    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.index_of(name).map(|index| &self.tensors[index])
    }

    /// Tells whether a tensor belongs to one of the last layers that only predict further tokens.
    pub fn is_for_prediction(&self, name: &str) -> bool {
        let architecture = self.metadata.str("general.architecture");
        let architecture = architecture.ok().flatten().unwrap_or_default();
        let count = |key: &str| {
            self.metadata
                .usize(&format!("{architecture}.{key}"))
                .ok()
                .flatten()
        };
        if let Some(layer) = layer_of(name)
            && let Some(layers) = count("block_count")
            && let Some(predicting) = count("nextn_predict_layers")
        {
            layer >= layers.saturating_sub(predicting)
        } else {
            false
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }

    pub fn mappings(&self) -> impl Iterator<Item = &Arc<Mapping>> {
        self.files.iter().map(|(_, mapping)| mapping)
    }

    /// Fails if any shard has changed; see [`Mapping::check_unchanged`].
    pub fn check_unchanged(&self) -> Result<(), FileChanged> {
        self.mappings()
            .try_for_each(|mapping| mapping.check_unchanged())
    }

    /// Returns the size of all shards together.
    pub fn file_bytes(&self) -> u64 {
        self.mappings()
            .map(|mapping| mapping.bytes().len() as u64)
            .sum()
    }
}
