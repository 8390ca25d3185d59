//! Outputs that can only be written on: pipes, devices and open descriptors.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;

use super::paths::{folder_of, links};
use crate::system::{duplicate, is_device, is_same_file};

/// Whether it is a device, a pipe, or a file that the shell has opened for us, as in
/// `/dev/stdout >> log`. A rename would destroy any of them.
pub fn is_stream(path: &Path) -> bool {
    // On Windows a device has no metadata, and asking for that of a named pipe would connect to it.
    if is_device(path) {
        return true;
    }
    let Ok(status) = path.metadata() else {
        return false;
    };
    !status.is_file()
        || Standard::ALL.iter().any(|stream| stream.is_at(path))
        || links(path).any(|link| is_descriptor(&link))
}

fn is_descriptor(path: &Path) -> bool {
    let folder = folder_of(path).canonicalize().unwrap_or_default();
    folder == Path::new("/dev/fd") || (folder.starts_with("/proc") && folder.ends_with("fd"))
}

pub fn open_stream(path: &Path) -> io::Result<File> {
    // A copy of our own descriptor shares its position with everything else that is written there.
    match Standard::ALL.into_iter().find(|stream| stream.is_at(path)) {
        Some(stream) => stream.duplicate(),
        None => OpenOptions::new().append(true).open(path),
    }
}

#[derive(Clone, Copy)]
pub enum Standard {
    Output,
    Error,
}

impl Standard {
    const ALL: [Self; 2] = [Self::Output, Self::Error];

    /// Whether this stream goes to `path`.
    pub fn is_at(self, path: &Path) -> bool {
        let Ok(own) = self.duplicate().and_then(|file| file.metadata()) else {
            return false;
        };
        path.metadata()
            .is_ok_and(|named| is_same_file(&own, &named))
    }

    fn duplicate(self) -> io::Result<File> {
        match self {
            Self::Output => duplicate(io::stdout()),
            Self::Error => duplicate(io::stderr()),
        }
    }
}
