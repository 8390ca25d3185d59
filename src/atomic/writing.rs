//! Writes an output to a temporary file beside it, which takes its place once it is whole.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf, is_separator};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_64;

use super::paths::{folder_of, follow_links};
use super::streams::{is_stream, open_stream};
use crate::system::{is_device, rename};

const BUFFER_BYTES: usize = 1 << 18;

/// Gives `path` the content that `write` produces, or leaves it as it was.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    try_replace(path, write).with_context(|| format!("cannot write {}", path.display()))
}

/// Gives `path` the content of a finished `draft`, which is then gone. After a failure or a kill it can be
/// repeated, so a draft that is not there counts as published.
pub fn publish(draft: &Path, path: &Path) -> Result<()> {
    try_publish(draft, path).with_context(|| format!("cannot write {}", path.display()))
}

/// Fails now if [`replace`] could not start later. An existing file is left untouched.
pub fn check_writable(path: &Path) -> Result<()> {
    try_writing_beside(path).with_context(|| format!("cannot write {}", path.display()))
}

/// Removes the temporary files that killed runs have left of this output. No other run may be writing it.
pub fn remove_leftovers(path: &Path) {
    let path = follow_links(path);
    let prefix = hidden_name(&path);
    for file in fs::read_dir(folder_of(&path))
        .into_iter()
        .flatten()
        .flatten()
    {
        let name = file.file_name().to_string_lossy().into_owned();
        if name.starts_with(&prefix) && name.ends_with(".tmp") {
            let _ = fs::remove_file(file.path());
        }
    }
}

/// Makes the names in a folder durable, where folders can be synced. Its files are whole either way.
pub fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// Starts the names of the hidden files of an output. It holds a digest, since the output's own name may be as
/// long as a name can be.
pub(super) fn hidden_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    format!(".lim-imatrix-{:016x}.", xxh3_64(name.as_encoded_bytes()))
}

fn try_replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    match Destination::of(path)? {
        Destination::Stream => write_buffered(&open_stream(path)?, write),
        Destination::Regular { path, permissions } => {
            let mut temporary = temporary_file_for(&path)?;
            if let Some(permissions) = permissions {
                // Not every file system has permissions.
                let _ = temporary.as_file().set_permissions(permissions);
            }
            write_buffered(temporary.as_file(), write)?;
            temporary.as_file().sync_all()?;
            rename(temporary.path(), &path)?;
            temporary.disable_cleanup(true);
            sync_folder(folder_of(&path));
            Ok(())
        }
    }
}

fn try_publish(draft: &Path, path: &Path) -> Result<()> {
    let Destination::Regular { path, permissions } = Destination::of(path)? else {
        bail!("it is not a regular file");
    };
    if draft.try_exists()? {
        let file = File::options().write(true).open(draft)?;
        if let Some(permissions) = permissions {
            let _ = file.set_permissions(permissions);
        }
        file.sync_all()?;
        match rename(draft, &path) {
            // A link can lead to another disk.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                try_replace(&path, |out| {
                    io::copy(&mut File::open(draft)?, out)?;
                    Ok(())
                })?;
                fs::remove_file(draft)?;
            }
            renamed => renamed?,
        }
    }
    sync_folder(folder_of(&path));
    Ok(())
}

fn try_writing_beside(path: &Path) -> Result<()> {
    // A stream is not tried: opening a named pipe would block, and closing it would end its reader.
    if let Destination::Regular { path, .. } = Destination::of(path)? {
        // One byte finds a disk that is already full. A file without a name leaves nothing behind.
        tempfile::tempfile_in(folder_of(&path))?.write_all(&[0])?;
    }
    Ok(())
}

fn write_buffered(file: &File, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, file);
    write(&mut out)?;
    Ok(out.flush()?)
}

/// The file is created as any other would be, since the crate's own are for their owner's eyes only.
fn temporary_file_for(path: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(&hidden_name(path))
        .suffix(".tmp")
        .make_in(folder_of(path), |path| File::create_new(path))
}

