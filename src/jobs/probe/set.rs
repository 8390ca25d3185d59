//! Which tensors are coarsened together, on which tokens, and what the budget allows.
//!
//! Work is counted in tokens of calibration through the whole model.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::gguf::{name_in_layer, split_layer};
use crate::jobs::shard::Shard;
use crate::model::{Model, Sequences, Stage};
use crate::quant::is_quantizable;
use crate::stats::{Probe, RunningMean};

const SEQUENCE_LEN: usize = 128;
const LEAST_SEQUENCES: usize = 4;
const MOST_SEQUENCES: usize = 8;
/// A quick look may go down to this many, which still give a standard error.
const QUICK_SEQUENCES: usize = 2;
/// This is the default work. With decoding on top, it takes less time than 200 chunks.
const BUDGET_TOKENS: f64 = 150.0 * 512.0;

#[derive(Clone, Debug)]
pub struct ProbeSpec {
    /// These are positions in the file's list of tensors.
    pub tensors: Vec<usize>,
    /// Before this stage, the probe's rows would equal the clean ones, so they are not run.
    pub first_stage: usize,
    pub work_per_row: f64,
}

/// All shards of a job have the same set, but for `own`.
#[derive(Clone)]
pub struct ProbeSet {
    /// These are in the order of their first stages.
    pub probes: Vec<ProbeSpec>,
    /// This shard runs the probes with these indices.
    pub own: Vec<usize>,
    pub sequences: Sequences,
    /// One probe covers at most this many layers.
    pub group_len: usize,
    /// This is the work for one row in each stage.
    pub stage_work: Vec<f64>,
}

/// Checkpoints store these fields under these names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeResult {
    /// Each sequence is one sample.
    pub divergence: RunningMean,
    pub relative_errors: Vec<f64>,
    /// The output matrix has the divergences from rounding its input in blocks of 32 and of 256.
    pub input_rounding: Option<[f64; 2]>,
}

/// For each kind of tensor, the stages that have it, with the positions of its tensors there.
type TensorsByKind<'a> = BTreeMap<&'a str, BTreeMap<usize, Vec<usize>>>;

impl ProbeSet {
    /// `chunks` are those of all shards, and `effort` multiplies the budget.
    pub fn new(model: &Model, chunks: &[Vec<u32>], bos: Option<u32>, effort: f64) -> Result<Self> {
        let len = chunks
            .iter()
            .map(Vec::len)
            .max()
            .unwrap_or(0)
            .min(SEQUENCE_LEN);
        ensure!(len >= 2, "--sensitivity needs chunks of at least 2 tokens");
        let kinds = tensors_by_kind(model);
        let stage_work = stage_work(model);
        let sequences_in_budget = |probes: &[ProbeSpec]| {
            let work_per_row: f64 = probes.iter().map(|probe| probe.work_per_row).sum();
            (BUDGET_TOKENS * effort / (len as f64 * work_per_row)) as usize
        };

        // Layers share a probe until the budget pays for enough sequences.
        let mut group_len = 1;
        let mut probes = group(&kinds, &stage_work, group_len);
        while sequences_in_budget(&probes) < LEAST_SEQUENCES && group_len < model.layers.len() {
            group_len += 1;
            probes = group(&kinds, &stage_work, group_len);
        }
        let least = if effort < 1.0 {
            QUICK_SEQUENCES
        } else {
            LEAST_SEQUENCES
        };
        let most = ((MOST_SEQUENCES as f64 * effort) as usize).max(LEAST_SEQUENCES);
        let count = sequences_in_budget(&probes).clamp(least, most);
        Ok(Self {
            own: (0..probes.len()).collect(),
            probes,
            sequences: spread_sequences(chunks, len, count, bos),
            group_len,
            stage_work,
        })
    }

    /// Deals the probes out to the shards in turn, and keeps this one's.
    pub fn for_shard(mut self, shard: &Shard) -> Self {
        self.own
            .retain(|index| index % shard.count == shard.number - 1);
        self
    }

    /// Takes out one sequence after another. Each index counts among the sequences that are then left.
    pub fn without(&self, skipped: &[usize]) -> Self {
        let mut kept = self.sequences.ranges.clone();
        for &index in skipped {
            kept.remove(index);
        }
        let sequences = Sequences::new(kept.into_iter().map(|rows| &self.sequences.tokens[rows]));
        Self {
            sequences,
            ..self.clone()
        }
    }

    /// Counts the rows of one probe.
    pub fn rows(&self) -> usize {
        self.sequences.rows()
    }

