//! Where the refined files go, and where they are made.
//!
//! The drafts lie in a folder beside the first output, under their final names. Its name follows from the job, so
//! that no other job writes into the drafts that a checkpoint relies on.

use std::fs;
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::draft::Draft;
use crate::atomic::{self, OutputGuard};
use crate::engine::{Identity, StoredCheckpoint, UNSET};
use crate::gguf::{Gguf, shard_suffix};

pub struct Destinations {
    /// One for each quantized file.
    pub drafts: Vec<Draft>,
    pub draft_folder: PathBuf,
}

impl Destinations {
    /// Names each shard of each output, and refuses those that cannot be written or are also inputs.
    pub fn outputs(
        asked: &Path,
        sources: &[&Gguf],
        guard: &mut OutputGuard,
    ) -> Result<Vec<Vec<PathBuf>>> {
        let is_folder =
            sources.len() > 1 || asked.is_dir() || asked.to_string_lossy().ends_with(is_separator);
        let paths_for = |source: &&Gguf| match is_folder {
            true => same_names_in(asked, source.paths()),
            false => shards_named_like(asked, source),
        };
        let outputs: Vec<Vec<_>> = sources.iter().map(paths_for).collect();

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
                guard.check_free(path)?;
                guard.protect([path], "another output");
            } else {
                guard.add_output(path)?;
            }
        }
        Ok(outputs)
    }

    /// Makes nothing yet.
    pub fn new(outputs: Vec<Vec<PathBuf>>, identity: &Identity) -> Result<Self> {
        let draft_folder = draft_folder_of(&outputs[0][0], identity)?;
        let draft_of = |outputs: Vec<PathBuf>| Draft {
            paths: same_names_in(&draft_folder, outputs.iter().map(PathBuf::as_path)),
            outputs,
        };
        Ok(Self {
            drafts: outputs.into_iter().map(draft_of).collect(),
            draft_folder,
        })
    }

    /// The checkpoints lie beside this output.
    pub fn first_output(&self) -> &Path {
        &self.drafts[0].outputs[0]
    }

    /// Keeps other runs from the outputs, and so from their drafts and checkpoints.
    pub fn lock(&self, guard: &mut OutputGuard) -> Result<()> {
        make_folder(atomic::folder_of(self.first_output()))?;
        let mut first_shards = self.drafts.iter().map(|draft| &draft.outputs[0]);
        first_shards.try_for_each(|path| guard.lock(path))
    }

    /// Copies each source into its draft, durably, since a checkpoint will rely on them.
    pub fn start_drafts<'a>(&self, sources: impl Iterator<Item = &'a Gguf>) -> Result<()> {
        make_folder(&self.draft_folder)?;
        for (draft, source) in self.drafts.iter().zip(sources) {
            draft
                .copy_from(source)
                .inspect_err(|_| self.discard_drafts())?;
        }
        atomic::sync_folder(&self.draft_folder);
        Ok(())
    }

    pub fn discard_drafts(&self) {
        // The next run on this output removes what stays.
        for path in self.drafts.iter().flat_map(|draft| &draft.paths) {
            let _ = fs::remove_file(path);
        }
        let _ = fs::remove_dir(&self.draft_folder);
    }

    /// Removes the drafts of these outputs that no checkpoint can go on with, and lists all other drafts that
    /// lie beside them. It needs the locks.
    pub fn remove_abandoned_drafts(&self, guard: &OutputGuard) -> Vec<PathBuf> {
        let mut kept = vec![];
        let beside = atomic::folder_of(&self.draft_folder);
        for entry in fs::read_dir(beside).into_iter().flatten().flatten() {
            let folder = self.draft_folder.with_file_name(entry.file_name());
            if folder == self.draft_folder || !is_draft_folder(&folder) {
                continue;
            }
            let is_abandoned = self.drafts.iter().any(|draft| {
                let output = &draft.outputs[0];
                atomic::resolved(output) == atomic::resolved(&folder.with_extension(""))
                    && StoredCheckpoint::all_beside(output).is_empty()
            });
            let mut files = fs::read_dir(&folder).into_iter().flatten().flatten();
            let holds_no_input = files.all(|file| guard.check_free(&file.path()).is_ok());
            if !(is_abandoned && holds_no_input && fs::remove_dir_all(&folder).is_ok()) {
                kept.push(folder);
            }
        }
        kept
    }
}

/// Behind a link, the folder is on the disk that the link leads to, unless it has been begun beside the link.
fn draft_folder_of(output: &Path, identity: &Identity) -> Result<PathBuf> {
    let mut settings = identity.clone();
    settings.retain(|_, value| value != UNSET);
    let extension = format!("draft-{:016x}", xxh3_64(&serde_json::to_vec(&settings)?));
    let beside_name = output.with_added_extension(&extension);
    Ok(match beside_name.exists() {
        true => beside_name,
        false => atomic::follow_links(output).with_added_extension(extension),
    })
}

fn is_draft_folder(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    let is_digest = |text: &str| text.len() == 16 && u64::from_str_radix(text, 16).is_ok();
    extension.strip_prefix("draft-").is_some_and(is_digest) && path.is_dir()
}

fn make_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    atomic::sync_folder(atomic::folder_of(folder));
    Ok(())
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
