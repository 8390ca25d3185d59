//! The stock mixes of llama.cpp's `llama-quantize`, and the size that each would have for a model, with an imatrix.

use super::Quantizer;
use crate::gguf::{DEFAULT_ALIGNMENT, layer_of, name_in_layer, split_name};
use crate::quant::GgmlType::{self, *};
use crate::quant::is_quantizable_in;
use crate::stats::{Report, TensorSummary};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mix {
    pub name: &'static str,
    /// The value of `general.file_type`.
    pub file_type: u32,
    /// The type of most tensors.
    usual: GgmlType,
    /// Bits per weight for Llama-3.1-8B in llama.cpp's manual, if it can label a recipe.
    pub(super) bits: Option<f64>,
}

const fn mix(name: &'static str, file_type: u32, usual: GgmlType, bits: Option<f64>) -> Mix {
    Mix {
        name,
        file_type,
        usual,
        bits,
    }
}

/// Q2_K_S labels nothing, because it makes the quantizers demand an entry for each q2_K tensor.
pub(super) const MIXES: [Mix; 27] = [
    mix("IQ1_S", 24, IQ1_S, Some(2.00)),
    mix("IQ1_M", 31, IQ1_M, Some(2.15)),
    mix("IQ2_XXS", 19, IQ2_XXS, Some(2.38)),
    mix("IQ2_XS", 20, IQ2_XS, Some(2.59)),
    mix("IQ2_S", 28, IQ2_XS, Some(2.74)),
    mix("IQ2_M", 29, IQ2_S, Some(2.93)),
    mix("Q2_K_S", 21, Q2_K, None),
    mix("Q2_K", 10, Q2_K, Some(3.16)),
    mix("IQ3_XXS", 23, IQ3_XXS, Some(3.25)),
    mix("IQ3_XS", 22, IQ3_S, Some(3.50)),
    mix("Q3_K_S", 11, Q3_K, Some(3.64)),
    mix("IQ3_S", 26, IQ3_S, Some(3.66)),
    mix("IQ3_M", 27, IQ3_S, Some(3.76)),
    mix("Q3_K_M", 12, Q3_K, Some(4.00)),
    mix("Q3_K_L", 13, Q3_K, Some(4.30)),
    mix("IQ4_XS", 30, IQ4_XS, Some(4.46)),
    mix("IQ4_NL", 25, IQ4_NL, None),
    mix("Q4_0", 2, Q4_0, None),
    mix("Q4_K_S", 14, Q4_K, Some(4.67)),
    mix("Q4_K_M", 15, Q4_K, Some(4.89)),
    mix("Q4_1", 3, Q4_1, None),
    mix("Q5_0", 8, Q5_0, None),
    mix("Q5_K_S", 16, Q5_K, Some(5.57)),
    mix("Q5_K_M", 17, Q5_K, Some(5.70)),
    mix("Q5_1", 9, Q5_1, None),
    mix("Q6_K", 18, Q6_K, Some(6.56)),
    mix("Q8_0", 7, Q8_0, Some(8.50)),
];

/// What the mixes go by, besides a tensor's own name and layer.
struct Traits {
    layers: usize,
    experts: usize,
    is_tied: bool,
    is_falcon: bool,
    is_glm5_next: bool,
    /// Whether four heads or more share their keys and values.
    shares_heads: bool,
    is_70b: bool,
    /// The layers that have a matrix of values, once for each.
    value_layers: Vec<usize>,
}

impl Mix {
    /// The case of the name does not matter.
    pub fn named(name: &str) -> Option<Self> {
        MIXES
            .into_iter()
            .find(|mix| mix.name.eq_ignore_ascii_case(name))
    }

    /// The mix whose file for this model is nearest to this size.
    pub fn nearest(report: &Report, bytes: u64) -> Self {
        let labels = MIXES.into_iter().rev().filter(|mix| mix.bits.is_some());
        labels
            .min_by_key(|mix| mix.file_bytes(report).abs_diff(bytes))
            .expect("there are mixes")
    }

