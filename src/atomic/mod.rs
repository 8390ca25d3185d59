//! Replaces files so that a crash, a full disk or a second writer never leaves half of one.

mod target;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::xxh3_64;

pub use target::{Standard, folder_of, follow_links, is_device, is_same_file, is_stream};

use target::Target;

const TEMP_PREFIX: &str = ".lim-imatrix-";
const TEMP_SUFFIX: &str = ".tmp";
/// Some network file systems keep locks per machine, so another machine's file must also be this old.
const FOREIGN_TEMP_AGE: Duration = Duration::from_secs(3600);

/// Gives `path` the content that `write` produces, or leaves it as it was.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let attempt = || match Target::of(path)? {
        Target::Stream => write_buffered(&target::open_stream(path)?, write),
        Target::Regular { path, permissions } => {
            let temp = locked_temp_file(folder_of(&path))?;
            if let Some(permissions) = permissions {
                // Not every file system has permissions.
                let _ = temp.as_file().set_permissions(permissions);
            }
            write_buffered(temp.as_file(), write)?;
            temp.as_file().sync_all()?;
            temp.persist(&path).map_err(|failure| failure.error)?;
            // Makes the rename durable where folders can be synced. The file is whole either way.
            let _ = File::open(folder_of(&path)).and_then(|folder| folder.sync_all());
            Ok(())
        }
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// Fails now if [`replace`] could not start later. Leaves an existing file untouched.
pub fn check_writable(path: &Path) -> Result<()> {
    let attempt = || match Target::of(path)? {
        // Opening a named pipe would block, and closing it would end its reader.
        Target::Stream => anyhow::Ok(()),
        // One byte finds a disk that is already full.
        Target::Regular { path, .. } => Ok(locked_temp_file(folder_of(&path))?
            .as_file()
            .write_all(&[0])?),
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

fn write_buffered(file: &File, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 18, file);
    write(&mut out)?;
    Ok(out.flush()?)
}

/// The lock tells other processes that the file is in use, and ends with this one however it dies.
fn locked_temp_file(folder: &Path) -> Result<NamedTempFile> {
    let prefix = prefix_of_this_machine();
    remove_abandoned(folder, &prefix);
    for _ in 0..16 {
        let temp = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(TEMP_SUFFIX)
            .rand_bytes(10)
            .make_in(folder, |path| File::create_new(path))?;
        // Where locks fail, they also fail for whoever would remove the file.
        let _ = temp.as_file().lock();
        // Until it was locked, it looked abandoned.
        if temp.path().exists() {
            return Ok(temp);
        }
    }
    bail!("temporary files in {} keep vanishing", folder.display())
}

fn prefix_of_this_machine() -> String {
    let host = fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
    format!("{TEMP_PREFIX}{:08x}-", xxh3_64(&host) as u32)
}

/// Tidying up must not fail a write, so errors are ignored.
fn remove_abandoned(folder: &Path, own_prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        let is_old = |status: &fs::Metadata| {
            status
                .modified()
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > FOREIGN_TEMP_AGE))
        };
        if name.starts_with(TEMP_PREFIX)
            && name.ends_with(TEMP_SUFFIX)
            && let Ok(status) = entry.metadata()
            && status.is_file()
            && (name.starts_with(own_prefix) || is_old(&status))
            && let Ok(file) = File::open(entry.path())
            && file.try_lock_shared().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;
    use std::time::SystemTime;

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
    fn removes_abandoned_files_but_not_live_ones() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let [own, foreign, foreign_old] = [
            &prefix_of_this_machine(),
            ".lim-imatrix-a",
            ".lim-imatrix-b",
        ]
        .map(|prefix| folder.path().join(format!("{prefix}x.tmp")));
        replace(&path, |out| {
            File::create(&own)?;
            File::create(&foreign)?;
            File::create(&foreign_old)?.set_modified(SystemTime::now() - 2 * FOREIGN_TEMP_AGE)?;
            put(&path, "inner")?;
            Ok(out.write_all(b"outer")?)
        })
        .unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"outer");
        assert_eq!(
            [own.exists(), foreign.exists(), foreign_old.exists()],
            [false, true, false]
        );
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
        let [link, real, plain] = ["link", "real", "plain"].map(|name| folder.path().join(name));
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
