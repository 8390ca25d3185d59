//! Keeps a command's outputs from replacing its inputs, each other, or the outputs of a run in progress.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::lock::Lock;
use super::paths::resolved;
use super::streams::{is_device, is_stream};
use super::writing::check_writable;

#[derive(Default)]
pub struct Claims {
    /// The files that are spoken for, each with its role in words.
    taken: Vec<(PathBuf, &'static str)>,
    locks: Vec<Lock>,
}

impl Claims {
    pub fn protect(
        &mut self,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        role: &'static str,
    ) {
        for path in paths {
            self.taken.push((resolved(path.as_ref()), role));
        }
    }

    /// Refuses an output that is spoken for or cannot be written, and protects it from later ones.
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

    /// Keeps other runs from an output for as long as the claims live.
    pub fn lock(&mut self, path: &Path) -> Result<()> {
        if !is_stream(path) {
            self.locks.push(Lock::take(path)?);
        }
        Ok(())
    }
}
