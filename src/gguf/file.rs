//! An opened model: its keys and its tensors, from however many shards.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::map::{FileChanged, Mapping};
use super::metadata::Metadata;
use super::names::layer_of;
use super::shards::{self, ShardFile};
use super::tensor::Tensor;

/// One GGUF file, or all the shards of a split one.
#[derive(Clone, Debug)]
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

    pub fn has_layer(&self, layer: usize) -> bool {
        self.tensors
            .iter()
            .any(|tensor| layer_of(&tensor.name) == Some(layer))
    }

    /// Adds the prediction layers of a file that holds them apart, as if the two were one file. The tensors
    /// that are here already keep their positions.
    pub fn add_prediction_layers(&mut self, other: Self) -> Result<()> {
        let ours = self
            .metadata
            .str("general.architecture")?
            .unwrap_or_default()
            .to_owned();
        let theirs = other
            .metadata
            .str("general.architecture")?
            .unwrap_or_default();
        ensure!(
            ours == theirs,
            "it is of architecture {theirs:?}, and the model of {ours:?}"
        );
        let added: Vec<_> = other
            .tensors
            .iter()
            .filter(|tensor| other.is_for_prediction(&tensor.name))
            .collect();
        let first = added
            .iter()
            .filter_map(|tensor| layer_of(&tensor.name))
            .min();
        let first = first.context("it holds no layers for next-token prediction")?;
        ensure!(
            !self.has_layer(first),
            "the model has a layer {first} of its own"
        );
        ensure!(
            first > 0 && self.has_layer(first - 1),
            "it is for a model of {first} layers, and this one has fewer"
        );

        for tensor in added {
            self.by_name.insert(tensor.name.clone(), self.tensors.len());
            self.tensors.push(tensor.clone());
        }
        // Its keys count the added layers, and those with a value per layer cover them.
        let prefix = format!("{ours}.");
        for (key, value) in other.metadata.iter() {
            if let Some(name) = key.strip_prefix(&prefix)
                && (value.as_array().is_some()
                    || ["block_count", "nextn_predict_layers"].contains(&name))
            {
                self.metadata.set(key, value.clone());
            }
        }
        self.files.extend(other.files);
        Ok(())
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

    /// Reads a tensor from another file from now on, if both have it.
    pub fn take_tensor_from(&mut self, other: &Self, name: &str) {
        if let Some((index, theirs)) = self.index_of(name).zip(other.tensor(name)) {
            self.tensors[index] = theirs.clone();
        }
    }

    /// Gives the shard that holds one of its own tensors, and the tensor's offset in that.
    pub fn place_of(&self, tensor: &Tensor) -> (usize, usize) {
        let mut shards = self.mappings().enumerate();
        let place =
            shards.find_map(|(shard, mapping)| Some((shard, tensor.data.offset_in(mapping)?)));
        place.expect("the tensor is one of this file's")
    }

    /// Takes all shards out of the resident set; see [`Mapping::release`].
    pub fn release(&self) {
        self.mappings().for_each(|mapping| mapping.release());
    }

    /// Names the first shard.
    pub fn path(&self) -> &Path {
        &self.files[0].0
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
