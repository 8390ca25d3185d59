//! Tells the two file formats apart, and versions what this program adds to them.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::gguf::{MAGIC, Mapping};

/// The latest version of what this program adds to either format. It adds the layers' scores.
pub const EXTENSION_VERSION: u32 = 3;
/// A file without those scores has this version, so that older programs can still read it.
pub const VERSION_WITHOUT_SCORES: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Both llama.cpp and ik_llama.cpp read this.
    Dat,
    /// Only llama.cpp reads this.
    Gguf,
}

impl Format {
    /// Returns the format that an output file's name asks for.
    pub fn for_path(path: &Path) -> Self {
        match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("gguf") => Self::Gguf,
            _ => Self::Dat,
        }
    }

    /// Tells the format of an existing file, by its content.
    pub fn of_file(path: &Path) -> Result<Self> {
        let file =
            Mapping::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(if file.bytes().starts_with(MAGIC) {
            Self::Gguf
        } else {
            Self::Dat
        })
    }
}

pub fn check_extension_version(version: usize) -> Result<()> {
    ensure!(
        (1..=EXTENSION_VERSION as usize).contains(&version),
        "it has version {version} of lim-imatrix's additions, and this program reads up to \
         {EXTENSION_VERSION}; upgrade it"
    );
    Ok(())
}
