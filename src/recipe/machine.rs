//! A machine that is to run a file with `llama-server`, and where the bytes go on it.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::shell_path;
use crate::gguf::{is_routed_experts, split_name};
use crate::model::RuntimeShape;
use crate::quant::GgmlType::{self, *};
use crate::stats::{Report, TensorSummary};
use crate::units::format_bytes;

/// The types that llama.cpp has for its KV cache.
pub const CACHE_TYPES: [GgmlType; 9] = [F16, BF16, F32, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, IQ4_NL];
/// Tokens of context, unless the model was trained on fewer.
const DEFAULT_CONTEXT: u64 = 16384;
/// llama.cpp's default for the tokens that it multiplies at once.
const MICRO_BATCH: u64 = 512;
/// llama.cpp rounds the entries of each cache up to a multiple of this.
pub(super) const CACHE_PADDING: u64 = 256;
/// An eighth of each memory is left for drivers and other programs, but no more than these.
const MOST_MARGINS: Sides = [1 << 30, 4 << 30];

/// Bytes on the GPU, and in RAM.
pub type Sides = [u64; 2];
pub const GPU: usize = 0;
pub const RAM: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Machine {
    /// `None` for a machine without a GPU.
    pub vram: Option<u64>,
    /// `None` if no layer may leave the GPU.
    pub ram: Option<u64>,
    pub context: Option<u64>,
    pub cache_type: GgmlType,
}

/// A model on a machine.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub machine: Machine,
    report: &'a Report,
    shape: &'a RuntimeShape,
    is_tied: bool,
    /// The layers up to the last that has routed experts.
    expert_layers: usize,
    /// Bytes of the largest tensor of routed experts in `q8_0`.
    largest_experts: u64,
    /// `f32` values that a token of a batch takes at most.
    values_per_token: u64,
}

/// What decides the side on which llama.cpp keeps a tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    /// A tensor for multi-token prediction that is not loaded.
    Unloaded,
    /// A table whose rows are looked up, which stays in RAM.
    Table,
    /// Such a table that is also the output matrix, of which the GPU gets a copy.
    TiedTable,
    /// The routed experts of this layer.
    Experts(usize),
    Other,
}

/// Where the bytes go.
pub struct Placement<'a> {
    pub host: Host<'a>,
    /// The first layers, whose routed experts stay in RAM.
    pub cpu_layers: usize,
    pub weights: Sides,
    pub cache: Sides,
    pub state: Sides,
    pub compute: Sides,
    pub margin: Sides,
}

impl Machine {
    /// A name for its files, such as `12GiB-VRAM-64GiB-RAM`.
    pub(super) fn name(self) -> String {
        let of = |(bytes, kind): (Option<u64>, &str)| {
            let size = format_bytes(bytes?).replace(".00", "").replace(' ', "");
            Some(format!("{size}-{kind}"))
        };
        let sides = [(self.vram, "VRAM"), (self.ram, "RAM")];
        Vec::from_iter(sides.into_iter().filter_map(of)).join("-")
    }
}

