//! Probes: which tensors are coarsened together, on which tokens, and what the budget allows.

mod wave;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub(super) use wave::ProbeWave;

use crate::gguf::{Tensor, name_in_layer, split_layer};
use crate::model::{Model, Sequences};
use crate::stats::RunningMean;

const SEQUENCE_LEN: usize = 128;
const LEAST_SEQUENCES: usize = 4;
const MOST_SEQUENCES: usize = 8;
/// The default work, in tokens of the main job: with decoding on top, less than 200 chunks.
const BUDGET_TOKENS: f64 = 150.0 * 512.0;

#[derive(Clone, Debug)]
pub struct ProbeSpec {
    /// Positions in the file.
    pub tensors: Vec<usize>,
    /// Where its rows leave the clean ones.
    pub first_layer: usize,
    /// Its cost per row, in tokens of the main job.
    pub work: f64,
}

/// The same in every shard of a job, but for `own`.
#[derive(Clone)]
pub struct ProbeSet {
    /// By rising first layer.
    pub probes: Vec<ProbeSpec>,
    /// The indices of those that this shard runs.
    pub own: Vec<usize>,
    pub sequences: Sequences,
    /// The most layers in one probe.
    pub group_len: usize,
    /// The cost of a probe's row in each layer and in the head, in tokens of the main job.
    pub layer_work: Vec<f64>,
}

/// Part of the checkpoint format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeResult {
    /// One sample per sequence.
    pub divergence: RunningMean,
    pub relative_errors: Vec<f64>,
    /// For the output matrix, the divergences from rounding its input in blocks of 32 and of 256.
    pub input_rounding: Option<[f64; 2]>,
}

impl ProbeSet {
    /// `chunks` are those of the whole job, and `shard` is an index from 0 and a count.
    pub fn new(
        model: &Model,
        chunks: &[Vec<u32>],
        bos: Option<u32>,
        effort: usize,
        shard: (usize, usize),
        is_quantizable: impl Fn(&Tensor) -> bool,
    ) -> Result<Self> {
        let kinds = tensors_by_kind(model, is_quantizable);
        let layer_work = layer_work(model);
        let len = chunks
            .iter()
            .map(Vec::len)
            .max()
            .unwrap_or(0)
            .min(SEQUENCE_LEN);
        ensure!(len >= 2, "--sensitivity needs chunks of at least 2 tokens");
        let sequences_in_budget = |probes: &[ProbeSpec]| {
            (BUDGET_TOKENS * effort as f64
                / (len as f64 * probes.iter().map(|probe| probe.work).sum::<f64>()))
                as usize
        };
        let (mut group_len, mut probes) = (1, group(&layer_work, &kinds, 1));
        while sequences_in_budget(&probes) < LEAST_SEQUENCES && group_len < model.blocks.len() {
            group_len += 1;
            probes = group(&layer_work, &kinds, group_len);
        }
        let count = sequences_in_budget(&probes).clamp(LEAST_SEQUENCES, MOST_SEQUENCES * effort);

        let windows: Vec<_> = chunks
            .iter()
            .flat_map(|chunk| chunk.chunks_exact(len))
            .collect();
        let count = count.min(windows.len());
        let window = |index: usize| windows[(2 * index + 1) * windows.len() / (2 * count)];
        let sequences = (0..count)
            .map(window)
            .map(|tokens| [&[bos.unwrap_or(tokens[0])], &tokens[1..]].concat());
        let own = (shard.0..probes.len()).step_by(shard.1).collect();
        Ok(Self {
            probes,
            own,
            sequences: Sequences::new(sequences),
            group_len,
            layer_work,
        })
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

    /// Of one probe.
    pub fn rows(&self) -> usize {
        self.sequences.rows()
    }

    /// The cost of some of this shard's probes, in tokens of the main job.
    pub fn tokens(&self, own: &[usize]) -> f64 {
        own.iter()
            .map(|&index| self.probes[index].work)
            .sum::<f64>()
            * self.rows() as f64
    }

    /// The part of that cost which lies before `layer`.
    pub fn tokens_before(&self, own: &[usize], layer: usize) -> f64 {
        let work = |&index: &usize| {
            self.layer_work[..layer]
                .iter()
                .skip(self.probes[index].first_layer)
                .sum::<f64>()
        };
        own.iter().map(work).sum::<f64>() * self.rows() as f64
    }
}

/// For each kind, its tensors in each layer that has some.
type Kinds<'a> = BTreeMap<&'a str, BTreeMap<usize, Vec<usize>>>;

fn tensors_by_kind(model: &Model, is_quantizable: impl Fn(&Tensor) -> bool) -> Kinds<'_> {
    let mut kinds = Kinds::new();
    for (index, tensor) in model
        .used_tensors()
        .filter(|(_, tensor)| is_quantizable(tensor))
    {
        let (layer, kind) = match split_layer(&tensor.name) {
            Some(parts) => parts,
            None if tensor.name == "output.weight" => (model.blocks.len(), tensor.name.as_str()),
            None => (0, tensor.name.as_str()),
        };
        // In ik_llama.cpp's layout the joint tensor is not multiplied, so it shares the probe of its value half.
        let has_halves = || {
            model
                .gguf
                .tensor(&name_in_layer(layer, "attn_v_b.weight"))
                .is_some()
        };
        let kind = if kind == "attn_kv_b.weight" && has_halves() {
            "attn_v_b.weight"
        } else {
            kind
        };
        kinds
            .entry(kind)
            .or_default()
            .entry(layer)
            .or_default()
            .push(index);
    }
    kinds
}

fn layer_work(model: &Model) -> Vec<f64> {
    let token_work = model.cost().work;
    let costs = model
        .blocks
        .iter()
        .map(|block| block.cost(SEQUENCE_LEN))
        .chain([model.head.cost()]);
    costs.map(|cost| cost.work / token_work).collect()
}

/// The first and last layer of a kind stay alone, because they are often far more sensitive than the rest.
fn group(layer_work: &[f64], kinds: &Kinds, group_len: usize) -> Vec<ProbeSpec> {
    let mut probes = vec![];
    for layers in kinds.values() {
        let layers: Vec<_> = layers.iter().collect();
        let (first, rest) = layers.split_at(1);
        let (middle, last) = rest.split_at(rest.len().saturating_sub(1));
        for layers in [first]
            .into_iter()
            .chain(middle.chunks(group_len))
            .chain(last.chunks(1))
        {
            let tensors = layers
                .iter()
                .flat_map(|(_, tensors)| tensors.iter().copied())
                .collect();
            let first_layer = *layers[0].0;
            probes.push(ProbeSpec {
                tensors,
                first_layer,
                work: layer_work[first_layer..].iter().sum(),
            });
        }
    }
    probes.sort_by_key(|probe| probe.first_layer);
    probes
}
