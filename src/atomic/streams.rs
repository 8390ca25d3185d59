//! Outputs that can only be written on: pipes, devices and open descriptors.

use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;

use super::paths::{folder_of, is_same_file, links};

/// Whether it is a device, a pipe, or a file that the shell has opened for us, as in
/// `/dev/stdout >> log`. A rename would destroy any of them.
pub fn is_stream(path: &Path) -> bool {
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

/// Whether it is a terminal, `/dev/null` or the like, where nothing is kept and so nothing can be spoilt.
pub fn is_device(path: &Path) -> bool {
    #[cfg(unix)]
    return path
        .metadata()
        .is_ok_and(|status| std::os::unix::fs::FileTypeExt::is_char_device(&status.file_type()));
    #[cfg(not(unix))]
    is_stream(path)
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

    #[cfg(unix)]
    fn duplicate(self) -> io::Result<File> {
        use std::os::fd::AsFd;
        match self {
            Self::Output => io::stdout().as_fd().try_clone_to_owned().map(File::from),
            Self::Error => io::stderr().as_fd().try_clone_to_owned().map(File::from),
        }
    }

    #[cfg(not(unix))]
    fn duplicate(self) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