    /// Gives the work of the probes with these indices.
    pub fn work_of(&self, indices: &[usize]) -> f64 {
        indices
            .iter()
            .map(|&index| self.probes[index].work_per_row)
            .sum::<f64>()
            * self.rows() as f64
    }

    /// Gives this shard's work after `finished` probes. An unfinished `wave` has its count and its next stage.
    pub fn work_left(&self, finished: usize, wave: Option<(usize, usize)>) -> f64 {
        let left = &self.own[finished..];
        let (count, stage) = wave.unwrap_or_default();
        let done_per_row = |&index: &usize| -> f64 {
            self.stage_work[..stage]
                .iter()
                .skip(self.probes[index].first_stage)
                .sum()
        };
        self.work_of(left)
            - left[..count].iter().map(done_per_row).sum::<f64>() * self.rows() as f64
    }

    /// Lists the probes of all shards as a report holds them, with the `results` of this shard's first ones.
    pub fn records(&self, model: &Model, results: &[ProbeResult]) -> Vec<Probe> {
        let mut records = vec![];
        for probe in &self.probes {
            let names = probe
                .tensors
                .iter()
                .map(|&index| model.gguf.tensors()[index].name.clone());
            records.push(Probe {
                tensors: names.collect(),
                ..Probe::default()
            });
        }
        for (&index, result) in self.own.iter().zip(results) {
            let record = &mut records[index];
            record.divergence = result.divergence.estimate();
            record.input_rounding = result.input_rounding;
            record.relative_errors.clone_from(&result.relative_errors);
        }
        records
    }
}

/// Takes up to `count` windows of `len` tokens, evenly spread over the text. Each starts with `bos`, if any.
fn spread_sequences(chunks: &[Vec<u32>], len: usize, count: usize, bos: Option<u32>) -> Sequences {
    let windows: Vec<_> = chunks
        .iter()
        .flat_map(|chunk| chunk.chunks_exact(len))
        .collect();
    let count = count.min(windows.len());
    Sequences::new((0..count).map(|index| {
        let mut tokens = windows[(2 * index + 1) * windows.len() / (2 * count)].to_vec();
        tokens[0] = bos.unwrap_or(tokens[0]);
        tokens
    }))
}

fn tensors_by_kind(model: &Model) -> TensorsByKind<'_> {
    let mut kinds = TensorsByKind::new();
    for (index, tensor) in model.used_tensors() {
        if !is_quantizable(&tensor.name, &tensor.shape) {
            continue;
        }
        let (stage, mut kind) = match split_layer(&tensor.name) {
            Some(parts) => parts,
            None if tensor.name == "output.weight" => (model.head_stage(), tensor.name.as_str()),
            None => (0, tensor.name.as_str()),
        };
        // In ik_llama.cpp's layout the joint tensor is not multiplied, so it shares the probe of its value half.
        if kind == "attn_kv_b.weight"
            && model
                .gguf
                .tensor(&name_in_layer(stage, "attn_v_b.weight"))
                .is_some()
        {
            kind = "attn_v_b.weight";
        }
        kinds
            .entry(kind)
            .or_default()
            .entry(stage)
            .or_default()
            .push(index);
    }
    kinds
}

fn stage_work(model: &Model) -> Vec<f64> {
    let token_work = model.work();
    let multiply_adds = model.stages().map(|stage| match stage {
        Stage::Layer(layer) => layer.work(SEQUENCE_LEN),
        Stage::Head(head) => head.work(),
        Stage::Prediction(_) => 0.0,
    });
    multiply_adds.map(|work| work / token_work).collect()
}

/// The first and last layer of a kind stay alone, because they are often far more sensitive than the rest.
fn group(kinds: &TensorsByKind, stage_work: &[f64], group_len: usize) -> Vec<ProbeSpec> {
    let mut probes = vec![];
    for by_stage in kinds.values() {
        let stages: Vec<usize> = by_stage.keys().copied().collect();
        let (first, rest) = stages.split_at(1);
        let (middle, last) = rest.split_at(rest.len().saturating_sub(1));
        for stages in [first]
            .into_iter()
            .chain(middle.chunks(group_len))
            .chain(last.chunks(1))
        {
            probes.push(ProbeSpec {
                tensors: stages
                    .iter()
                    .flat_map(|stage| &by_stage[stage])
                    .copied()
                    .collect(),
                first_stage: stages[0],
                work_per_row: stage_work[stages[0]..].iter().sum(),
            });
        }
    }
    probes.sort_by_key(|probe| probe.first_stage);
    probes
}
