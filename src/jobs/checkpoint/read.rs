//! From a checkpoint to the state of a run. Nothing in the file is trusted to fit the request.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{StateHeader, WaveHeader};
use crate::engine::{ArrayReader, DAMAGED, Plan, Wave};
use crate::jobs::probe::rows::ProbeRows;
use crate::jobs::probe::set::ProbeSet;
use crate::jobs::request::Request;
use crate::jobs::state::{ChunkPayload, Findings, ProbePayload, State};
use crate::kernels::Workspace;
use crate::model::Model;
use crate::stats::{Totals, traced_sites};

/// No run counts this many rows, and sums of smaller counts cannot overflow.
const MOST_ROWS: u64 = 1 << 50;

pub struct Restored {
    pub state: State,
    /// Whether an unfinished wave was left out, because it would have more than the rows that fit.
    pub has_lost_wave: bool,
    /// Whether probes were left out, because they were of other tensors or tokens than this run's.
    pub has_lost_probes: bool,
}

struct StateReader<'a> {
    request: &'a Request<'a>,
    workspace: &'a Workspace,
    arrays: ArrayReader,
    /// The model's slot for each stored array of sums.
    slots: Vec<usize>,
    has_signed_sums: bool,
    plan: &'a Plan,
}

pub fn restore(
    content: Value,
    arrays: ArrayReader,
    request: &Request,
    workspace: &Workspace,
    plan: &Plan,
) -> Result<Restored> {
    let mut header: StateHeader = serde_json::from_value(content).context(DAMAGED)?;
    let probe_set = request.probes.map(ProbeSet::fingerprint);
    let mut has_lost_probes = false;
    if header.probe_set != probe_set {
        let probe_wave = header.wave.take_if(|wave| wave.totals.is_none());
        has_lost_probes = probe_wave.is_some() || !header.probes.is_empty();
        header.probes.clear();
        header.skipped_sequences.clear();
    }
    ensure!(
        fits_chunks(&header, request) && fits_probes(&header, request),
        DAMAGED
    );
    let slots = slots_named(&header.slots, request.model).context(DAMAGED)?;
    let mut reader = StateReader {
        request,
        workspace,
        arrays,
        slots,
        has_signed_sums: header.has_signed_sums,
        plan,
    };
    let findings = Findings {
        totals: reader.totals(header.totals)?,
        probe_set,
        probes: header.probes,
        skipped_sequences: header.skipped_sequences,
    };

    let mut state = State {
        findings,
        chunk_wave: None,
        probe_wave: None,
    };
    let has_wave = header.wave.is_some();
    if let Some(wave) = header.wave {
        ensure!(
            wave.count > 0 && wave.stage < request.model.stage_count(),
            DAMAGED
        );
        if state.findings.is_probing(request) {
            state.probe_wave = reader.probe_wave(wave, &state.findings)?;
        } else {
            state.chunk_wave = reader.chunk_wave(wave, &state.findings.totals)?;
        }
    }
    let has_lost_wave = has_wave && state.stage().is_none();
    ensure!(
        has_lost_wave || has_lost_probes || reader.arrays.bytes_left() == 0,
        DAMAGED
    );
    Ok(Restored {
        state,
        has_lost_wave,
        has_lost_probes,
    })
}

fn fits_chunks(header: &StateHeader, request: &Request) -> bool {
    let chunks = request.chunks.len();
    header.totals.chunks <= chunks && header.totals.skipped.iter().all(|&chunk| chunk < chunks)
}

fn fits_probes(header: &StateHeader, request: &Request) -> bool {
    let Some(set) = request.probes else {
        return header.probes.is_empty() && header.skipped_sequences.is_empty();
    };
    let mut sequences_left = set.sequences.ranges.len();
    for &index in &header.skipped_sequences {
        if index >= sequences_left || sequences_left == 1 {
            return false;
        }
        sequences_left -= 1;
    }
    let mut pairs = header.probes.iter().zip(&set.own);
    header.probes.len() <= set.own.len()
        && pairs
            .all(|(result, &index)| result.relative_errors.len() == set.probes[index].tensors.len())
}

/// Finds the slot of each named tensor. Every slot must be among them.
pub(super) fn slots_named(names: &[String], model: &Model) -> Option<Vec<usize>> {
    let slot_of = |name: &String| {
        let tensor = model.gguf.index_of(name)?;
        model
            .slots
            .iter()
            .position(|slot| slot.tensors.contains(&tensor))
    };
    let slots: Vec<_> = names.iter().map(slot_of).collect::<Option<_>>()?;
    (0..model.slots.len())
        .all(|slot| slots.contains(&slot))
        .then_some(slots)
}

