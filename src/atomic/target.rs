//! What an output's name leads to: a file that can be replaced, or a stream that can only be written on.

use std::fs::{File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Result, bail, ensure};

const MAX_LINKS: usize = 40;

pub enum Target {
    /// A file that may not exist yet, with links resolved.
    Regular {
        path: PathBuf,
        permissions: Option<Permissions>,
    },
    Stream,
}

impl Target {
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

/// Whether it is a device, a pipe, or a file that the shell has opened for us, as in `/dev/stdout >> log`. A
/// rename would destroy any of them.
pub fn is_stream(path: &Path) -> bool {
    let is_descriptor = |link: PathBuf| {
        let folder = folder_of(&link).canonicalize().unwrap_or_default();
        folder == Path::new("/dev/fd") || (folder.starts_with("/proc") && folder.ends_with("fd"))
    };
    path.metadata().is_ok_and(|status| {
        !status.is_file()
            || Standard::ALL.iter().any(|stream| stream.is_at(path))
            || links(path).any(is_descriptor)
    })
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
        match (
            self.duplicate().and_then(|file| file.metadata()),
            path.metadata(),
        ) {
            (Ok(own), Ok(named)) => is_same_file(&own, &named),
            _ => false,
        }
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
        Err(ErrorKind::Unsupported.into())
    }
}

#[cfg(unix)]
pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Windows has no stable way to tell, but it does not let an open file be replaced.
#[cfg(not(unix))]
pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    one.created().ok() == other.created().ok()
}

/// The path, and then each one that the link before it names.
fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let next = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS)
}

/// Unlike `canonicalize`, this also follows a link to a file that is yet to be written.
pub fn follow_links(path: &Path) -> PathBuf {
    links(path).last().unwrap_or_default()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}
