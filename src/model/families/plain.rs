//! The parts of a plain transformer. A family starts from these, and changes what differs in its models.

use anyhow::{Result, bail};

use super::file::ModelFile;
use super::rope::RopeKeys;
use crate::kernels::Activation;
use crate::model::spec::{
    AttentionSpec, DenseSpec, EndsSpec, ExpertGroups, ExpertsSpec, FeedForwardSpec, Gate, Gating,
    JoinSpec, KvSharing, LayerSpec, MixerSpec, MlpSpec, OperatorSpec, Pairing, Projections,
    QkNormSpan, QkNormSpec, Reads, RopeSpec, RouterInput, RouterSpec, SublayerSpec,
};

/// Some routers add this tensor to their scores.
pub const ROUTER_BIAS: &str = "exp_probs_b.bias";

pub fn ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_scale: 1.0,
        has_learned_positions: false,
        embedding_norm: None,
        streams: None,
        output_norm: file.norm("output_norm"),
        logit_scale: 1.0,
        logit_cap: None,
    })
}

/// Describes a mixer behind `attn_norm`, and then an FFN behind `ffn_norm`.
pub fn layer(
    file: &ModelFile,
    mixer: MixerSpec,
    ffn_norm: &'static str,
    ffn: FeedForwardSpec,
) -> LayerSpec {
    LayerSpec {
        sublayers: vec![
            sublayer(file, "attn_norm", OperatorSpec::Mixer(mixer)),
            sublayer(file, ffn_norm, OperatorSpec::FeedForward(ffn)),
        ],
        output_scale: None,
        output_blend: None,
        required_biases: &[],
    }
}

/// Describes attention and an FFN, behind norms of the usual names.
pub fn block(file: &ModelFile, attention: AttentionSpec, ffn: FeedForwardSpec) -> LayerSpec {
    layer(file, MixerSpec::Attention(attention), "ffn_norm", ffn)
}

/// Describes x ← x + operator(norm(x)).
pub fn sublayer(file: &ModelFile, norm: &'static str, operator: OperatorSpec) -> SublayerSpec {
    SublayerSpec {
        reads: Reads::Latest,
        norm: Some(file.norm(norm)),
        operator,
        join: JoinSpec {
            post_norm: None,
            scale: 1.0,
        },
    }
}

/// Describes attention with RoPE on halves, as most models have it.
pub fn attention(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let attention = attention_without_positions(file, layer)?;
    let rope = rope(file, &RopeKeys::read(file)?, attention.head_len)?;
    Ok(AttentionSpec {
        rope: Some(rope),
        ..attention
    })
}

pub fn attention_without_positions(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let keys = file.keys;
    let heads = keys.size_in_layer("attention.head_count", layer, None)?;
    let kv_heads = keys.size_in_layer("attention.head_count_kv", layer, Some(heads))?;
    let head_len = keys.size_or("attention.key_length", file.width / heads)?;
    let is_fused = file.has(layer, "attn_qkv.weight");
    Ok(AttentionSpec {
        heads,
        kv_heads,
        head_len,
        projections: if is_fused {
            Projections::Fused
        } else {
            Projections::Separate
        },
        value_len: None,
        clamp: None,
        gate: None,
        qk_norm: None,
        value_norm_epsilon: None,
        rope: None,
        temperature: None,
        temperature_offset: 0,
        alibi_exponent: None,
        score_scale: (head_len as f32).sqrt().recip(),
        score_cap: None,
        is_causal: file.is_causal,
        window: None,
        piece_len: None,
        indexer: None,
        has_sinks: false,
        kv_sharing: KvSharing::None,
    })
}

/// Describes RoPE on halves, over the whole head unless a key gives fewer channels.
pub fn rope(file: &ModelFile, rope: &RopeKeys, head_len: usize) -> Result<RopeSpec> {
    let rotated_len = file.keys.count("rope.dimension_count")?.unwrap_or(head_len);
    rope.spec(rotated_len, Pairing::Halves)
}

/// Describes norms on each head's query and key.
pub fn qk_norm(file: &ModelFile) -> QkNormSpec {
    QkNormSpec {
        query: file.norm("attn_q_norm"),
        key: file.norm("attn_k_norm"),
        span: QkNormSpan::Head,
    }
}

/// Gives a layer's window. Unless keys say otherwise, all layers but every `period`th have one.
pub fn window(
    file: &ModelFile,
    layer: usize,
    period: usize,
    default_len: usize,
) -> Result<Option<usize>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let keys = file.keys;
    let is_windowed = match keys.flag_in_layer(PATTERN, layer)? {
        Some(is_windowed) => is_windowed,
        None => !(layer + 1).is_multiple_of(keys.count(PATTERN)?.unwrap_or(period)),
    };
    let len = keys
        .tokens("attention.sliding_window")?
        .unwrap_or(default_len);
    Ok((is_windowed && len > 0).then_some(len))
}

