//! The state of a run between any two stages. A run first calibrates on its chunks, and then probes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::probe::coarse::QuantError;
use super::probe::set::{ProbeResult, ProbeSet};
use super::request::Request;
use crate::engine::Wave;
use crate::model::Sequences;
use crate::stats::{Totals, Traces};

/// The findings, and at most one unfinished wave.
pub struct State {
    pub findings: Findings,
    pub chunk_wave: Option<Wave<ChunkPayload>>,
    pub probe_wave: Option<Wave<ProbePayload>>,
}

/// What the finished waves have found.
pub struct Findings {
    pub totals: Totals,
    /// The fingerprint of the set that the probes are of.
    pub(super) probe_set: Option<String>,
    /// The results so far, in the order of the shard's probes.
    pub probes: Vec<ProbeResult>,
    /// The sequences of the probes that gave NaN or infinity. Each index counts among those that were then left.
    pub(super) skipped_sequences: Vec<usize>,
}

pub struct ChunkPayload {
    /// The chunks that the wave covers, skipped ones included.
    pub chunks: Range<usize>,
    /// The chunk of each sequence.
    pub(super) members: Vec<usize>,
    /// The run's totals, with the wave's finished stages added.
    pub(super) totals: Totals,
    pub(super) traces: Traces,
    /// Whether the wave is a scout: it only looks for further bad chunks, and its sums are thrown away.
    pub(super) is_scout: bool,
}

pub struct ProbePayload {
    /// Probes in the wave, from the first that has no result.
    pub count: usize,
    /// Each probed tensor's error, by its position in the file's list of tensors.
    pub(super) quant_errors: BTreeMap<usize, QuantError>,
    /// The probes' results, once the head has run.
    pub(super) results: Vec<ProbeResult>,
}

impl State {
    pub fn new(request: &Request) -> Self {
        let findings = Findings {
            totals: Totals::empty(request.model, request.signed_sums),
            probe_set: request.probes.map(ProbeSet::fingerprint),
            probes: vec![],
            skipped_sequences: vec![],
        };
        Self {
            findings,
            chunk_wave: None,
            probe_wave: None,
        }
    }

    /// Gives the next stage of the unfinished wave.
    pub fn stage(&self) -> Option<usize> {
        let of_chunks = self.chunk_wave.as_ref().map(|wave| wave.stage);
        of_chunks.or(self.probe_wave.as_ref().map(|wave| wave.stage))
    }

    /// Gives the work done on the chunks and all their work, in tokens through the whole model.
    pub fn chunk_work(&self, request: &Request) -> (f64, f64) {
        let total = request.tokens(0..request.chunks.len()) as f64;
        let left =
            self.findings
                .chunk_work_left(request, request.chunks.len(), self.chunk_wave.as_ref());
        (total - left, total)
    }

    /// Gives the work done on the probes and all their work, in the same unit.
    pub fn probe_work(&self, request: &Request) -> (f64, f64) {
        let Some(all) = request.probes else {
            return (0.0, 0.0);
        };
        let set = all.without(&self.findings.skipped_sequences);
        let total = set.work_of(&set.own);
        let wave = self
            .probe_wave
            .as_ref()
            .map(|wave| (wave.payload.count, wave.stage));
        (
            total - set.work_left(self.findings.probes.len(), wave),
            total,
        )
    }
}

impl Findings {
    pub fn is_probing(&self, request: &Request) -> bool {
        self.totals.chunks == request.chunks.len()
    }

    /// Gives the work that is left on the chunks before `end`.
    pub(super) fn chunk_work_left(
        &self,
        request: &Request,
        end: usize,
        wave: Option<&Wave<ChunkPayload>>,
    ) -> f64 {
        let chunks = self.totals.not_skipped(self.totals.chunks..end);
        let tokens = chunks
            .map(|chunk| request.chunks[chunk].len())
            .sum::<usize>() as f64;
        let Some(wave) = wave else {
            return tokens;
        };
        let rows = wave.stream.rows() as f64;
        let share_done: f64 = request.model.shares_of_work()[..wave.stage].iter().sum();
        if wave.payload.is_scout {
            tokens + (1.0 - share_done) * rows
        } else {
            tokens - share_done * rows
        }
    }
}

impl ChunkPayload {
    /// Starts from the totals before the wave.
    pub(super) fn new(chunks: Range<usize>, totals: Totals) -> Self {
        let members = totals.not_skipped(chunks.clone()).collect();
        Self {
            chunks,
            members,
            totals,
            traces: Traces::new(),
            is_scout: false,
        }
    }

    pub(super) fn sequences(&self, request: &Request) -> Sequences {
        Sequences::new(self.members.iter().map(|&chunk| &request.chunks[chunk]))
    }
}
