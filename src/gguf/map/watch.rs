//! Notices when a mapped file is no longer what was opened.

use std::fmt;
use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use memmap2::Mmap;

use crate::system::{ReadGuard, is_same_file};

pub struct Watch {
    path: PathBuf,
    opened: Metadata,
    guard: ReadGuard,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileChanged {
    path: PathBuf,
    /// A phrase that follows the file's name.
    event: &'static str,
}

impl Watch {
    /// `opened` describes the file that `map` shows.
    pub fn new(path: &Path, opened: Metadata, map: &Mmap) -> Self {
        Self {
            path: path.to_owned(),
            opened,
            guard: ReadGuard::new(map),
        }
    }

    pub fn modified_when_opened(&self) -> Option<SystemTime> {
        self.opened.modified().ok()
    }

    pub fn check(&self) -> Result<(), FileChanged> {
        // A file that was deleted, or replaced by a rename, stays unchanged while it is mapped.
        let now = self.path.metadata().ok();
        let now = now.filter(|now| is_same_file(now, &self.opened));
        let now = now.as_ref().unwrap_or(&self.opened);
        let event = if now.len() < self.opened.len() {
            "was truncated while it was in use"
        } else if now.len() > self.opened.len()
            || now.modified().ok() != self.modified_when_opened()
        {
            "was changed while it was in use"
        } else if self.guard.has_failed() {
            "could no longer be read: it was truncated, or its disk or network share failed"
        } else {
            return Ok(());
        };
        Err(FileChanged {
            path: self.path.clone(),
            event,
        })
    }
}

impl fmt::Display for FileChanged {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.path.display(), self.event)
    }
}

impl std::error::Error for FileChanged {}
