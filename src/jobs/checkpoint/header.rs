//! The small values of a checkpoint. Released files have these fields under these names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::jobs::probe::coarse::Damage;
use crate::jobs::probe::set::ProbeResult;
use crate::stats::Totals;

#[derive(Serialize, Deserialize)]
pub struct StateHeader {
    /// Each array of sums is that of the slot with this tensor. Several may be for one slot, and are then equal.
    pub slots: Vec<String>,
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
    /// This counts the chunks, the skipped ones included, or else the probes.
    pub count: usize,
    #[serde(rename = "layer")]
    pub stage: usize,
    pub rows: usize,
    /// Only a wave of chunks has these.
    pub totals: Option<Totals>,
    /// Only a wave of probes has any. The keys are the names of tensors.
    pub damage: BTreeMap<String, Damage>,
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
    let share = |stage: usize| stage as f64 / (stage.max(totals.layers.len()) + 1) as f64;
    let in_wave = wave.map_or(0.0, |wave| wave.count as f64 * share(wave.stage));
    totals.chunks as f64 + probes.len() as f64 + in_wave
}
