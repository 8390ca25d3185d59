//! How each architecture differs from the plain block, which is llama's.

use anyhow::{Context, Result};

use crate::kernels::math::Activation;

#[derive(Clone, Copy, Debug)]
pub struct Architecture {
    pub name: &'static str,
    pub mixer: MixerKind,
    pub positions: Positions,
    pub rope_factors: RopeFactors,
    pub qk_norm: QkNorm,
    pub score_scale: ScoreScale,
    pub windows: Windows,
    /// LayerNorm with a bias in place of RMSNorm.
    pub layer_norm: bool,
    /// The norm before the FFN.
    pub ffn_norm: &'static str,
    /// Whether each half's result is normed before it is added.
    pub post_norms: bool,
    pub activation: Activation,
    pub gate: Gate,
    pub routing: Routing,
    pub shared_expert: SharedExpert,
    /// Matrices that must have a bias. Any other's bias is applied if it is there.
    pub biased: &'static [&'static str],
    /// The default soft cap on attention scores, in an architecture that has one.
    pub score_cap: Option<f32>,
    /// The same for logits; 0 is none.
    pub logit_cap: Option<f32>,
    pub extras: &'static [Extra],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MixerKind {
    Attention,
    Latent,
    /// Gated delta nets with gated attention in between. Value heads share key heads in runs, or in turn.
    Hybrid {
        in_runs: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Positions {
    /// RoPE on neighbouring channels.
    Adjacent,
    /// RoPE on channels half the rotated length apart.
    Half,
    Learned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeFactors {
    None,
    /// `rope_freqs`, or the long and short factors, whichever the file has.
    IfPresent,
    /// `rope_freqs`, in layers without a window.
    FullLayers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkNorm {
    None,
    PerHead,
    PerHeadIfPresent,
    AcrossHeads,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoreScale {
    HeadLength,
    /// The width per head stands in for the head length in models with this many layers.
    WidthPerHeadAt(usize),
    One,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Windows {
    None,
    /// All layers but every `period`th have one. With `plain_rope` they rotate with base 10000 and no scaling.
    Periodic {
        period: usize,
        default_len: usize,
        plain_rope: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Separate,
    /// The first half of `ffn_up`'s rows.
    InUp,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
    /// A softmax over the chosen experts alone.
    SoftmaxOfChosen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    Fixed {
        gating: Gating,
        normalised: bool,
    },
    /// Keys give the function, normalising, a scale and the leading dense layers; a tensor biases the choice.
    FromKeys {
        default: Gating,
        needs_bias: bool,
    },
    /// A key gives the function, a tensor biases the choice, and weights are normalised.
    Biased,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedExpert {
    None,
    /// If the keys give it a width or a count.
    Plain,
    Gated,
    /// gemma4: layers with a router run the dense FFN too, and each of the two has its own norms.
    DenseFfn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// Embeddings are multiplied by the root of their width.
    RootEmbeddingScale,
    /// Keys scale the embeddings, the residual branches, the scores and the logits.
    GraniteScales,
    Sinks,
    /// Queries grow with their position.
    Temperature,
    /// Keys set YaRN's ramp and magnitude.
    YarnKeys,
    /// RoPE has sections for images, interleaved or in runs.
    Sections {
        interleaved: bool,
    },
    /// The last layers predict further tokens, and are not run.
    PredictionLayers,
    /// gemma4: normed values, keys and values shared between layers, and an input per layer.
    Gemma4,
}

const PLAIN: Architecture = Architecture {
    name: "",
    mixer: MixerKind::Attention,
    positions: Positions::Half,
    rope_factors: RopeFactors::None,
    qk_norm: QkNorm::None,
    score_scale: ScoreScale::HeadLength,
    windows: Windows::None,
    layer_norm: false,
    ffn_norm: "ffn_norm",
    post_norms: false,
    activation: Activation::Silu,
    gate: Gate::Separate,
    routing: Routing::Fixed {
        gating: Gating::Softmax,
        normalised: true,
    },
    shared_expert: SharedExpert::None,
    biased: &[],
    score_cap: None,
    logit_cap: None,
    extras: &[],
};

const LLAMA: Architecture = Architecture {
    name: "llama",
    positions: Positions::Adjacent,
    rope_factors: RopeFactors::IfPresent,
    ..PLAIN
};

const GRANITE: Architecture = Architecture {
    name: "granite",
    shared_expert: SharedExpert::Plain,
    extras: &[Extra::GraniteScales],
    ..LLAMA
};

const QWEN3: Architecture = Architecture {
    name: "qwen3",
    qk_norm: QkNorm::PerHead,
    ..PLAIN
};

const QWEN35: Architecture = Architecture {
    name: "qwen35",
    mixer: MixerKind::Hybrid { in_runs: false },
    ffn_norm: "post_attention_norm",
    shared_expert: SharedExpert::Gated,
    extras: &[
        Extra::PredictionLayers,
        Extra::Sections { interleaved: true },
    ],
    ..QWEN3
};

const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    qk_norm: QkNorm::PerHead,
    score_scale: ScoreScale::WidthPerHeadAt(62),
    windows: Windows::Periodic {
        period: 6,
        default_len: 0,
        plain_rope: true,
    },
    post_norms: true,
    activation: Activation::Gelu,
    logit_cap: Some(0.0),
    extras: &[Extra::RootEmbeddingScale],
    ..PLAIN
};

pub const ARCHITECTURES: &[Architecture] = &[
    LLAMA,
    Architecture {
        name: "mistral3",
        extras: &[Extra::Temperature, Extra::YarnKeys],
        ..LLAMA
    },
    GRANITE,
    Architecture {
        name: "granitemoe",
        ..GRANITE
    },
    Architecture {
        name: "qwen2",
        ..PLAIN
    },
    Architecture {
        name: "qwen2moe",
        routing: Routing::Fixed {
            gating: Gating::Softmax,
            normalised: false,
        },
        shared_expert: SharedExpert::Gated,
        ..PLAIN
    },
    QWEN3,
    Architecture {
        name: "qwen3moe",
        ..QWEN3
    },
    Architecture {
        name: "qwen3next",
        mixer: MixerKind::Hybrid { in_runs: true },
        extras: &[Extra::PredictionLayers],
        ..QWEN35
    },
    QWEN35,
    Architecture {
        name: "qwen35moe",
        ..QWEN35
    },
    Architecture {
        name: "deepseek2",
        mixer: MixerKind::Latent,
        positions: Positions::Adjacent,
        routing: Routing::FromKeys {
            default: Gating::Softmax,
            needs_bias: false,
        },
        shared_expert: SharedExpert::Plain,
        extras: &[Extra::PredictionLayers, Extra::Temperature],
        ..PLAIN
    },
    Architecture {
        name: "glm4moe",
        qk_norm: QkNorm::PerHeadIfPresent,
        ffn_norm: "post_attention_norm",
        routing: Routing::FromKeys {
            default: Gating::Sigmoid,
            needs_bias: true,
        },
        shared_expert: SharedExpert::Plain,
        extras: &[
            Extra::PredictionLayers,
            Extra::Sections { interleaved: false },
        ],
        ..PLAIN
    },
    Architecture {
        name: "gemma2",
        qk_norm: QkNorm::None,
        score_scale: ScoreScale::WidthPerHeadAt(46),
        windows: Windows::Periodic {
            period: 2,
            default_len: 4096,
            plain_rope: false,
        },
        score_cap: Some(50.0),
        logit_cap: Some(30.0),
        ..GEMMA3
    },
    GEMMA3,
    Architecture {
        name: "gemma4",
        rope_factors: RopeFactors::FullLayers,
        score_scale: ScoreScale::One,
        shared_expert: SharedExpert::DenseFfn,
        logit_cap: Some(30.0),
        extras: &[Extra::RootEmbeddingScale, Extra::Gemma4],
        ..GEMMA3
    },
    Architecture {
        name: "phi3",
        rope_factors: RopeFactors::IfPresent,
        gate: Gate::InUp,
        ..PLAIN
    },
    Architecture {
        name: "gpt-oss",
        windows: Windows::Periodic {
            period: 2,
            default_len: 0,
            plain_rope: false,
        },
        ffn_norm: "post_attention_norm",
        activation: Activation::ClampedSwish,
        routing: Routing::Fixed {
            gating: Gating::SoftmaxOfChosen,
            normalised: false,
        },
        biased: &[
            "attn_output",
            "ffn_gate_inp",
            "ffn_gate_exps",
            "ffn_up_exps",
            "ffn_down_exps",
        ],
        extras: &[Extra::Sinks],
        ..PLAIN
    },
    Architecture {
        name: "minimax-m2",
        qk_norm: QkNorm::AcrossHeads,
        routing: Routing::Biased,
        ..PLAIN
    },
    Architecture {
        name: "gpt2",
        positions: Positions::Learned,
        layer_norm: true,
        activation: Activation::Gelu,
        gate: Gate::None,
        biased: &["attn_qkv", "attn_output", "ffn_up", "ffn_down"],
        ..PLAIN
    },
];

impl Architecture {
    pub fn named(name: &str) -> Result<&'static Self> {
        ARCHITECTURES
            .iter()
            .find(|known| known.name == name)
            .with_context(|| {
                let known: Vec<_> = ARCHITECTURES.iter().map(|known| known.name).collect();
                format!(
                    "architecture {name:?} is not supported; these are: {}",
                    known.join(", ")
                )
            })
    }

    pub fn has(&self, extra: Extra) -> bool {
        self.extras.contains(&extra)
    }
}
