//! Which tensors are probed, and on how many tokens.
//!
//! Every tensor has a probe of its own, since a few cost many times as much as their neighbours, and nothing
//! cheaper tells which. So the more tensors a model has, the fewer tokens each gets. Work is counted in tokens
//! of calibration through the whole model.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::engine::{Needs, Plan, even_share};
use crate::gguf::{name_in_layer, split_layer};
use crate::imatrix::chunks_fingerprint;
use crate::jobs::shard::Shard;
use crate::model::{Model, Sequences, Stage};
use crate::quant::is_quantizable;
use crate::stats::{Probe, RunningMean};
use crate::text::{Candidate, Corpus};

/// The most and the fewest tokens that a sequence is cut to. In a shorter one, attention has too little to do.
const LONGEST: usize = 128;
const SHORTEST: usize = 32;
/// Sequences get shorter rather than fewer than this, because texts differ more than the places in one.
const SEQUENCES: usize = 8;
/// The fewest, for a quick look.
const LEAST_SEQUENCES: usize = 4;
/// The most tokens of a probe at the default effort.
const MOST_TOKENS: f64 = 1024.0;
/// Probes in a wave beside which its clean rows cost little.
const EFFICIENT_PROBES: usize = 48;
/// The work at the default effort. With decoding on top, it takes less time than 200 chunks.
const BUDGET_TOKENS: f64 = 150.0 * 512.0;

#[derive(Clone, Debug)]
pub struct ProbeSpec {
    /// Positions in the file's list of tensors.
    pub tensors: Vec<usize>,
    /// The first stage that the probe's rows go through. Before it they would equal the clean ones.
    pub first_stage: usize,
    pub work_per_row: f64,
}

/// All shards of a job have the same set, but for `own`.
#[derive(Clone)]
pub struct ProbeSet {
    /// The probes, in the order of their first stages.
    pub probes: Vec<ProbeSpec>,
    /// Indices of this shard's probes.
    pub own: Vec<usize>,
    pub sequences: Sequences,
    /// Work per row in each stage.
    pub stage_work: Vec<f64>,
}

/// Checkpoints store these fields under these names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeResult {
    /// KL divergence, with one sample per sequence.
    pub divergence: RunningMean,
    pub relative_errors: Vec<f64>,
    /// For the output matrix, the divergences from rounding its input in blocks of 32 and of 256.
    pub input_rounding: Option<[f64; 2]>,
}

impl ProbeSet {
    /// `effort` multiplies the budget. The probes are dealt out to the shards in turn.
    pub fn new(model: &Model, shard: &Shard, effort: f64) -> Result<Self> {
        let stage_work = stage_work(model);
        let probes = probes_of(model, &stage_work);
        let work_per_row: f64 = probes.iter().map(|probe| probe.work_per_row).sum();
        let most = MOST_TOKENS * effort.max(0.5);
        let tokens = (BUDGET_TOKENS * effort / work_per_row).min(most) as usize;
        Ok(Self {
            own: (shard.number - 1..probes.len())
                .step_by(shard.count)
                .collect(),
            probes,
            sequences: draw_sequences(&shard.corpus, tokens)?,
            stage_work,
        })
    }

    /// Tells one set from another, so that a checkpoint's results are never taken for other probes.
    pub fn fingerprint(&self) -> String {
        let sequences = self.sequences.ranges.iter();
        let mut lists: Vec<_> = sequences
            .map(|rows| self.sequences.tokens[rows.clone()].to_vec())
            .collect();
        for probe in &self.probes {
            lists.push(probe.tensors.iter().map(|&tensor| tensor as u32).collect());
        }
        chunks_fingerprint(&lists)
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

    /// Every wave holds the clean sequences, and a copy of them for each of its probes.
    pub(in crate::jobs) fn needs(&self, model: &Model) -> Needs {
        let rows_with = |probes: usize| (1 + probes) * self.rows();
        Needs {
            least_rows: rows_with(1),
            efficient_rows: rows_with(EFFICIENT_PROBES),
            least_wave: "one probe",
            remedy: "a smaller -c or --probe-effort needs less",
            // The clean logits, their probabilities, and two rounded copies of their input.
            fixed_workspace_bytes: 4 * self.rows() * model.head.footprint().per_batch_row,
            ..Needs::of_model(model, rows_with(self.own.len()))
        }
    }

    /// Says how many of the `left` probes go into the next wave.
    pub fn count_in_wave(&self, plan: &Plan, left: usize) -> usize {
        let copies = (plan.wave_rows / self.rows()).max(2);
        even_share(left, copies - 1)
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

/// Cuts the chunks into windows, and draws about `tokens` from them. Each starts with BOS, if the model has one.
fn draw_sequences(corpus: &Corpus, tokens: usize) -> Result<Sequences> {
    let least_count = corpus.portions.len().clamp(LEAST_SEQUENCES, SEQUENCES);
    let longest = (tokens / SEQUENCES).clamp(SHORTEST, LONGEST);
    let mut windows = vec![];
    let mut candidates = vec![];
    for (chunk, ids) in corpus
        .chunks
        .iter()
        .enumerate()
        .filter(|(_, ids)| ids.len() >= 2)
    {
        let parts = ids.len().div_ceil(longest);
        for part in 0..parts {
            let window = &ids[part * ids.len() / parts..(part + 1) * ids.len() / parts];
            windows.push(window);
            candidates.push(Candidate {
                chunk,
                tokens: window.len(),
            });
        }
    }
    ensure!(
        !windows.is_empty(),
        "--sensitivity needs chunks of at least 2 tokens"
    );

    let all_tokens: usize = windows.iter().map(|window| window.len()).sum();
    let count = (tokens * windows.len() / all_tokens).max(least_count);
    let drawn = corpus.sample(&candidates, count);
    Ok(Sequences::new(drawn.into_iter().map(|index| {
        let mut ids = windows[index].to_vec();
        ids[0] = corpus.bos.unwrap_or(ids[0]);
        ids
    })))
}

/// Lists the probes by their first stages.
fn probes_of(model: &Model, stage_work: &[f64]) -> Vec<ProbeSpec> {
    let mut by_place = BTreeMap::<_, Vec<_>>::new();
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
        by_place.entry((stage, kind)).or_default().push(index);
    }
    let probe = |((first_stage, _), tensors)| ProbeSpec {
        tensors,
        first_stage,
        work_per_row: stage_work[first_stage..].iter().sum(),
    };
    by_place.into_iter().map(probe).collect()
}

fn stage_work(model: &Model) -> Vec<f64> {
    let token_work = model.work();
    let multiply_adds = model.stages().map(|stage| match stage {
        Stage::Layer(layer) => layer.work(LONGEST),
        Stage::Head(head) => head.work(),
        Stage::Prediction(_) => 0.0,
    });
    multiply_adds.map(|work| work / token_work).collect()
}
