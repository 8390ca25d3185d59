//! What an output's name leads to: a file that can be replaced, or a stream that can only be written on.

use std::fs::{OpenOptions, Permissions};
use std::io::ErrorKind;
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Result, bail, ensure};

use super::paths::{folder_of, follow_links};
use super::streams::is_stream;

pub enum Destination {
    /// The path has its links resolved. A file that does not exist yet has no permissions.
    Regular {
        path: PathBuf,
        permissions: Option<Permissions>,
    },
    Stream,
}

impl Destination {
    pub fn of(path: &Path) -> Result<Self> {
        let permissions = match path.metadata() {
            Ok(status) if status.is_dir() => bail!("it is a directory"),
            Ok(_) if is_stream(path) => return Ok(Self::Stream),
            Ok(status) => {
                // A rename would get past the file's write protection.
                OpenOptions::new().write(true).open(path)?;
                Some(status.permissions())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error.into()),
        };
        let path = follow_links(path);
        let text = path.to_string_lossy();
        ensure!(
            !matches!(text.rsplit(is_separator).next(), Some("" | "." | "..")),
            "it is not a file name"
        );
        ensure!(
            folder_of(&path).is_dir(),
            "the folder {} does not exist",
            folder_of(&path).display()
        );
        Ok(Self::Regular { path, permissions })
    }
}