/// Describes RoPE in a layer with a window, which has a base and a stretch of its own.
pub fn window_rope(
    file: &ModelFile,
    default_base: f32,
    stretch: f64,
    head_len: usize,
) -> Result<RopeSpec> {
    let mut keys = RopeKeys::read(file)?;
    keys.base = file
        .keys
        .nonzero("rope.freq_base_swa")?
        .unwrap_or(default_base);
    keys.stretch = stretch;
    rope(file, &keys, head_len)
}

/// Describes attention whose layers with a window have the same sizes as the others.
pub fn windowed_attention(
    file: &ModelFile,
    layer: usize,
    window: Option<usize>,
    default_base: f32,
    stretch: f64,
) -> Result<AttentionSpec> {
    if window.is_none() {
        return attention(file, layer);
    }
    let attention = attention_without_positions(file, layer)?;
    let rope = window_rope(file, default_base, stretch, attention.head_len)?;
    // llama.cpp reads these keys for every architecture, so a file with other values cannot be meant for us.
    file.keys
        .check_agrees("attention.key_length_swa", attention.head_len)?;
    file.keys
        .check_agrees("rope.dimension_count_swa", rope.rotated_len)?;
    Ok(AttentionSpec {
        window,
        rope: Some(rope),
        ..attention
    })
}

/// Describes a dense FFN with SwiGLU, or experts if the keys count some.
pub fn feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    if !has_experts(file)? {
        return Ok(dense_only());
    }
    Ok(FeedForwardSpec {
        dense: None,
        experts: Some(experts(file, layer, router(file)?)),
    })
}

pub fn has_experts(file: &ModelFile) -> Result<bool> {
    file.keys.is_positive("expert_count")
}

pub fn dense_only() -> FeedForwardSpec {
    FeedForwardSpec {
        dense: Some(dense("")),
        experts: None,
    }
}

/// Describes a dense FFN that has only `ffn_up` and `ffn_down`.
pub fn ungated(activation: Activation) -> FeedForwardSpec {
    let mut dense = dense("");
    dense.mlp.gate = Gate::None;
    dense.mlp.activation = activation;
    FeedForwardSpec {
        dense: Some(dense),
        experts: None,
    }
}

/// Describes an MLP with SwiGLU whose tensors' names end in `suffix`.
pub fn dense(suffix: &'static str) -> DenseSpec {
    DenseSpec {
        mlp: MlpSpec {
            suffix,
            gate: Gate::Separate,
            activation: Activation::Silu,
        },
        output_gate: None,
        post_norm: None,
    }
}

/// Describes a shared expert, if the keys give it a count or a width.
pub fn shared_expert(file: &ModelFile) -> Result<Option<DenseSpec>> {
    let keys = file.keys;
    let is_there = keys.is_positive("expert_shared_count")?
        || keys.is_positive("expert_shared_feed_forward_length")?;
    Ok(is_there.then(|| dense("_shexp")))
}

pub fn experts(file: &ModelFile, layer: usize, router: RouterSpec) -> ExpertsSpec {
    let is_fused = file.has(layer, "ffn_gate_up_exps.weight");
    let gate = if is_fused {
        Gate::Fused("ffn_gate_up")
    } else {
        Gate::Separate
    };
    ExpertsSpec {
        mlp: MlpSpec {
            suffix: "_exps",
            gate,
            activation: Activation::Silu,
        },
        router,
        norm: None,
        router_input: RouterInput::Normed,
        weighs_inputs: false,
        space: None,
        post_norm: None,
    }
}

/// Describes a softmax router whose weights add up to 1.
pub fn router(file: &ModelFile) -> Result<RouterSpec> {
    let keys = file.keys;
    let mut router = RouterSpec {
        experts: keys.size("expert_count")?,
        used: keys.size("expert_used_count")?,
        gating: Gating::Softmax,
        bias: None,
        table: None,
        groups: None,
        is_normalised: true,
        scale: 1.0,
    };
    if let Some(count @ 2..) = keys.count("expert_group_count")? {
        router.groups = Some(ExpertGroups {
            count,
            used: keys.size("expert_group_used_count")?,
        });
    }
    Ok(router)
}

pub fn stored_gating(file: &ModelFile) -> Result<Option<Gating>> {
    match file.keys.count("expert_gating_func")? {
        None | Some(0) => Ok(None),
        Some(1) => Ok(Some(Gating::Softmax)),
        Some(2) => Ok(Some(Gating::Sigmoid)),
        Some(3) => Ok(Some(Gating::SoftmaxOfChosen)),
        Some(4) => Ok(Some(Gating::RootOfSoftplus)),
        Some(other) => bail!("expert gating function {other} is not supported"),
    }
}
