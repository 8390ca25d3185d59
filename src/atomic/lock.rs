//! Keeps a second run away from an output and from the files that lie beside it.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::paths::{folder_of, follow_links, is_same_file};
use super::writing::{hidden_name, remove_leftovers};

/// A lock on a hidden file beside the output, which itself is replaced by renames and so cannot carry one. The
/// system releases it when the process ends, also after `kill -9`.
pub struct Lock {
    path: PathBuf,
    file: File,
}

impl Lock {
    /// Fails if another run holds it. Where the file system has no locks, every run gets it.
    pub fn take(output: &Path) -> Result<Self> {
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
