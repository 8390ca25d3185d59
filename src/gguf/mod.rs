//! The GGUF container: a mapped reader that joins shards, and a writer.

mod header;
mod map;
mod metadata;
mod names;
mod pager;
mod shards;
mod value;
mod writer;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

pub use map::{FileChanged, LARGE_PAGE, Mapping, Span};
pub use metadata::Metadata;
pub use names::{layer_of, name_in_layer, split_layer, split_name};
pub use pager::Pager;
pub use value::{Array, Value};
pub use writer::{TensorData, header_len, write};

use crate::quant::GgmlType;

pub const MAGIC: &[u8; 4] = b"GGUF";
pub const DEFAULT_ALIGNMENT: usize = 32;

/// A tensor inside a mapped file.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// Sizes in ggml order, the row length first.
    pub shape: Vec<usize>,
    pub ty: GgmlType,
    pub data: Span,
}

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
        let named = Part::open(path)?;
        Self::join(shards::with_siblings(named)?)
            .with_context(|| format!("cannot read {}", path.display()))
    }

    /// Parses a single file held in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::join(vec![Part::parse(
            PathBuf::new(),
            Mapping::from_bytes(bytes),
        )?])
    }

    fn join(parts: Vec<Part>) -> Result<Self> {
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
                if joined
                    .by_name
                    .insert(tensor.name.clone(), joined.tensors.len())
                    .is_some()
                {
                    bail!("tensor {:?} appears twice", tensor.name);
                }
                joined.tensors.push(tensor);
            }
        }
        Ok(joined)
    }

    /// All tensors, in file order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// A tensor's position in [`Self::tensors`].
    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.index_of(name).map(|index| &self.tensors[index])
    }

    /// Whether a tensor belongs to one of the last layers that only predict further tokens.
    pub fn is_for_prediction(&self, name: &str) -> bool {
        let architecture = self
            .metadata
            .str("general.architecture")
            .ok()
            .flatten()
            .unwrap_or_default();
        let count = |key: &str| {
            self.metadata
                .usize(&format!("{architecture}.{key}"))
                .ok()
                .flatten()
        };
        match (
            layer_of(name),
            count("block_count"),
            count("nextn_predict_layers"),
        ) {
            (Some(layer), Some(layers), Some(predicting)) => {
                layer >= layers.saturating_sub(predicting)
            }
            _ => false,
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }

    pub fn mappings(&self) -> impl Iterator<Item = &Arc<Mapping>> {
        self.files.iter().map(|(_, mapping)| mapping)
    }

    /// See [`Mapping::check_unchanged`].
    pub fn check_unchanged(&self) -> Result<(), FileChanged> {
        self.mappings()
            .try_for_each(|mapping| mapping.check_unchanged())
    }

    /// Size of all shards together.
    pub fn file_bytes(&self) -> u64 {
        self.mappings()
            .map(|mapping| mapping.bytes().len() as u64)
            .sum()
    }
}

/// One file on its own.
struct Part {
    path: PathBuf,
    mapping: Arc<Mapping>,
    metadata: Metadata,
    tensors: Vec<Tensor>,
}

impl Part {
    fn open(path: &Path) -> Result<Self> {
        Mapping::open(path)
            .and_then(|mapping| Self::parse(path.to_owned(), mapping))
            .with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(path: PathBuf, mapping: Mapping) -> Result<Self> {
        let mapping = Arc::new(mapping);
        let parsed = header::parse(&mapping);
        mapping.check_unchanged()?;
        let (metadata, tensors) = parsed?;
        // The header has been copied, and over a thousand shards its pages add up.
        mapping.release();
        Ok(Self {
            path,
            mapping,
            metadata,
            tensors,
        })
    }
}
