//! Opens one file, and finds and checks the other shards of a split model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};

use super::{Mapping, Metadata, Tensor, header, mistakes};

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
        // A change to the file would explain a parse error, so it is reported first.
        mapping.check_unchanged()?;
        let (metadata, tensors) = parsed?;
        // The header is copied by now, and the pages of a thousand shards would add up.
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
}

/// Gives the end of a shard's name. `index` counts from 0.
pub fn shard_suffix(index: usize, count: usize) -> String {
    format!("-{:05}-of-{count:05}.gguf", index + 1)
}

/// Returns the stem and the shard count of a name such as `stem-00002-of-00003.gguf`.
pub fn split_shard_name(name: &str) -> Option<(&str, usize)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_shard = is_number(number) && is_number(count) && count != "00000";
    is_shard.then_some((stem, count.parse().ok()?))
}

/// Opens all shards in order, given any one of them.
pub(super) fn with_siblings(named: ShardFile) -> Result<Vec<ShardFile>> {
    let Some(split) = SplitKeys::of(&named)? else {
        return Ok(vec![named]);
    };
    let (path, count) = (named.path.display(), split.count);
    ensure!(
        !mistakes::is_followed_by_another(&named.mapping, &named.metadata, &named.tensors),
        "{path} holds several shards, as if joined by cat; name the first of the shards themselves, or merge them \
         with llama-gguf-split --merge"
    );
    let suffix = shard_suffix(split.index, count);
    let name = named.path.file_name().and_then(|name| name.to_str());
    let stem = name.and_then(|name| name.strip_suffix(&suffix));
    let stem = stem.with_context(|| {
        let number = split.index + 1;
        format!("{path} is shard {number} of {count}, so its name must end in {suffix} for the others to be found")
    })?;

    let mut parts = vec![];
    for (index, number) in (0..count).zip(1..) {
        let name = format!("{stem}{}", shard_suffix(index, count));
        let sibling = named.path.with_file_name(name);
        let shown = sibling.display();
        ensure!(
            sibling.exists(),
            "shard {number} of {count} is missing: {shown}"
        );
        let part = ShardFile::open(&sibling)?;
        ensure!(
            SplitKeys::of(&part)? == Some(SplitKeys { index, ..split }),
            "{shown} is not shard {number} of this model: its split keys do not match those of {path}"
        );
        parts.push(part);
    }
    let found: usize = parts.iter().map(|part| part.tensors.len()).sum();
    ensure!(
        found == split.tensor_count,
        "the shards of {path} hold {found} tensors instead of {}, so they come from different splits",
        split.tensor_count
    );
    Ok(parts)
}
