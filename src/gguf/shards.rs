//! Opens one file, and finds and checks the other shards of a split model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};

use super::map::Mapping;
use super::metadata::Metadata;
use super::tensor::Tensor;
use super::{header, mistakes};

/// One file on its own.
pub struct ShardFile {
    pub path: PathBuf,
    pub mapping: Arc<Mapping>,
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
}

impl ShardFile {
    pub fn open(path: &Path) -> Result<Self> {
        Mapping::open(path)
            .and_then(|mapping| Self::parse(path.to_owned(), mapping))
            .map_err(|error| match mistakes::about(path) {
                Some(advice) => anyhow!("{error:#}; {advice}"),
                None => error,
            })
            .with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn parse(path: PathBuf, mapping: Mapping) -> Result<Self> {
        let mapping = Arc::new(mapping);
        let parsed = header::parse(&mapping);
        // A file that changed while it was read explains any other error, so that is reported
        // first.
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

/// The `split.*` keys of one shard.
#[derive(Clone, Copy, PartialEq)]
struct SplitKeys {
    index: usize,
    count: usize,
    tensor_count: usize,
}

impl SplitKeys {
    /// Returns `None` for a file that is a whole model.
    fn of(part: &ShardFile) -> Result<Option<Self>> {
        Self::from_keys(&part.metadata)
            .with_context(|| format!("cannot read {}", part.path.display()))
    }

    fn from_keys(metadata: &Metadata) -> Result<Option<Self>> {
        let count = metadata.usize("split.count")?.unwrap_or(0);
        if count <= 1 {
            return Ok(None);
        }
        let required = |key| {
            metadata
                .usize(key)?
                .with_context(|| format!("key {key} is missing"))
        };
        let index = required("split.no")?;
        let tensor_count = required("split.tensors.count")?;
        ensure!(
            index < count && count <= 99_999,
            "it claims to be shard {index} of {count}, from 0"
        );
        Ok(Some(Self {
            index,
            count,
            tensor_count,
        }))
    }

    fn suffix(self) -> String {
        shard_suffix(self.index, self.count)
    }
}

/// Gives the end of a shard's name. `index` counts from 0.
pub fn shard_suffix(index: usize, count: usize) -> String {
    format!("-{:05}-of-{count:05}.gguf", index + 1)
}

/// Opens all shards in order, given any one of them.
pub(super) fn with_siblings(named: ShardFile) -> Result<Vec<ShardFile>> {
    let Some(split) = SplitKeys::of(&named)? else {
        return Ok(vec![named]);
    };
    let path = &named.path;
    ensure!(
        !mistakes::is_followed_by_another(&named.mapping, &named.metadata, &named.tensors),
        "{} holds several shards, as if joined by cat; name the first of the shards themselves, or merge them \
         with llama-gguf-split --merge",
        path.display()
    );
    let mut parts = vec![];
    for index in 0..split.count {
        let expected = SplitKeys { index, ..split };
        let sibling = sibling_path(path, split, expected)?;
        ensure!(
            sibling.exists(),
            "shard {} of {} is missing: {}",
            index + 1,
            split.count,
            sibling.display()
        );
        let part = ShardFile::open(&sibling)?;
        ensure!(
            SplitKeys::of(&part)? == Some(expected),
            "{} is not shard {} of this model: its split keys do not match those of {}",
            sibling.display(),
            index + 1,
            path.display()
        );
        parts.push(part);
    }
    let found: usize = parts.iter().map(|part| part.tensors.len()).sum();
    ensure!(
        found == split.tensor_count,
        "the shards of {} hold {found} tensors instead of {}, so they come from different splits",
        path.display(),
        split.tensor_count
    );
    Ok(parts)
}

fn sibling_path(path: &Path, own: SplitKeys, sibling: SplitKeys) -> Result<PathBuf> {
    let name = path
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default();
    let prefix = name.strip_suffix(&own.suffix()).with_context(|| {
        format!(
            "{} is shard {} of {}, so its name must end in {} for the others to be found",
            path.display(),
            own.index + 1,
            own.count,
            own.suffix()
        )
    })?;
    Ok(path.with_file_name(format!("{prefix}{}", sibling.suffix())))
}
