//! When a job's checkpoints are written, which of them it resumes from, and when they are removed.
//!
//! A run never replaces the checkpoint of another run, so several can lie beside one output:
//! `OUTPUT.checkpoint`, then `OUTPUT.checkpoint.2` and so on.

mod container;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use self::container::CheckpointHeader;
pub use self::container::{
    ArrayReader, DAMAGED, Identity, Snapshot, UNSET, open as open_checkpoint,
};
use crate::atomic::{self, folder_of};
use crate::gguf::Gguf;

/// Working for this many times as long as a checkpoint takes keeps their cost under 3%.
const WORK_PER_WRITE: f64 = 40.0;
/// A wave that takes less than this is short, and is saved only at its end.
const SHORT_WAVE: Duration = Duration::from_secs(120);
/// A cautious guess of the disk's speed, until a checkpoint has been timed.
const SECONDS_PER_BYTE: f64 = 1.0 / 400e6;
/// A key stored with the identity. A difference only draws a warning, since a copy has another time too.
const MODEL_TIME: &str = "time of the model's file";

pub struct Checkpoints {
    output: PathBuf,
    identity: Identity,
    model_time: String,
    /// A measure of a snapshot's content that rises as the job goes on.
    progress_of: fn(&Value) -> f64,
    /// The user's interval, in place of one that follows from the cost of a write.
    interval: Option<Duration>,
    /// The file that this run was resumed from, or has last written.
    own: Option<PathBuf>,
    last_write: Instant,
    timed: Option<TimedWrite>,
}

#[derive(Clone, Copy)]
struct TimedWrite {
    bytes: f64,
    seconds: f64,
}

/// What a job has read from a checkpoint.
pub struct OpenedCheckpoint<T> {
    pub path: PathBuf,
    pub content: T,
    /// Whether the model's file has another time now. Its fingerprint reads only samples, and may miss a change.
    pub is_model_rewritten: bool,
}

impl Checkpoints {
    pub fn beside(
        output: &Path,
        identity: Identity,
        model: &Gguf,
        progress_of: fn(&Value) -> f64,
        interval: Option<Duration>,
    ) -> Self {
        let latest = model
            .mappings()
            .filter_map(|mapping| mapping.modified())
            .max();
        let since_epoch = latest.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self {
            output: output.to_owned(),
            identity,
            model_time: since_epoch.unwrap_or_default().as_nanos().to_string(),
            progress_of,
            interval,
            own: None,
            last_write: Instant::now(),
            timed: None,
        }
    }

    /// Lists the checkpoints beside the output: this job's, and the others.
    pub fn stored(&self) -> (Vec<StoredCheckpoint>, Vec<StoredCheckpoint>) {
        StoredCheckpoint::all_beside(&self.output)
            .into_iter()
            .partition(|stored| stored.is_of(&self.identity))
    }

    /// Has the job `read` its checkpoint that got furthest. Fails if there are only those of other jobs.
    pub fn resume<T>(
        &mut self,
        read: impl FnOnce(Value, ArrayReader) -> Result<T>,
    ) -> Result<Option<OpenedCheckpoint<T>>> {
        let (own, others) = self.stored();
        let furthest = own
            .into_iter()
            .max_by(|a, b| self.progress(a).total_cmp(&self.progress(b)));
        let Some(StoredCheckpoint { path, .. }) = furthest.or(others.into_iter().next()) else {
            return Ok(None);
        };
        let opened = self
            .open(&path, read)
            .map_err(|error| anyhow!("{error:#}; it stays whole, and without --resume this run starts again beside it"))
            .with_context(|| format!("cannot resume from {}", path.display()))?;
        self.own = Some(path);
        Ok(Some(opened))
    }

    fn open<T>(
        &self,
        path: &Path,
        read: impl FnOnce(Value, ArrayReader) -> Result<T>,
    ) -> Result<OpenedCheckpoint<T>> {
        let (header, arrays) = container::open(path)?;
        for (name, ours) in &self.identity {
            let theirs = header.setting(name);
            ensure!(
                ours == theirs,
                "it was made with a different {name} ({theirs:?}, not {ours:?})"
            );
        }
        Ok(OpenedCheckpoint {
            path: path.to_owned(),
            content: read(header.content, arrays)?,
            is_model_rewritten: header
                .identity
                .get(MODEL_TIME)
                .is_some_and(|time| *time != self.model_time),
        })
    }

    /// Writes one now, and returns its name.
    pub fn save(&mut self, snapshot: &dyn Snapshot) -> Result<PathBuf> {
        let start = Instant::now();
        let path = self.path_to_write();
        atomic::remove_leftovers(&path);
        let mut header = CheckpointHeader {
            identity: self.identity.clone(),
            content: snapshot.content()?,
        };
        header
            .identity
            .insert(MODEL_TIME.into(), self.model_time.clone());
        let written = atomic::replace(&path, |out| {
            container::write(out, &header, snapshot.arrays())
        });
        // A write that has failed is not tried again any sooner than one that has worked.
        self.last_write = Instant::now();
        self.timed = Some(TimedWrite {
            bytes: bytes_of(snapshot),
            seconds: start.elapsed().as_secs_f64(),
        });
        written?;
        self.own = Some(path.clone());

        let progress = (self.progress_of)(&header.content);
        // An earlier one that stays does no harm, since the furthest is resumed.
        let _ =
            self.remove_where(|stored| stored.path != path && self.progress(stored) <= progress);
        Ok(path)
    }