impl<'a> Host<'a> {
    /// Fails if the report lacks the shapes, or the cache's type does not suit them.
    pub fn new(machine: Machine, report: &'a Report) -> Result<Self> {
        let shape = report.model.runtime.as_ref().with_context(|| {
            format!(
                "the report is of an earlier release, and lacks the shapes of the KV cache; it still serves --size, and \
                 for --vram and --ram make a new one: lim-imatrix -m {} -f TEXT --sensitivity --report report.json",
                shell_path(&report.model.file)
            )
        })?;
        for cache in &shape.caches {
            ensure!(
                machine
                    .cache_type
                    .row_bytes(cache.head_len as usize)
                    .is_some(),
                "--cache-type {} needs heads that are a multiple of 32 long, and this model has some of {}; use f16",
                machine.cache_type,
                cache.head_len
            );
        }

        // A layer holds a few inputs and results of its widest product at once. The logits come on top.
        let (mut logits, mut widest, mut largest_experts, mut expert_layers) = (0, 0, 0, 0);
        for tensor @ TensorSummary {
            name, shape: sizes, ..
        } in &report.tensors
        {
            let inputs_and_results = sizes.iter().take(2).sum::<usize>() as u64;
            match split_name(name) {
                (None, "token_embd") => logits = inputs_and_results,
                (None, _) => {}
                (Some(layer), _) if is_routed_experts(name) => {
                    expert_layers = expert_layers.max(layer.min(report.tensors.len()) + 1);
                    widest = widest.max(inputs_and_results.saturating_mul(shape.experts_per_token));
                    largest_experts = largest_experts.max(tensor.weights() * 17 / 16);
                }
                _ => {
                    widest = widest
                        .max(inputs_and_results * sizes.get(2).map_or(1, |&heads| heads as u64))
                }
            }
        }
        Ok(Self {
            machine,
            report,
            shape,
            is_tied: report.has_tied_embedding(),
            expert_layers,
            largest_experts,
            values_per_token: widest.saturating_mul(3).saturating_add(logits),
        })
    }

    pub fn context(&self) -> u64 {
        let trained = self.shape.trained_context.unwrap_or(u64::MAX);
        let context = self.machine.context.unwrap_or(DEFAULT_CONTEXT.min(trained));
        context.max(1).next_multiple_of(CACHE_PADDING)
    }

    pub(super) fn role(&self, name: &str) -> Role {
        let Report { model, layers, .. } = self.report;
        match split_name(name) {
            (Some(layer), kind)
                if layer >= layers.len() && is_skipped(&model.architecture, kind) =>
            {
                Role::Unloaded
            }
            // The experts' biases and scales go with them.
            (Some(layer), _) if name.contains("_exps.") => Role::Experts(layer),
            (None, "token_embd") if self.is_tied => Role::TiedTable,
            (None, "token_embd" | "position_embd" | "per_layer_token_embd") => Role::Table,
            _ => Role::Other,
        }
    }

    /// The sides that hold a tensor.
    pub(super) fn sides(&self, role: Role, cpu_layers: usize) -> &'static [usize] {
        match role {
            Role::Unloaded => &[],
            _ if self.machine.vram.is_none() => &[RAM],
            Role::Table => &[RAM],
            Role::TiedTable => &[GPU, RAM],
            Role::Experts(layer) if layer < cpu_layers => &[RAM],
            Role::Experts(_) | Role::Other => &[GPU],
        }
    }

    /// The numbers of layers whose experts may stay in RAM.
    pub(super) fn cpu_layer_counts(&self) -> std::ops::RangeInclusive<usize> {
        let Machine { vram, ram, .. } = self.machine;
        0..=vram.and(ram).map_or(0, |_| self.expert_layers)
    }

    /// Places tensors of these names and bytes, with as many experts on the GPU as fit.
    pub fn place<'n>(self, tensors: impl IntoIterator<Item = (&'n str, u64)>) -> Placement<'a> {
        let mut by_role = HashMap::<_, u64>::new();
        for (name, bytes) in tensors {
            *by_role.entry(self.role(name)).or_default() += bytes;
        }
        let with = |cpu_layers| {
            let mut placement = self.without_weights(cpu_layers);
            for (&role, &bytes) in &by_role {
                placement.add_weights(role, bytes);
            }
            placement
        };
        let mut placements = self.cpu_layer_counts().map(with);
        let fitting = placements.find(|placement| placement.room().is_some());
        fitting.unwrap_or_else(|| with(*self.cpu_layer_counts().end()))
    }

    pub(super) fn without_weights(self, cpu_layers: usize) -> Placement<'a> {
        let Machine {
            vram,
            ram,
            cache_type,
            ..
        } = self.machine;
        let context = self.context();
        // These products are in floats, since the sizes in an edited report could overflow any integer.
        let mut cache = 0.0;
        for part in &self.shape.caches {
            let kept = part.window.map_or(context, |window| {
                context.min(window.saturating_add(MICRO_BATCH))
            });
            let entries = kept.div_ceil(part.pool_len).next_multiple_of(CACHE_PADDING);
            let head_bytes = cache_type.row_bytes(part.head_len as usize).unwrap_or(0);
            cache += entries as f64 * part.heads as f64 * head_bytes as f64;
        }
        // Each token of a batch also has a mask over the context, in two precisions, and an indexer's scores.
        let per_entry = 2.0 + 2.0 * self.shape.indexer_scores as f64;
        let mut compute =
            (4 * MICRO_BATCH) as f64 * (self.values_per_token as f64 + per_entry * context as f64);
        // For a long prompt, experts in RAM are copied to the GPU, a tensor at a time. A layer has at least two.
        if let Some(per_layer) = ram.and_then(|ram| ram.checked_div(cpu_layers as u64)) {
            compute += self.largest_experts.min(per_layer / 2) as f64;
        }
        let where_layers_run = |bytes: f64| match (vram, bytes.min(2f64.powi(60)) as u64) {
            (Some(_), bytes) => [bytes, 0],
            (None, bytes) => [0, bytes],
        };
        Placement {
            host: self,
            cpu_layers,
            weights: [0; 2],
            cache: where_layers_run(cache),
            state: where_layers_run(4.0 * self.shape.state_values as f64),
            compute: where_layers_run(compute),
            margin: [GPU, RAM]
                .map(|side| MOST_MARGINS[side].min([vram, ram][side].unwrap_or(0) / 8)),
        }
    }
}