/// Gives the `small` totals of the header their arrays, which are for these `slots` in turn.
pub(super) fn read_totals(
    small: Totals,
    model: &Model,
    slots: &[usize],
    has_signed_sums: bool,
    arrays: &mut ArrayReader,
) -> Result<Totals> {
    ensure!(small.layers.len() == model.layers.len(), DAMAGED);
    let mut totals = Totals {
        squares: Totals::empty(model, has_signed_sums).squares,
        ..small
    };
    for &slot in slots {
        let squares = &mut totals.squares[slot];
        arrays.fill(&mut squares.counts)?;
        arrays.fill(Arc::make_mut(&mut squares.sums).as_mut_slice())?;
        if let Some(sums) = &mut squares.signed_sums {
            arrays.fill(Arc::make_mut(sums).as_mut_slice())?;
        }
        ensure!(
            squares.counts.iter().all(|&count| count < MOST_ROWS),
            DAMAGED
        );
    }
    Ok(totals)
}

impl StateReader<'_> {
    fn totals(&mut self, small: Totals) -> Result<Totals> {
        let mut totals = read_totals(
            small,
            self.request.model,
            &self.slots,
            self.has_signed_sums,
            &mut self.arrays,
        )?;
        for squares in &mut totals.squares {
            // The plan has no memory for sums that the output cannot hold.
            squares.signed_sums.take_if(|_| !self.request.signed_sums);
        }
        Ok(totals)
    }

    /// Gives `None` for a wave that does not fit in memory.
    fn chunk_wave(
        &mut self,
        header: WaveHeader,
        finished: &Totals,
    ) -> Result<Option<Wave<ChunkPayload>>> {
        let request = self.request;
        let WaveHeader {
            count,
            stage,
            rows,
            totals,
            ..
        } = header;
        let totals = totals.context(DAMAGED)?;
        ensure!(
            count <= request.chunks.len() - finished.chunks && totals.skipped == finished.skipped,
            DAMAGED
        );
        let mut payload = ChunkPayload::new(finished.chunks..finished.chunks + count, totals);
        let sequences = payload.sequences(request);
        ensure!(rows > 0 && rows == sequences.rows(), DAMAGED);
        if rows > self.plan.max_rows {
            return Ok(None);
        }

        payload.totals = self.totals(payload.totals)?;
        let stream = self
            .arrays
            .stream(self.request.model, self.workspace, rows)?;
        if request.input_cosines && (1..=request.model.head_stage()).contains(&stage) {
            for (site, width) in traced_sites(request.model, stage - 1) {
                payload
                    .traces
                    .insert(site, self.arrays.matrix(self.workspace, rows, width)?);
            }
        }
        Ok(Some(Wave {
            stage,
            sequences,
            stream,
            payload,
        }))
    }

    /// Gives `None` for a wave that would not fit in memory once all its probes have begun.
    fn probe_wave(
        &mut self,
        header: WaveHeader,
        findings: &Findings,
    ) -> Result<Option<Wave<ProbePayload>>> {
        let model = self.request.model;
        let WaveHeader {
            count,
            stage,
            rows,
            totals,
            quant_errors: named_errors,
        } = header;
        let set = self
            .request
            .probes
            .context(DAMAGED)?
            .without(&findings.skipped_sequences);
        ensure!(
            totals.is_none() && count <= set.own.len() - findings.probes.len(),
            DAMAGED
        );
        ensure!(stage <= model.head_stage(), DAMAGED);
        let layout = ProbeRows::new(&set, findings.probes.len(), count);
        // The rows of this stage's probes may have been added already.
        ensure!(
            rows == layout.rows_in(stage.saturating_sub(1)) || rows == layout.rows_in(stage),
            DAMAGED
        );
        if layout.rows_in(model.head_stage()) > self.plan.max_rows {
            return Ok(None);
        }

        let mut quant_errors = BTreeMap::new();
        for (name, error) in named_errors {
            quant_errors.insert(model.gguf.index_of(&name).context(DAMAGED)?, error);
        }
        let payload = ProbePayload {
            count,
            quant_errors,
            results: vec![],
        };
        Ok(Some(Wave {
            stage,
            sequences: layout.sequences(rows),
            stream: self
                .arrays
                .stream(self.request.model, self.workspace, rows)?,
            payload,
        }))
    }
}
