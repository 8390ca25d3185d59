//! The GGUF container: a mapped reader that joins shards, and a writer.

mod header;
mod map;
mod metadata;
mod mistakes;
mod names;
mod pager;
mod shards;
mod value;
mod writer;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

pub use self::header::{ByteReader, DEFAULT_ALIGNMENT, MAGIC};
pub use self::map::{FileChanged, LARGE_PAGE, Mapping, Span};
pub use self::metadata::Metadata;
pub use self::names::{
    is_routed_experts, kind_of, layer_of, name_in_layer, split_layer, split_name,
};
pub use self::pager::Pager;
use self::shards::ShardFile;
pub use self::shards::{shard_suffix, split_shard_name};
pub use self::value::{Array, Value};
pub use self::writer::{TensorData, TensorInfo, header_len, write, write_in_pieces, write_in_turn};
use crate::quant::GgmlType;

/// A tensor inside a mapped file.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// Sizes in ggml order, the row length first.
    pub shape: Vec<usize>,
    pub ty: GgmlType,
    pub data: Span,
}

impl Tensor {
    /// Counts the rows of all its matrices.
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }
}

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

    /// Empty if the key is absent.
    fn architecture(&self) -> Result<&str> {
        let name = self.metadata.str("general.architecture")?;
        Ok(name.unwrap_or_default())
    }

    pub fn has_layer(&self, layer: usize) -> bool {
        self.tensors
            .iter()
            .any(|tensor| layer_of(&tensor.name) == Some(layer))
    }

    /// Appends the multi-token prediction layers that `other` holds, as if the two were one file.
    /// Existing tensors keep their indices.
    pub fn add_prediction_layers(&mut self, other: Self) -> Result<()> {
        let ours = self.architecture()?.to_owned();
        let theirs = other.architecture()?;
        ensure!(
            ours == theirs,
            "it is of architecture {theirs:?}, and the model of {ours:?}"
        );
        let mut added = other.tensors.clone();
        added.retain(|tensor| other.is_for_prediction(&tensor.name));
        let first = added.iter().filter_map(|it| layer_of(&it.name)).min();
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
            self.tensors.push(tensor);
        }
        // The layer counts and per-layer arrays of `other` include the added layers.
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

    /// Adds the tensors of a further file. A table of per-layer embeddings replaces the model's own.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let part = ShardFile::open(path)?;
        for tensor in part.tensors {
            let Some(index) = self.index_of(&tensor.name) else {
                self.by_name.insert(tensor.name.clone(), self.tensors.len());
                self.tensors.push(tensor);
                continue;
            };
            ensure!(
                tensor.name == "per_layer_token_embd.weight",
                "cannot use {} with --ple: the model already has its tensor {:?}",
                path.display(),
                tensor.name
            );
            self.tensors[index] = tensor;
        }
        self.files.push((part.path, part.mapping));
        Ok(())
    }

    /// Whether a tensor belongs to a multi-token prediction layer. Those come last.
    pub fn is_for_prediction(&self, name: &str) -> bool {
        let architecture = self.architecture().unwrap_or_default();
        let count = |key: &str| self.metadata.usize(&format!("{architecture}.{key}")).ok()?;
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

    /// Returns the index of the shard that holds `tensor`, and its byte offset there.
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

    /// The path of the first shard.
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

    /// Counts as llama.cpp does: over all tensors with their padding, without the header.
    pub fn bits_per_weight(&self) -> f64 {
        let mut weights = 0;
        let mut bytes = 0;
        for Tensor { shape, data, .. } in &self.tensors {
            weights += shape.iter().product::<usize>();
            bytes += data.bytes().len().next_multiple_of(DEFAULT_ALIGNMENT);
        }
        8.0 * bytes as f64 / weights as f64
    }
}
