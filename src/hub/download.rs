//! Brings one file into the cache, going on from whatever part of it is already there.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail};
use backon::BackoffBuilder;
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::cache::{Cache, create_folder_of};
use super::client::{Client, Transient, pauses};
use super::listing::RemoteFile;
use super::{Event, OnEvent};
use crate::{atomic, system};

/// The most retries in a row that receive no new bytes.
const RETRIES: usize = 4;
const BUFFER_BYTES: usize = 1 << 18;

pub fn fetch(
    client: &Client,
    cache: &Cache,
    commit: &str,
    file: &RemoteFile,
    progress: OnEvent,
) -> Result<PathBuf> {
    let is_whole = |path: &Path| path.metadata().is_ok_and(|it| it.len() == file.size);
    let path = cache.snapshot_file(commit, &file.name);
    let blob = cache.blob(file.id());
    if is_whole(&path) {
        return Ok(path);
    }
    let name = &file.name;
    let waiting = format!("waiting for another process that is downloading {name}");
    let lock = cache.lock(file.id(), || progress(Event::Note(&waiting)));
    // Whoever held the lock may have finished the file.
    if is_whole(&path) {
        return Ok(path);
    }
    if !is_whole(&blob) {
        // The checksum covers only what this run writes, so without a lock it needs its own file.
        let private = match lock {
            Some(_) => None,
            None => Some(private_file_beside(&blob)?),
        };
        let shared = blob.with_extension("incomplete");
        let part = private.as_deref().map_or(shared, Path::to_owned);
        let mut partial = PartialFile::open(part, file, progress)?;
        let resumed = partial.len > 0;
        partial.complete(client, commit, progress)?;
        if resumed && !partial.is_intact() {
            let note = format!("the earlier part of {name} is damaged; starting over");
            progress(Event::Note(&note));
            partial.clear()?;
            partial.complete(client, commit, progress)?;
        }
        if !partial.is_intact() {
            partial.clear()?;
            bail!("what the server sent does not match the file's SHA-256");
        }
        partial.rename(&blob)?;
    }
    cache.link(file.id(), commit, name)?;
    Ok(path)
}

/// Makes an empty file that is removed when the result is dropped.
fn private_file_beside(blob: &Path) -> Result<TempPath> {
    create_folder_of(blob)?;
    // `make_in` keeps the usual permissions, which a shared cache needs; `tempfile` would not.
    let file = tempfile::Builder::new()
        .suffix(".incomplete")
        .make_in(atomic::folder_of(blob), |path| File::create_new(path))
        .with_context(|| format!("cannot write {}", blob.display()))?;
    Ok(file.into_temp_path())
}

/// The start of a file on disk, with its hash so far.
struct PartialFile<'a> {
    remote: &'a RemoteFile,
    path: PathBuf,
    file: File,
    len: u64,
    hash: Sha256,
}

impl<'a> PartialFile<'a> {
    fn open(path: PathBuf, remote: &'a RemoteFile, progress: OnEvent) -> Result<Self> {
        create_folder_of(&path)?;
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        let mut partial = Self {
            remote,
            path,
            file,
            len: 0,
            hash: Sha256::new(),
        };
        // Without a checksum, an old part cannot be trusted.
        if remote.sha256().is_none() || partial.file.metadata()?.len() > remote.size {
            partial.clear()?;
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match partial.file.read(&mut buffer) {
                Ok(0) => return Ok(partial),
                Ok(len) => partial.count(&buffer[..len], progress),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    return Err(error).context(format!("cannot read {}", partial.path.display()));
                }
            }
        }
    }

    fn count(&mut self, bytes: &[u8], progress: OnEvent) {
        self.hash.update(bytes);
        self.len += bytes.len() as u64;
        progress(Event::Bytes {
            file: &self.remote.name,
            done: self.len,
            total: self.remote.size,
        });
    }

    fn clear(&mut self) -> Result<()> {
        self.len = 0;
        self.hash = Sha256::new();
        let cleared = self.file.set_len(0).and_then(|()| self.file.rewind());
        cleared.with_context(|| self.write_failure())
    }

    fn complete(&mut self, client: &Client, commit: &str, progress: OnEvent) -> Result<()> {
        let schedule = pauses(client.settings.pause, RETRIES);
        let mut backoff = schedule.build();
        let mut furthest = self.len;
        while self.len < self.remote.size {
            let Err(failure) = self.receive(client, commit, progress) else {
                continue;
            };
            let failure = failure.downcast::<Transient>()?;
            // A long download may break any number of times, so progress resets the retries.
            if self.len > furthest {
                furthest = self.len;
                backoff = schedule.build();
            }
            let Some(pause) = backoff.next() else {
                bail!("{failure}; the same command goes on from what is in the cache");
            };
            let note = format!("{}: {failure}; trying again", self.remote.name);
            progress(Event::Note(&note));
            failure.wait_as_requested(progress);
            thread::sleep(pause);
        }
        Ok(())
    }

    fn receive(&mut self, client: &Client, commit: &str, progress: OnEvent) -> Result<()> {
        let (piece, body) = client.open(commit, self.remote, self.len)?;
        // A server that ignores ranges sends the file from its start.
        if piece.start != self.len {
            self.clear()?;
        }
        let mut body = body.take(piece.end - self.len);
        let mut buffer = vec![0; BUFFER_BYTES];
        while self.len < piece.end {
            let bytes = match body.read(&mut buffer) {
                Ok(0) => bail!(Transient::new("the download ended early")),
                Ok(len) => &buffer[..len],
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => bail!(Transient::new(format!("the download broke off ({error})"))),
            };
            self.file
                .write_all(bytes)
                .with_context(|| self.write_failure())?;
            self.count(bytes, progress);
        }
        Ok(())
    }

    fn is_intact(&self) -> bool {
        let Some(expected) = self.remote.sha256() else {
            return true;
        };
        let digest = self.hash.clone().finalize();
        let found: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        expected.eq_ignore_ascii_case(&found)
    }

    fn rename(self, blob: &Path) -> Result<()> {
        self.file.sync_all().with_context(|| self.write_failure())?;
        system::rename(&self.path, blob).with_context(|| self.write_failure())
    }

    fn write_failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}
