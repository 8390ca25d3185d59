//! When checkpoints are written, and whether one belongs to this job.

mod format;
mod stored;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow};

pub use format::Identity;
pub use stored::StoredCheckpoint;

use super::flight::Flight;
use super::{Job, Plan, State, Totals};
use crate::atomic;

/// Working for this many times as long as a checkpoint takes keeps their cost under 3%.
const WORK_PER_WRITE: f64 = 40.0;
/// A wave that takes less than this is short, and is saved only at its end.
const SHORT_WAVE: Duration = Duration::from_secs(120);
/// A cautious guess, until a checkpoint has been timed.
const SECONDS_PER_BYTE: f64 = 1.0 / 400e6;

/// This is stored with the identity, but a difference in it is no reason to refuse: a copy has another time too.
const MODEL_TIME: &str = "time of the model's file";

pub struct Checkpoints {
    output: PathBuf,
    identity: Identity,
    /// The file that this run was resumed from or has last written.
    own: Option<PathBuf>,
    /// Replaces the interval that follows from the cost.
    interval: Option<Duration>,
    last: Instant,
    /// The size of the last one and the seconds that it took.
    timed: Option<(usize, f64)>,
}

impl Checkpoints {
    pub fn beside(output: &Path, identity: Identity, interval: Option<Duration>) -> Self {
        Self {
            output: output.to_owned(),
            identity,
            own: None,
            interval,
            last: Instant::now(),
            timed: None,
        }
    }

    /// The checkpoints beside the output: this job's, and the others.
    pub fn stored(&self) -> (Vec<StoredCheckpoint>, Vec<StoredCheckpoint>) {
        StoredCheckpoint::all_beside(&self.output)
            .into_iter()
            .partition(|stored| stored.is_of(&self.identity))
    }

    /// Loads the checkpoint of this job that got furthest. Fails if there are only those of other jobs.
    pub fn resume(&mut self, job: &Job, plan: &Plan) -> Result<Option<Resumed>> {
        let (own, others) = self.stored();
        let furthest = own
            .into_iter()
            .max_by(|a, b| a.progress.total_cmp(&b.progress));
        let Some(StoredCheckpoint { path, identity, .. }) = furthest.or(others.into_iter().next())
        else {
            return Ok(None);
        };
        let (state, has_lost_wave) = format::read(&path, &self.identity, job, plan.max_rows)
            .map_err(|error| anyhow!("{error:#}; remove it, or leave out --resume, to start again"))
            .with_context(|| format!("cannot resume from {}", path.display()))?;
        self.own = Some(path.clone());
        let stored_time = identity.and_then(|mut identity| identity.remove(MODEL_TIME));
        let is_model_rewritten = stored_time.is_some_and(|time| time != model_time(job));
        Ok(Some(Resumed {
            path,
            state,
            has_lost_wave,
            is_model_rewritten,
        }))
    }

    /// Returns the file's name.
    pub fn save(&mut self, job: &Job, state: &State) -> Result<PathBuf> {
        self.write(job, state, state.flight.as_ref())
    }

    /// Removes the checkpoints of this job, which is finished.
    pub fn remove(&self) {
        for stored in self.stored().0 {
            // One that stays does no harm.
            let _ = fs::remove_file(stored.path);
        }
    }

    /// Writes one if enough work has been done since the last.
    pub(super) fn offer(
        &mut self,
        job: &Job,
        state: &State,
        flight: Option<&Flight>,
    ) -> Result<()> {
        let bytes = Self::bytes(job, flight) as f64;
        let seconds = self
            .timed
            .map_or(bytes * SECONDS_PER_BYTE, |(timed_bytes, seconds)| {
                seconds
                    + (bytes - timed_bytes as f64).max(0.0)
                        * SECONDS_PER_BYTE.min(seconds / timed_bytes as f64)
            });
        let by_cost = Duration::from_secs_f64(WORK_PER_WRITE * seconds);
        let interval = self.interval.unwrap_or(if flight.is_some() {
            by_cost.max(SHORT_WAVE)
        } else {
            by_cost
        });
        if self.last.elapsed() < interval {
            Ok(())
        } else {
            self.write(job, state, flight).map(drop)
        }
    }

    fn bytes(job: &Job, flight: Option<&Flight>) -> usize {
        let matrices = flight
            .into_iter()
            .flat_map(|flight| flight.stream.matrices().chain(flight.traces.values()));
        let totals = Totals::bytes(job.model) * (1 + usize::from(flight.is_some()));
        totals
            + matrices
                .map(|matrix| matrix.rows() * matrix.columns() * size_of::<f32>())
                .sum::<usize>()
    }

    fn write(&mut self, job: &Job, state: &State, flight: Option<&Flight>) -> Result<PathBuf> {
        let start = Instant::now();
        let path = self.path_to_write();
        let mut identity = self.identity.clone();
        identity.insert(MODEL_TIME.into(), model_time(job));
        let written = atomic::replace(&path, |out| {
            format::write(out, &identity, job, state, flight)
        });
        self.last = Instant::now();
        self.timed = Some((Self::bytes(job, flight), start.elapsed().as_secs_f64()));
        written?;
        self.own = Some(path.clone());

        let in_flight = flight.map(|flight| (flight.count, flight.layer));
        let progress = format::progress(&state.totals, &state.probes, in_flight);
        for overtaken in self
            .stored()
            .0
            .iter()
            .filter(|stored| stored.path != path && stored.progress <= progress)
        {
            let _ = fs::remove_file(&overtaken.path);
        }
        Ok(path)
    }

    /// This run's own file, unless another job has taken that name since. Otherwise the first free name.
    fn path_to_write(&self) -> PathBuf {
        if let Some(own) = self
            .own
            .clone()
            .map(StoredCheckpoint::at)
            .filter(|own| own.is_of(&self.identity))
        {
            return own.path;
        }
        let mut names = (1..).map(|number| StoredCheckpoint::path_beside(&self.output, number));
        names
            .find(|path| !path.exists())
            .expect("the numbers do not end")
    }
}

/// The last time that any of the model's files was written to, in nanoseconds.
fn model_time(job: &Job) -> String {
    let latest = job
        .model
        .gguf
        .mappings()
        .filter_map(|mapping| mapping.modified())
        .max();
    latest
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
        .unwrap_or_default()
        .as_nanos()
        .to_string()
}

pub struct Resumed {
    pub path: PathBuf,
    pub state: State,
    /// Whether an unfinished wave had to be left out, because it does not fit in the plan.
    pub has_lost_wave: bool,
    /// Whether the model's file has another time now. Its fingerprint reads only samples, and may miss a change.
    pub is_model_rewritten: bool,
}
