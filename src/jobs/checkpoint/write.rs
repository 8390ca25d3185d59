//! From the state of a run to a checkpoint.

use std::collections::BTreeMap;

use anyhow::Result;
use bytemuck::cast_slice;
use serde_json::Value;

use super::header::{StateHeader, WaveHeader};
use crate::engine::{Snapshot, Wave};
use crate::jobs::state::{ChunkCargo, Findings, ProbeCargo, State};
use crate::kernels::Matrix;
use crate::model::Model;

/// Borrows the parts of a [`State`], which a job and its driver hold separately while they run.
pub struct StateSnapshot<'a> {
    pub(in crate::jobs) model: &'a Model,
    pub(in crate::jobs) findings: &'a Findings,
    pub(in crate::jobs) chunk_wave: Option<&'a Wave<ChunkCargo>>,
    pub(in crate::jobs) probe_wave: Option<&'a Wave<ProbeCargo>>,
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
                count: wave.cargo.chunks.len(),
                stage: wave.stage,
                rows: wave.stream.rows(),
                totals: Some(wave.cargo.totals.without_squares()),
                damage: BTreeMap::new(),
            });
        }
        let wave = self.probe_wave?;
        let damage = wave
            .cargo
            .damage
            .iter()
            .map(|(&tensor, &damage)| (self.tensor_name(tensor), damage));
        Some(WaveHeader {
            count: wave.cargo.count,
            stage: wave.stage,
            rows: wave.stream.rows(),
            totals: None,
            damage: damage.collect(),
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
            totals: self.findings.totals.without_squares(),
            probe_set: self.findings.probe_set.clone(),
            probes: self.findings.probes.clone(),
            skipped_sequences: self.findings.skipped_sequences.clone(),
            wave: self.wave_header(),
        })?)
    }

    /// The finished sums come first, and then the wave's sums, its stream and its traces.
    fn arrays(&self) -> Box<dyn Iterator<Item = &[u8]> + '_> {
        let cargo = self.chunk_wave.map(|wave| &wave.cargo);
        let all_totals = [&self.findings.totals]
            .into_iter()
            .chain(cargo.map(|cargo| &cargo.totals));
        let squares = all_totals.flat_map(|totals| &totals.squares);
        let sums =
            squares.flat_map(|squares| [cast_slice(&squares.counts), cast_slice(&squares.sums)]);

        let stream = self
            .chunk_wave
            .map(|wave| &wave.stream)
            .or(self.probe_wave.map(|wave| &wave.stream));
        let stream = stream
            .into_iter()
            .flat_map(|stream| stream.matrices())
            .flat_map(Matrix::bytes_by_row);
        let traces = cargo
            .into_iter()
            .flat_map(|cargo| cargo.traces.values())
            .flat_map(Matrix::bytes_by_row);
        Box::new(sums.chain(stream).chain(traces))
    }
}