    /// The size of the file, without the keys that name the imatrix.
    pub fn file_bytes(self, report: &Report) -> u64 {
        let traits = Traits::of(report);
        let tensor_bytes = |tensor: &TensorSummary| {
            let TensorSummary { name, shape, .. } = tensor;
            let types = match is_quantizable_in(&report.model.architecture, name, shape) {
                true => {
                    let wanted = self.type_of(name, shape[0], &traits);
                    [wanted, Quantizer::Llama.fallback(wanted), F16]
                }
                false => [tensor.stored_type().unwrap_or(F32); 3],
            };
            let row_bytes = types.into_iter().find_map(|ty| ty.row_bytes(shape[0]));
            row_bytes.unwrap_or(0) as u64 * shape[1..].iter().product::<usize>() as u64
        };
        let sections = report
            .tensors
            .iter()
            .map(tensor_bytes)
            .chain([report.model.header_bytes]);
        sections
            .map(|bytes| bytes.next_multiple_of(DEFAULT_ALIGNMENT as u64))
            .sum()
    }

    /// Whether it is one of the mixes of under three bits that are made of grid types.
    fn is_tiny(self) -> bool {
        matches!(self.usual, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S)
    }

    fn type_of(self, name: &str, width: usize, traits: &Traits) -> GgmlType {
        let (layer, kind) = split_name(name);
        // llama.cpp looks for parts of names, so it takes an indexer's keys for those of attention.
        let kind = kind.trim_start_matches("indexer.");
        let is_table = matches!(kind, "token_embd" | "per_layer_token_embd");
        let special = match layer {
            None if kind == "output" || (is_table && traits.is_tied) => {
                Some(self.output_type(width, traits))
            }
            None => match self.name {
                "IQ2_S" | "IQ2_M" | "IQ3_XXS" if is_table => Some(IQ3_S),
                _ => (is_table && self.is_tiny()).then_some(Q2_K),
            },
            Some(_)
                if traits.is_glm5_next
                    && matches!(kind, "attn_q_a" | "attn_q_b" | "nextn.eh_proj") =>
            {
                Some(Q8_0)
            }
            Some(layer) if self.is_tiny() => self.in_tiny_mix(kind, layer, traits),
            Some(layer) if is_values(kind) => Some(self.values_type(layer, traits)),
            Some(layer) if kind.contains("ffn_down") => self.down_type(layer, traits),
            Some(_) if kind == "attn_output" => self.attention_output_type(traits),
            Some(layer) => match (kind, self.name) {
                ("attn_k", _) if traits.experts == 8 => Some(Q8_0),
                ("attn_q" | "attn_k", "IQ3_XS") => Some(IQ3_XXS),
                ("attn_q" | "attn_k", "IQ3_XXS") => Some(IQ2_S),
                (_, "IQ3_XS") if kind.contains("ffn_up") || kind.contains("ffn_gate") => {
                    (traits.layers / 8..7 * traits.layers / 8)
                        .contains(&layer)
                        .then_some(IQ3_XXS)
                }
                _ => None,
            },
        };
        special.unwrap_or(self.usual)
    }

    fn output_type(self, width: usize, traits: &Traits) -> GgmlType {
        if traits.is_falcon || self.usual == Q8_0 || self.usual.row_bytes(width).is_none() {
            Q8_0
        } else if self.is_tiny() || self.usual == IQ3_XXS {
            Q5_K
        } else {
            Q6_K
        }
    }

    fn in_tiny_mix(self, kind: &str, layer: usize, traits: &Traits) -> Option<GgmlType> {
        let raised = if matches!(self.name, "IQ2_S" | "IQ2_M") {
            IQ3_S
        } else {
            Q2_K
        };
        match kind {
            _ if is_values(kind) && (traits.shares_heads || traits.experts >= 4) => Some(Q4_K),
            _ if is_values(kind) => Some(raised),
            _ if kind.contains("ffn_down") => (layer < traits.layers / 8).then_some(raised),
            "attn_k" if traits.experts == 8 => Some(Q4_K),
            "attn_output" if traits.experts == 8 => Some(Q5_K),
            "attn_output" if matches!(self.usual, IQ1_S | IQ1_M) => Some(IQ2_XXS),
            "attn_output" if raised == IQ3_S => Some(IQ3_S),
            _ => None,
        }
    }

    fn values_type(self, layer: usize, traits: &Traits) -> GgmlType {
        let place = traits
            .value_layers
            .iter()
            .filter(|&&other| other < layer)
            .count();
        let ty = match self.name {
            _ if traits.experts == 8 => Q8_0,
            "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if traits.shares_heads => Q4_K,
            "IQ4_NL" | "IQ4_XS" if traits.shares_heads => Q5_K,
            "Q2_K" => Q3_K,
            "Q3_K_M" if place < 2 => Q5_K,
            "Q3_K_M" | "IQ3_M" => Q4_K,
            "Q3_K_L" => Q5_K,
            "Q4_K_S" if place < 4 => Q5_K,
            "Q4_K_M" | "Q5_K_M" if is_favoured(place, traits.value_layers.len()) => Q6_K,
            _ => self.usual,
        };
        if traits.is_70b && matches!(ty, Q3_K | Q4_K) {
            Q5_K
        } else {
            ty
        }
    }

