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
    pub(super) flight: Option<Flight>,
}

/// A wave on its way through the layers. It holds chunks until all of those are done, and then probes.
pub(super) struct Flight {
    /// How many chunks or probes.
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
        Self { totals: Totals::empty(job.model), probes: vec![], flight: None }
    }

    pub(super) fn is_probing(&self, job: &Job) -> bool {
        self.totals.chunks == job.chunks.len()
    }

    /// The work done on an unfinished wave of chunks, in tokens through the whole model.
    pub fn tokens_in_flight(&self, job: &Job) -> f64 {
        let Some(flight) = self.flight.as_ref().filter(|_| !self.is_probing(job)) else { return 0.0 };
        let share: f64 = (0..flight.layer).map(|layer| job.model.share_of_work(layer)).sum();
        share * flight.stream.residual.rows() as f64
    }

    /// The next layer of an unfinished wave.
    pub fn layer(&self) -> Option<usize> {
        self.flight.as_ref().map(|flight| flight.layer)
    }
}
