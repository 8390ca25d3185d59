//! The state of a job between any two layers.

use std::collections::HashMap;

use super::traces::Traces;
use super::{Job, ProbeResult, Totals};
use crate::model::{Damage, Stream};

pub struct State {
    /// Of the finished waves.
    pub totals: Totals,
    /// Of the finished probes, in order.
    pub probes: Vec<ProbeResult>,
    /// The probes' sequences that gave NaN or infinity, for [`super::ProbeSet::without`].
    pub(super) skipped_sequences: Vec<usize>,
    pub(super) flight: Option<Flight>,
}

/// A wave on its way through the layers. It holds chunks until all of those are done, and then probes.
pub(super) struct Flight {
    /// How many chunks, the skipped ones included, or how many probes.
    pub count: usize,
    /// The next to run; after the last comes the head.
    pub layer: usize,
    pub stream: Stream,
    pub traces: Traces,
    /// For chunks, the state's totals with this wave's finished layers added.
    pub totals: Totals,
    /// For probes, by tensor.
    pub damage: HashMap<usize, Damage>,
}

impl State {
    pub fn new(job: &Job) -> Self {
        Self {
            totals: Totals::empty(job.model),
            probes: vec![],
            skipped_sequences: vec![],
            flight: None,
        }
    }

    pub fn is_probing(&self, job: &Job) -> bool {
        self.totals.chunks == job.chunks.len()
    }

    /// The work done on the chunks, in tokens through the whole model.
    pub fn chunk_work_done(&self, job: &Job) -> f64 {
        let finished = job.tokens(0..self.totals.chunks) as f64;
        let Some(flight) = self.flight.as_ref().filter(|_| !self.is_probing(job)) else {
            return finished;
        };
        let share: f64 = (0..flight.layer)
            .map(|layer| job.model.share_of_work(layer))
            .sum();
        finished + share * flight.stream.residual.rows() as f64
    }

    /// The work done on the probes and all of their work, in the same unit.
    pub fn probe_work(&self, job: &Job) -> (f64, f64) {
        let Some(set) = job.probes.map(|set| set.without(&self.skipped_sequences)) else {
            return (0.0, 0.0);
        };
        let (finished, others) = set.own.split_at(self.probes.len());
        let flight = self.flight.as_ref().filter(|_| self.is_probing(job));
        let in_flight = flight.map_or(0.0, |flight| {
            set.tokens_before(&others[..flight.count], flight.layer)
        });
        (set.tokens(finished) + in_flight, set.tokens(&set.own))
    }

    /// The number of chunks or probes in an unfinished wave.
    pub fn wave_len(&self) -> Option<usize> {
        self.flight.as_ref().map(|flight| flight.count)
    }

    /// The next layer of an unfinished wave.
    pub fn layer(&self) -> Option<usize> {
        self.flight.as_ref().map(|flight| flight.layer)
    }
}
