//! When checkpoints are written, and whether one belongs to this job.

mod format;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::flight::Flight;
use super::{Job, Plan, State, Totals};
use crate::atomic;

/// Working for this many times as long as a checkpoint takes keeps their cost under 3%.
const WORK_PER_WRITE: f64 = 40.0;
/// A wave that takes less than this is short, and is saved only at its end.
const SHORT_WAVE: Duration = Duration::from_secs(120);
/// A cautious guess, until a checkpoint has been timed.
const SECONDS_PER_BYTE: f64 = 1.0 / 400e6;

/// All that decides a job's results, by the name that an error gives it.
pub type Identity = BTreeMap<String, String>;

pub struct Checkpoints {
    path: PathBuf,
    identity: Identity,
    /// Replaces the interval that follows from the cost.
    interval: Option<Duration>,
    last: Instant,
    /// The size of the last one and the seconds that it took.
    timed: Option<(usize, f64)>,
}

impl Checkpoints {
    pub fn beside(output: &Path, identity: Identity, interval: Option<Duration>) -> Self {
        Self { path: Self::path_beside(output), identity, interval, last: Instant::now(), timed: None }
    }

    pub fn path_beside(output: &Path) -> PathBuf {
        output.with_added_extension("checkpoint")
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Also tells whether an unfinished wave had to be left out, because it does not fit in the plan.
    pub fn load(&self, job: &Job, plan: &Plan) -> Result<(State, bool)> {
        let path = self.path.display();
        format::read(&self.path, &self.identity, job, plan.max_rows)
            .map_err(|error| anyhow::anyhow!("{error:#}; remove it, or leave out --resume, to start again"))
            .with_context(|| format!("cannot resume from {path}"))
    }

    pub fn save(&mut self, job: &Job, state: &State) -> Result<()> {
        self.write(job, state, state.flight.as_ref())
    }

    pub fn remove(&self) {
        // There may be none.
        let _ = fs::remove_file(&self.path);
    }

    /// Writes one if enough work has been done since the last.
    pub(super) fn offer(&mut self, job: &Job, state: &State, flight: Option<&Flight>) -> Result<()> {
        let bytes = Self::bytes(job, flight) as f64;
        let seconds = self.timed.map_or(bytes * SECONDS_PER_BYTE, |(timed_bytes, seconds)| {
            seconds
                + (bytes - timed_bytes as f64).max(0.0) * SECONDS_PER_BYTE.min(seconds / timed_bytes as f64)
        });
        let by_cost = Duration::from_secs_f64(WORK_PER_WRITE * seconds);
        let interval =
            self.interval.unwrap_or(if flight.is_some() { by_cost.max(SHORT_WAVE) } else { by_cost });
        if self.last.elapsed() < interval { Ok(()) } else { self.write(job, state, flight) }
    }

    fn bytes(job: &Job, flight: Option<&Flight>) -> usize {
        let matrices =
            flight.into_iter().flat_map(|flight| flight.stream.matrices().chain(flight.traces.values()));
        let totals = Totals::bytes(job.model) * (1 + usize::from(flight.is_some()));
        totals + matrices.map(|matrix| matrix.rows() * matrix.columns() * size_of::<f32>()).sum::<usize>()
    }

    fn write(&mut self, job: &Job, state: &State, flight: Option<&Flight>) -> Result<()> {
        let start = Instant::now();
        let written =
            atomic::replace(&self.path, |out| format::write(out, &self.identity, job, state, flight));
        self.last = Instant::now();
        self.timed = Some((Self::bytes(job, flight), start.elapsed().as_secs_f64()));
        written
    }
}
