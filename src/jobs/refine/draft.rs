//! An output while it is made: a copy of the quantized file, in which rows are overwritten.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::atomic;
use crate::gguf::{Gguf, Tensor};

/// Bytes of a tensor that are put back at once.
const PIECE_BYTES: usize = 4 << 20;

pub struct Draft {
    /// The copy of each shard of the quantized file.
    pub paths: Vec<PathBuf>,
    /// The final name of each.
    pub outputs: Vec<PathBuf>,
}

impl Draft {
    /// Makes every shard equal to that of `source`.
    pub fn copy_from(&self, source: &Gguf) -> Result<()> {
        for (original, path) in source.paths().zip(&self.paths) {
            let copy = || io::copy(&mut File::open(original)?, &mut File::create(path)?);
            copy().with_context(|| cannot_write(path))?;
        }
        Ok(source.check_unchanged()?)
    }

    /// Whether every shard is there, and as long as that of `source`.
    pub fn is_copy_of(&self, source: &Gguf) -> bool {
        are_as_long(self.paths.iter(), source)
    }

    /// The same, but a shard may have its final name already.
    pub fn is_copy_or_published(&self, source: &Gguf) -> bool {
        let pairs = self.paths.iter().zip(&self.outputs);
        are_as_long(
            pairs.map(|(draft, output)| if draft.exists() { draft } else { output }),
            source,
        )
    }

    /// Overwrites one of `source`'s tensors, from its byte `start` on.
    pub fn write(&self, source: &Gguf, tensor: &Tensor, start: usize, bytes: &[u8]) -> Result<()> {
        let (shard, offset) = source.place_of(tensor);
        // With a file of its own, a thread needs no lock, and no descriptor stays open.
        with_file(&self.paths[shard], |mut file| {
            file.seek(SeekFrom::Start((offset + start) as u64))?;
            file.write_all(bytes)
        })
    }

    /// Gives one of `source`'s tensors its old bytes again.
    pub fn restore(&self, source: &Gguf, tensor: &Tensor) -> Result<()> {
        for (index, piece) in tensor.data.bytes().chunks(PIECE_BYTES).enumerate() {
            self.write(source, tensor, index * PIECE_BYTES, piece)?;
            tensor.data.release();
        }
        Ok(source.check_unchanged()?)
    }

    /// Gives the shards their final names. The first comes last, since programs open a split file by it.
    pub fn publish(&self) -> Result<()> {
        let mut pairs = self.paths.iter().zip(&self.outputs).rev();
        pairs.try_for_each(|(draft, output)| atomic::publish(draft, output))
    }

    /// Waits until all that was written is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.paths
            .iter()
            .try_for_each(|path| with_file(path, File::sync_data))
    }
}

fn are_as_long<'a>(paths: impl Iterator<Item = &'a PathBuf>, source: &Gguf) -> bool {
    paths.zip(source.mappings()).all(|(path, mapping)| {
        fs::metadata(path).is_ok_and(|copy| copy.len() == mapping.bytes().len() as u64)
    })
}

fn with_file(path: &Path, work: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    let opened = File::options().write(true).open(path);
    opened
        .and_then(|file| work(&file))
        .with_context(|| cannot_write(path))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