/// What an output's name leads to: a file that can be replaced, or a stream that can only be written on.
enum Destination {
    /// The path has its links resolved. A file that does not exist yet has no permissions.
    Regular {
        path: PathBuf,
        permissions: Option<Permissions>,
    },
    Stream,
}

impl Destination {
    fn of(path: &Path) -> Result<Self> {
        if is_device(path) {
            return Ok(Self::Stream);
        }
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

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    fn put(path: &Path, text: &str) -> Result<()> {
        replace(path, |out| Ok(out.write_all(text.as_bytes())?))
    }

    fn file_count(folder: &Path) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_failed_write_and_a_check_leave_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("n".repeat(255));
        check_writable(&path).unwrap();
        assert_eq!(file_count(folder.path()), 0);
        put(&path, "old").unwrap();
        check_writable(&path).unwrap();
        let failure = replace(&path, |out| {
            out.write_all(&vec![0; 1 << 20])?;
            bail!("no space")
        });
        assert!(format!("{:#}", failure.unwrap_err()).ends_with("nnn: no space"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(file_count(folder.path()), 1);
    }

    #[test]
    fn the_check_names_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        for (path, cause) in [
            (folder.path().to_owned(), "it is a directory"),
            (folder.path().join("missing/out"), "missing does not exist"),
            (folder.path().join("missing/"), "not a file name"),
            (PathBuf::new(), "not a file name"),
        ] {
            let message = format!("{:#}", check_writable(&path).unwrap_err());
            assert!(message.ends_with(cause), "{message}");
        }
    }

    #[test]
    fn leaves_the_temporary_files_of_other_runs_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let other = folder.path().join(".lim-imatrix-other.tmp");
        File::create(&other).unwrap();
        replace(&path, |out| {
            put(&path, "inner")?;
            Ok(out.write_all(b"outer")?)
        })
        .unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"outer");
        assert!(other.exists());
        assert_eq!(file_count(folder.path()), 2);
    }

    #[test]
    fn only_the_leftovers_of_the_named_output_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let [ours, theirs] = ["out", "out.2"].map(|name| {
            let temporary = temporary_file_for(&folder.path().join(name)).unwrap();
            temporary.keep().unwrap().1
        });
        remove_leftovers(&folder.path().join("out"));
        assert!(!ours.exists() && theirs.exists());
    }

    #[test]
    fn racing_writers_leave_one_whole_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("out");
        std::thread::scope(|scope| {
            for letter in ["a", "b", "c", "d"] {
                scope.spawn(move || {
                    for _ in 0..10 {
                        put(path, &letter.repeat(300_000)).unwrap();
                        let found = fs::read(path).unwrap();
                        assert!(found == vec![found[0]; 300_000]);
                    }
                });
            }
        });
        assert_eq!(file_count(folder.path()), 1);
    }

    #[cfg(unix)]
    #[test]
    fn keeps_links_and_permissions() {
        use std::os::unix::fs::{PermissionsExt, symlink};
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("link");
        let real = folder.path().join("real");
        let plain = folder.path().join("plain");
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        symlink("real", &link).unwrap();
        fs::write(&plain, "").unwrap();
        put(&link, "first").unwrap();
        assert_eq!(mode(&real), mode(&plain));
        fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
        put(&link, "second").unwrap();
        assert!(link.is_symlink());
        assert_eq!(
            (fs::read(&real).unwrap(), mode(&real)),
            (b"second".to_vec(), 0o640)
        );
    }

    #[cfg(unix)]
    #[test]
    fn writes_straight_to_a_pipe() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        assert!(
            std::process::Command::new("mkfifo")
                .arg(&pipe)
                .status()
                .unwrap()
                .success()
        );
        check_writable(&pipe).unwrap();
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| fs::read(&pipe).unwrap());
            put(&pipe, "through").unwrap();
            assert_eq!(reader.join().unwrap(), b"through");
        });
        assert!(!pipe.is_file());
    }
}
