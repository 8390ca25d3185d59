//! One repository's part of the Hugging Face cache: `blobs/ID`, `snapshots/COMMIT/NAME` and `refs/main`.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use super::choose::Chooser;
use crate::atomic;
use crate::system::{rename, symlink};

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of_repo(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
        }
    }

    pub fn blob(&self, id: &str) -> PathBuf {
        self.folder.join("blobs").join(id)
    }

    pub fn snapshot_file(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// Locks a blob until the result is dropped. Returns `None` if locking fails, as on some
    /// cluster file systems.
    pub fn lock(&self, id: &str, on_wait: impl FnOnce()) -> Option<File> {
        let path = self.locks.join(format!("{id}.lock"));
        create_folder_of(&path).ok()?;
        let file = File::create(&path).ok()?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                on_wait();
                file.lock().ok()?;
            }
            Err(TryLockError::Error(_)) => return None,
        }
        Some(file)
    }

    /// Makes a blob appear in a snapshot under its name.
    pub fn link(&self, id: &str, commit: &str, name: &str) -> Result<()> {
        let path = self.snapshot_file(commit, name);
        create_folder_of(&path)?;
        let target = format!("{}blobs/{id}", "../".repeat(1 + name.split('/').count()));
        // Renaming replaces a stale link atomically, so another run never finds the file missing.
        let link = tempfile::Builder::new()
            .make_in(atomic::folder_of(&path), |link| symlink(&target, link));
        let linked = match link {
            Ok(link) => link.persist(&path).map_err(|failure| failure.error),
            // Without symbolic links, the blob itself moves into the snapshot. Another run may have moved it already.
            Err(_) => match rename(&self.blob(id), &path) {
                Err(error) if error.kind() == ErrorKind::NotFound && path.is_file() => Ok(()),
                moved => moved,
            },
        };
        linked.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Notes the commit for offline use. A shared cache may be read-only, which is no reason to fail.
    pub fn set_current(&self, commit: &str) {
        let path = self.folder.join("refs/main");
        if self.current().as_deref() != Some(commit) && create_folder_of(&path).is_ok() {
            let _ = atomic::replace(&path, |out| Ok(out.write_all(commit.as_bytes())?));
        }
    }

    fn current(&self) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(commit.trim().to_owned())
    }

    /// Finds the chosen files in the current snapshot, or else in the newest that has them all.
    pub fn find(&self, choose: Chooser) -> Result<Vec<PathBuf>> {
        let current = self.current().unwrap_or_default();
        let mut snapshots: Vec<_> = entries(&self.folder.join("snapshots")).collect();
        snapshots.sort_by_cached_key(|entry| {
            let modified = entry.metadata().and_then(|status| status.modified()).ok();
            (entry.file_name() != *current, Reverse(modified))
        });
        let mut first_failure = None;
        for snapshot in snapshots.iter().map(fs::DirEntry::path) {
            let mut names = vec![];
            collect_names(&snapshot, "", &mut names);
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            match choose(&names) {
                Ok(chosen) => {
                    let paths = chosen.iter().map(|&index| snapshot.join(names[index]));
                    return Ok(paths.collect());
                }
                Err(failure) => first_failure = first_failure.or(Some(failure)),
            }
        }
        Err(first_failure.unwrap_or_else(|| anyhow!("it has not been downloaded yet")))
    }
}

pub fn create_folder_of(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))
}

/// A folder or an entry that cannot be read counts as absent.
fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn collect_names(folder: &Path, prefix: &str, names: &mut Vec<String>) {
    for entry in entries(folder) {
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            collect_names(&entry.path(), &format!("{name}/"), names);
        } else if entry.path().is_file() {
            names.push(name);
        }
    }
}
