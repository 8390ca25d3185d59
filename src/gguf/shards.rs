//! Finds and checks the other shards of a split model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Part;

/// The `split.*` keys of one shard.
#[derive(Clone, Copy, PartialEq)]
struct Split {
    index: usize,
    count: usize,
    tensor_count: usize,
}

impl Split {
    fn of(part: &Part) -> Result<Option<Self>> {
        let read = || {
            let Some(count) = part
                .metadata
                .usize("split.count")?
                .filter(|&count| count > 1)
            else {
                return anyhow::Ok(None);
            };
            let required = |key| {
                part.metadata
                    .usize(key)?
                    .with_context(|| format!("key {key} is missing"))
            };
            let (index, tensor_count) = (required("split.no")?, required("split.tensors.count")?);
            ensure!(
                index < count && count <= 99_999,
                "it claims to be shard {index} of {count}, from 0"
            );
            Ok(Some(Self {
                index,
                count,
                tensor_count,
            }))
        };
        read().with_context(|| format!("cannot read {}", part.path.display()))
    }

    fn suffix(self) -> String {
        format!("-{:05}-of-{:05}.gguf", self.index + 1, self.count)
    }
}

/// All shards in order, given any one of them.
pub(super) fn with_siblings(named: Part) -> Result<Vec<Part>> {
    let Some(split) = Split::of(&named)? else {
        return Ok(vec![named]);
    };
    let path = named.path;
    let mut parts = vec![];
    for index in 0..split.count {
        let expected = Split { index, ..split };
        let sibling = sibling_path(&path, split, expected)?;
        ensure!(
            sibling.exists(),
            "shard {} of {} is missing: {}",
            index + 1,
            split.count,
            sibling.display()
        );
        let part = Part::open(&sibling)?;
        ensure!(
            Split::of(&part)? == Some(expected),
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

fn sibling_path(path: &Path, own: Split, sibling: Split) -> Result<PathBuf> {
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
