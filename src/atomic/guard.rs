//! Keeps a command's outputs from replacing its inputs, each other, or the outputs of a run in progress.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::paths::{folder_of, follow_links, resolved};
use super::streams::is_stream;
use super::writing::{check_writable, hidden_name, remove_leftovers};
use crate::system::{is_device, is_same_file};

#[derive(Default)]
pub struct OutputGuard {
    /// The inputs and outputs so far, each with its role in words.
    taken: Vec<(PathBuf, &'static str)>,
    locks: Vec<Lock>,
}

impl OutputGuard {
    pub fn protect(
        &mut self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        role: &'static str,
    ) {
        for path in paths {
            self.taken.push((resolved(path.as_ref()), role));
        }
    }

    /// Refuses an output that is an input or another output, or that cannot be written, and protects it from later ones.
    pub fn add_output(&mut self, path: &Path) -> Result<()> {
        self.check_free(path)?;
        check_writable(path)?;
        self.protect([path], "another output");
        Ok(())
    }

    pub fn check_free(&self, path: &Path) -> Result<()> {
        let target = resolved(path);
        for (other, role) in &self.taken {
            if *other == target && !is_device(path) {
                bail!("cannot write {}: it is also {role}", path.display());
            }
        }
        Ok(())
    }

    /// Keeps other runs from an output for as long as the guard lives.
    pub fn lock(&mut self, path: &Path) -> Result<()> {
        if !is_stream(path) {
            self.locks.push(Lock::take(path)?);
        }
        Ok(())
    }
}

/// A lock on a hidden file beside the output, which itself is replaced by renames and so cannot carry one. The
/// system releases it when the process ends, also after `kill -9`.
struct Lock {
    path: PathBuf,
    file: File,
}

impl Lock {
    /// Fails if another run holds it. Where the file system has no locks, every run gets it.
    fn take(output: &Path) -> Result<Self> {
        let target = follow_links(output);
        let path = folder_of(&target).join(hidden_name(&target) + "lock");
        let try_once = || {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path);
            let file = file.with_context(|| format!("cannot open {}", path.display()))?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                bail!("another run is writing it; wait for that one, or choose another name");
            }
            Ok(file)
        };
        let lock = || -> Result<File> {
            let file = try_once()?;
            // The run before may have removed the file between our opening and locking it.
            match path.metadata() {
                Ok(named) if is_same_file(&named, &file.metadata()?) => Ok(file),
                _ => {
                    drop(file);
                    try_once()
                }
            }
        };
        let file = lock().with_context(|| format!("cannot write {}", output.display()))?;
        remove_leftovers(output);
        Ok(Self { path, file })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // The name goes while it is still ours. One that stays is used again.
        let _ = fs::remove_file(&self.path);
        let _ = self.file.unlock();
    }
}