    fn down_type(self, layer: usize, traits: &Traits) -> Option<GgmlType> {
        let is_early = layer < traits.layers / 8;
        let is_earliest = layer < traits.layers / 16;
        let is_favoured = is_favoured(layer, traits.layers);
        Some(match (self.name, traits.is_falcon) {
            ("Q2_K", _) => Q3_K,
            ("Q2_K_S" | "IQ3_M", _) if is_early => Q4_K,
            ("IQ3_M", _) if is_favoured && traits.experts == 8 => Q4_K,
            ("Q3_K_M", _) if is_earliest => Q5_K,
            ("Q3_K_M", is_falcon) if is_favoured || !is_falcon => Q4_K,
            ("Q3_K_L", true) => Q4_K,
            ("Q3_K_L", false) => Q5_K,
            ("Q4_K_S", false) if is_early => Q5_K,
            ("Q4_K_M", true) if is_favoured && !is_earliest => Q5_K,
            ("Q4_K_M" | "Q5_K_M", _) if is_favoured => Q6_K,
            ("Q4_0", _) if is_early => Q4_1,
            ("Q5_0", _) if is_early => Q5_1,
            _ => return None,
        })
    }

    fn attention_output_type(self, traits: &Traits) -> Option<GgmlType> {
        match self.name {
            name if traits.is_falcon => (name == "Q3_K_L").then_some(Q4_K),
            "Q2_K_S" | "Q3_K_L" if traits.experts == 8 => None,
            _ if traits.experts == 8 => matches!(
                self.usual,
                Q2_K | Q3_K | Q4_K | IQ3_XXS | IQ3_S | IQ4_XS | IQ4_NL
            )
            .then_some(Q5_K),
            "Q2_K" => Some(Q3_K),
            "IQ3_XXS" => Some(IQ3_S),
            "Q3_K_M" | "IQ3_M" => Some(Q4_K),
            "Q3_K_L" => Some(Q5_K),
            _ => None,
        }
    }
}

fn is_values(kind: &str) -> bool {
    matches!(kind, "attn_v" | "attn_qkv" | "attn_kv_b")
}

/// The first and the last eighth, and every third in between.
fn is_favoured(place: usize, count: usize) -> bool {
    !(count / 8..7 * count / 8).contains(&place) || (place - count / 8) % 3 == 2
}

impl Traits {
    /// A report holds no keys, so all is read from the tensors' shapes.
    fn of(report: &Report) -> Self {
        let tensors = &report.tensors;
        let shape = |name: &str| Some(&tensors.iter().find(|tensor| tensor.name == name)?.shape);
        let size = |layer: usize, kind: &str, axis: usize| {
            shape(&name_in_layer(layer, &format!("{kind}.weight")))?
                .get(axis)
                .copied()
        };
        let layers = tensors
            .iter()
            .filter_map(|tensor| layer_of(&tensor.name))
            .max()
            .map_or(0, |last| last + 1);
        let with = |is_wanted: fn(&str) -> bool| {
            let names = tensors.iter().map(|tensor| split_name(&tensor.name));
            names.filter_map(move |(layer, kind)| layer.filter(|_| is_wanted(kind)))
        };
        let heads_per_value = with(|kind| kind == "attn_output").min().and_then(|layer| {
            let mixed = size(layer, "attn_output", 0)?;
            let fused = || Some(size(layer, "attn_qkv", 1)?.checked_sub(mixed)? / 2);
            mixed.checked_div(size(layer, "attn_v", 1).or_else(fused)?)
        });
        let architecture = report.model.architecture.as_str();
        Self {
            layers,
            experts: with(|kind| kind == "ffn_down_exps")
                .find_map(|layer| size(layer, "ffn_down_exps", 2))
                .unwrap_or(0),
            is_tied: report.has_tied_embedding(),
            is_falcon: architecture == "falcon",
            is_glm5_next: architecture == "glm5-next",
            shares_heads: heads_per_value >= Some(4),
            is_70b: match (architecture, layers) {
                ("llama", 80) => heads_per_value > Some(1),
                (architecture, layers) => matches!(
                    (architecture, layers),
                    ("qwen2" | "deci" | "olmo", 80) | ("jais2", 68)
                ),
            },
            value_layers: with(is_values).collect(),
        }
    }
}
