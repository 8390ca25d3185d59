//! Where a part of the calibration text comes from, and what it is called.

use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TextSource {
    /// `-f`: a text file, however it was saved. `-` is standard input.
    File(PathBuf),
    /// `-bf`: a file's bytes as they are.
    Binary(PathBuf),
    /// `-p`: the text itself.
    Prompt(String),
}

impl TextSource {
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) | Self::Binary(path) => Some(path),
            Self::Prompt(_) => None,
        }
    }

    pub fn is_stdin(&self) -> bool {
        self.path() == Some(Path::new("-"))
    }

    /// Outputs store this name, so it leaves out the folders, which may be private.
    pub(super) fn name(&self) -> String {
        match self.path() {
            None => "prompt".to_owned(),
            Some(_) if self.is_stdin() => "stdin".to_owned(),
            Some(path) if path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd") => {
                "pipe".to_owned()
            }
            Some(path) => path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
        }
    }

    /// Messages call the source by this. Unlike its name, it includes the folders.
    pub(super) fn label(&self) -> String {
        match self.path() {
            None => "the prompt".to_owned(),
            Some(_) if self.is_stdin() => "standard input".to_owned(),
            Some(path) => path.display().to_string(),
        }
    }

    pub(super) fn read_failure(&self) -> String {
        format!("cannot read text from {}", self.label())
    }
}
