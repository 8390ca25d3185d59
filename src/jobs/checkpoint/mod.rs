//! What the checkpoints of calibrating and probing hold, and how they are written. docs/formats.md has the layout.

pub mod read;
pub mod salvage;

use std::collections::BTreeMap;

use anyhow::Result;
use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::engine::{Snapshot, Wave};
use crate::jobs::probe::coarse::QuantError;
use crate::jobs::probe::set::ProbeResult;
use crate::jobs::state::{ChunkPayload, Findings, ProbePayload, State};
use crate::kernels::Matrix;
use crate::model::Model;
use crate::stats::Totals;

/// The small values of a checkpoint. Stored files have these fields under these names.
#[derive(Serialize, Deserialize)]
pub struct StateHeader {
    /// For each array of sums, a tensor of its slot. Several may be for one slot, and are then equal.
    pub slots: Vec<String>,
    /// Whether signed sums follow each array of sums. Versions 1 to 3 have none.
    #[serde(default)]
    pub has_signed_sums: bool,
    pub totals: Totals,
    /// The fingerprint of the set that the probes are of. Versions 1 and 2 lack it.
    pub probe_set: Option<String>,
    pub probes: Vec<ProbeResult>,
    #[serde(default)]
    pub skipped_sequences: Vec<usize>,
    pub wave: Option<WaveHeader>,
}

#[derive(Serialize, Deserialize)]
pub struct WaveHeader {
    /// The wave's chunks, skipped ones included, or else its probes.
    pub count: usize,
    #[serde(rename = "layer")]
    pub stage: usize,
    pub rows: usize,
    /// For a wave of chunks, its totals.
    pub totals: Option<Totals>,
    /// For a wave of probes, each tensor's error by its name.
    #[serde(rename = "damage")]
    pub quant_errors: BTreeMap<String, QuantError>,
}

/// Counts the finished chunks and probes, and those of an unfinished wave by the share of stages behind it.
pub fn checkpoint_progress(content: &Value) -> f64 {
    let Ok(StateHeader {
        totals,
        probes,
        wave,
        ..
    }) = StateHeader::deserialize(content)
    else {
        return 0.0;
    };
    // Prediction layers come after the head, and are not counted here, so the share must stay below 1.
    let share = |stage: usize| stage as f64 / (stage.max(totals.layers.len()) as f64 + 1.0);
    let in_wave = wave.map_or(0.0, |wave| wave.count as f64 * share(wave.stage));
    totals.chunks as f64 + probes.len() as f64 + in_wave
}

/// Borrows the parts of a [`State`], which a job and its driver hold separately while they run.
pub struct StateSnapshot<'a> {
    pub(in crate::jobs) model: &'a Model,
    pub(in crate::jobs) findings: &'a Findings,
    pub(in crate::jobs) chunk_wave: Option<&'a Wave<ChunkPayload>>,
    pub(in crate::jobs) probe_wave: Option<&'a Wave<ProbePayload>>,
}

impl<'a> StateSnapshot<'a> {
    pub fn of(model: &'a Model, state: &'a State) -> Self {
        Self {
            model,
            findings: &state.findings,
            chunk_wave: state.chunk_wave.as_ref(),
            probe_wave: state.probe_wave.as_ref(),
        }
    }

    fn tensor_name(&self, index: usize) -> String {
        self.model.gguf.tensors()[index].name.clone()
    }

    fn wave_header(&self) -> Option<WaveHeader> {
        if let Some(wave) = self.chunk_wave {
            return Some(WaveHeader {
                count: wave.payload.chunks.len(),
                stage: wave.stage,
                rows: wave.stream.rows(),
                totals: Some(wave.payload.totals.without_squares()),
                quant_errors: BTreeMap::new(),
            });
        }
        let wave = self.probe_wave?;
        let quant_errors = wave
            .payload
            .quant_errors
            .iter()
            .map(|(&tensor, &quant_errors)| (self.tensor_name(tensor), quant_errors));
        Some(WaveHeader {
            count: wave.payload.count,
            stage: wave.stage,
            rows: wave.stream.rows(),
            totals: None,
            quant_errors: quant_errors.collect(),
        })
    }
}

impl Snapshot for StateSnapshot<'_> {
    fn content(&self) -> Result<Value> {
        Ok(serde_json::to_value(StateHeader {
            slots: self
                .model
                .slots
                .iter()
                .map(|slot| self.tensor_name(slot.tensors[0]))
                .collect(),
            has_signed_sums: self.findings.totals.has_signed_sums(),
            totals: self.findings.totals.without_squares(),
            probe_set: self.findings.probe_set.clone(),
            probes: self.findings.probes.clone(),
            skipped_sequences: self.findings.skipped_sequences.clone(),
            wave: self.wave_header(),
        })?)
    }

    /// The finished sums come first, and then the wave's sums, its stream and its traces.
    fn arrays(&self) -> Box<dyn Iterator<Item = &[u8]> + '_> {
        let payload = self.chunk_wave.map(|wave| &wave.payload);
        let all_totals = [&self.findings.totals]
            .into_iter()
            .chain(payload.map(|payload| &payload.totals));
        let squares = all_totals.flat_map(|totals| &totals.squares);
        let sums = squares.flat_map(|squares| {
            let signed_sums = squares.signed_sums.iter().map(|sums| cast_slice(sums));
            [cast_slice(&squares.counts), cast_slice(&squares.sums)]
                .into_iter()
                .chain(signed_sums)
        });

        let stream = self
            .chunk_wave
            .map(|wave| &wave.stream)
            .or(self.probe_wave.map(|wave| &wave.stream));
        let stream = stream
            .into_iter()
            .flat_map(|stream| stream.matrices())
            .flat_map(Matrix::bytes_by_row);
        let traces = payload
            .into_iter()
            .flat_map(|payload| payload.traces.values())
            .flat_map(Matrix::bytes_by_row);
        Box::new(sums.chain(stream).chain(traces))
    }
}
