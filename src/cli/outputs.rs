//! Keeps a command's outputs from replacing its inputs or each other.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::atomic;

/// The files that are spoken for, each with its role in words.
#[derive(Default)]
pub struct Claims(Vec<(PathBuf, &'static str)>);

impl Claims {
    pub fn protect(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>, role: &'static str) {
        self.0.extend(paths.into_iter().map(|path| (resolved(path.as_ref()), role)));
    }

    /// Refuses an output that cannot be written or is spoken for, and protects it from later ones.
    pub fn add_output(&mut self, path: &Path) -> Result<()> {
        self.check_unclaimed(path)?;
        atomic::check_writable(path)?;
        self.protect([path], "another output");
        Ok(())
    }

    pub fn check_unclaimed(&self, path: &Path) -> Result<()> {
        let target = resolved(path);
        match self.0.iter().find(|(other, _)| *other == target && !is_special(path)) {
            Some((_, role)) => bail!("cannot write {}: it is also {role}", path.display()),
            None => Ok(()),
        }
    }
}

/// The same for any way to spell a path, also of a file that does not exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let in_folder =
        || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.to_owned())
}

/// A device or a pipe.
pub fn is_special(path: &Path) -> bool {
    path.metadata().is_ok_and(|status| !status.is_file())
}
