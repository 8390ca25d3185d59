//! Where the refined files go, and where they are made.
//!
//! The drafts lie in a folder beside the outputs, under their final names. Its name follows from the job, so that
//! no other job writes into the drafts that a checkpoint relies on.

use std::fs;
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::args::RefineArgs;
use crate::atomic;
use crate::cli::outputs::{Claims, FileKind};
use crate::engine::{Identity, StoredCheckpoint};
use crate::gguf::{Gguf, shard_suffix};
use crate::jobs::Draft;
use crate::model::Model;

pub struct Destinations {
    /// Each file has a path for each of its shards.
    pub outputs: Vec<Vec<PathBuf>>,
    pub drafts: Vec<Draft>,
    pub draft_folder: PathBuf,
}

impl Destinations {
    /// Refuses outputs that cannot be written, or that would replace an input or each other. It makes nothing.
    pub fn new(
        args: &RefineArgs,
        texts: &[PathBuf],
        identity: &Identity,
        base: &Model,
        sources: &[Model],
    ) -> Result<Self> {
        let asked = &args.output;
        let is_folder =
            sources.len() > 1 || asked.is_dir() || asked.to_string_lossy().ends_with(is_separator);
        let paths_for = |source: &Model| match is_folder {
            true => same_names_in(asked, source.gguf.paths()),
            false => shards_named_like(asked, &source.gguf),
        };
        let outputs: Vec<Vec<_>> = sources.iter().map(paths_for).collect();

        let mut claims = Claims::default();
        claims.protect(texts, "the text");
        claims.protect(base.gguf.paths(), "the base");
        claims.protect(
            sources.iter().flat_map(|source| source.gguf.paths()),
            "a quantized file that is read",
        );
        let is_new_folder = is_folder && !asked.exists();
        ensure!(
            !is_folder || is_new_folder || asked.is_dir(),
            "cannot write into {}: it is a file, and several outputs need a folder",
            asked.display()
        );
        if is_new_folder {
            // Without a separator at its end, the name can be tried like a file's.
            atomic::check_writable(asked.components().as_path())?;
        }
        for path in outputs.iter().flatten() {
            ensure!(
                !atomic::is_stream(path),
                "cannot write {}: a refined model must be a regular file",
                path.display()
            );
            if is_new_folder {
                claims.check_replaceable(path, FileKind::Model)?;
                claims.protect([path], "another output");
            } else {
                claims.add_output(path, FileKind::Model)?;
            }
        }
        let first = &outputs[0][0];
        claims.check_replaceable(
            &StoredCheckpoint::path_beside(first, 1),
            FileKind::Checkpoint,
        )?;

        let digest = xxh3_64(&serde_json::to_vec(identity)?);
        let draft_folder = first.with_added_extension(format!("draft-{digest:016x}"));
        let draft_of = |paths: &Vec<PathBuf>| Draft {
            paths: same_names_in(&draft_folder, paths.iter().map(PathBuf::as_path)),
        };
        Ok(Self {
            drafts: outputs.iter().map(draft_of).collect(),
            outputs,
            draft_folder,
        })
    }

    /// Moves the finished drafts into place.
    pub fn publish(&self) -> Result<()> {
        for (draft, outputs) in self.drafts.iter().zip(&self.outputs) {
            draft.sync()?;
            for (from, to) in draft.paths.iter().zip(outputs) {
                fs::rename(from, to).with_context(|| {
                    format!("cannot move {} to {}", from.display(), to.display())
                })?;
            }
        }
        self.discard_drafts();
        Ok(())
    }

    pub fn discard_drafts(&self) {
        // What stays does no harm.
        for path in self.drafts.iter().flat_map(|draft| &draft.paths) {
            let _ = fs::remove_file(path);
        }
        let _ = fs::remove_dir(&self.draft_folder);
    }
}

fn same_names_in<'a>(folder: &Path, paths: impl Iterator<Item = &'a Path>) -> Vec<PathBuf> {
    paths
        .map(|path| folder.join(path.file_name().unwrap_or_default()))
        .collect()
}

/// The shards of a split file must end in their numbers, such as `-00001-of-00003.gguf`.
fn shards_named_like(asked: &Path, source: &Gguf) -> Vec<PathBuf> {
    let count = source.paths().count();
    if count == 1 {
        return vec![asked.to_owned()];
    }
    let suffixes: Vec<_> = (0..count).map(|index| shard_suffix(index, count)).collect();
    let name = asked.file_name().unwrap_or_default().to_string_lossy();
    let mut endings = suffixes.iter().map(String::as_str).chain([".gguf"]);
    let stem = endings
        .find_map(|ending| name.strip_suffix(ending))
        .unwrap_or(&name);
    suffixes
        .iter()
        .map(|suffix| asked.with_file_name(format!("{stem}{suffix}")))
        .collect()
}