    /// Removes the checkpoints of this job, and what a killed run has left of one.
    pub fn remove(&self) -> Result<()> {
        for number in 1..=StoredCheckpoint::all_beside(&self.output).len() + 1 {
            atomic::remove_leftovers(&StoredCheckpoint::path_beside(&self.output, number));
        }
        self.remove_where(|_| true)
    }

    /// Writes one if enough work has been done since the last.
    pub(super) fn offer(&mut self, snapshot: &dyn Snapshot, is_in_wave: bool) -> Result<()> {
        let elapsed = self.last_write.elapsed();
        let is_due = match self.interval {
            Some(interval) => elapsed >= interval,
            None if is_in_wave && elapsed < SHORT_WAVE => false,
            None => {
                elapsed.as_secs_f64() >= WORK_PER_WRITE * self.seconds_to_write(bytes_of(snapshot))
            }
        };
        if is_due {
            self.save(snapshot)?;
        }
        Ok(())
    }

    /// Much of the time of a small write is latency, so further bytes cost at most the cautious guess.
    fn seconds_to_write(&self, bytes: f64) -> f64 {
        let Some(timed) = self.timed else {
            return bytes * SECONDS_PER_BYTE;
        };
        let further_bytes = (bytes - timed.bytes).max(0.0);
        timed.seconds + further_bytes * SECONDS_PER_BYTE.min(timed.seconds / timed.bytes)
    }

    fn progress(&self, stored: &StoredCheckpoint) -> f64 {
        stored
            .header
            .as_ref()
            .map_or(0.0, |header| (self.progress_of)(&header.content))
    }

    fn remove_where(&self, is_outdated: impl Fn(&StoredCheckpoint) -> bool) -> Result<()> {
        let (own, _) = self.stored();
        for StoredCheckpoint { path, .. } in own.into_iter().filter(is_outdated) {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }

    /// The run's own file or, if another job has taken that name since, the first free name.
    fn path_to_write(&self) -> PathBuf {
        if let Some(own) = &self.own
            && StoredCheckpoint::at(own.clone()).is_of(&self.identity)
        {
            return own.clone();
        }
        let mut names = (1..).map(|number| StoredCheckpoint::path_beside(&self.output, number));
        names
            .find(|path| !path.exists())
            .expect("the numbers do not end")
    }
}

fn bytes_of(snapshot: &dyn Snapshot) -> f64 {
    snapshot.arrays().map(<[u8]>::len).sum::<usize>() as f64
}

pub struct StoredCheckpoint {
    pub path: PathBuf,
    /// `None` if it cannot be read.
    header: Option<CheckpointHeader>,
}

impl StoredCheckpoint {
    /// Names the checkpoint with this number, which counts from 1.
    pub fn path_beside(output: &Path, number: usize) -> PathBuf {
        match number {
            1 => output.with_added_extension("checkpoint"),
            _ => output.with_added_extension(format!("checkpoint.{number}")),
        }
    }

    /// Lists them in the order of their numbers.
    pub fn all_beside(output: &Path) -> Vec<Self> {
        let files = fs::read_dir(folder_of(output))
            .into_iter()
            .flatten()
            .flatten();
        let mut numbers: BTreeSet<usize> = files
            .filter_map(|file| file.path().extension()?.to_str()?.parse().ok())
            .collect();
        numbers.insert(1);
        let paths = numbers
            .into_iter()
            .map(|number| Self::path_beside(output, number));
        paths.filter(|path| path.exists()).map(Self::at).collect()
    }

    /// Lists those of all jobs in a folder.
    pub fn all_in(folder: &Path) -> Vec<Self> {
        let files = fs::read_dir(folder).into_iter().flatten().flatten();
        let named = files.filter(|file| file.file_name().to_string_lossy().contains(".checkpoint"));
        named.map(|file| Self::at(file.path())).collect()
    }

    fn at(path: PathBuf) -> Self {
        Self {
            header: container::peek(&path),
            path,
        }
    }

    /// Whether a file that starts with these bytes is a checkpoint.
    pub fn is_start_of_one(start: &[u8]) -> bool {
        start.starts_with(container::MAGIC)
    }

    /// Whether it agrees with everything that `identity` names.
    pub fn is_of(&self, identity: &Identity) -> bool {
        let Some(header) = &self.header else {
            return false;
        };
        identity
            .iter()
            .all(|(name, value)| header.setting(name) == value)
    }
}