/// Whether llama.cpp leaves out this kind of tensor in a prediction layer that is not used. It loads some all the same.
fn is_skipped(architecture: &str, kind: &str) -> bool {
    match kind {
        "ffn_gate_up_exps" => false,
        "nextn.embed_tokens" | "nextn.shared_head_head" => {
            !matches!(architecture, "cohere2moe" | "hy_v3" | "step35")
        }
        _ => !(kind.starts_with("ffn_") && matches!(architecture, "hy_v3" | "step35")),
    }
}

impl Placement<'_> {
    pub(super) fn add_weights(&mut self, role: Role, bytes: u64) {
        for &side in self.host.sides(role, self.cpu_layers) {
            self.weights[side] += bytes;
        }
    }

    pub fn total(&self) -> Sides {
        let parts = [
            self.weights,
            self.cache,
            self.state,
            self.compute,
            self.margin,
        ];
        [GPU, RAM].map(|side| parts.iter().map(|part| part[side]).sum())
    }

    /// The bytes that are left on each side, or `None` if either overflows.
    pub(super) fn room(&self) -> Option<Sides> {
        let Machine { vram, ram, .. } = self.host.machine;
        let left = |memory: Option<u64>, side: usize| {
            memory.unwrap_or(1 << 62).checked_sub(self.total()[side])
        };
        Some([left(vram, GPU)?, left(ram, RAM)?])
    }

    /// The shell command that runs `file` so. One slot, flash attention and no cache of prompts are what was counted.
    pub fn command(&self, file: &str) -> String {
        let Machine {
            vram,
            ram,
            cache_type,
            ..
        } = self.host.machine;
        let layers = if vram.is_some() { 999 } else { 0 };
        let mut command = format!("llama-server -m {} -ngl {layers}", shell_path(file));
        if self.cpu_layers > 0 {
            command += &format!(" --n-cpu-moe {}", self.cpu_layers);
        }
        command += &format!(
            " -c {} -ctk {cache_type} -ctv {cache_type} -fa on -np 1",
            self.host.context()
        );
        if ram.is_some() {
            command += " --cache-ram 0";
        }
        command
    }
}
