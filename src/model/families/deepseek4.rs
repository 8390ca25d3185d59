//! DeepSeek-V4: hyper-connections (mHC), and attention over compressed keys and values.

use anyhow::{Context, Result, bail, ensure};

use super::moe::ROUTER_BIAS;
use super::rope::RopeKeys;
use super::{ModelFile, moe, plain};
use crate::gguf::{Value, name_in_layer};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    CompressedIndexerSpec, CompressedSpec, CompressorSpec, EndsSpec, FeedForwardSpec, Gating,
    GroupedOutputSpec, HyperSpec, LayerSpec, MixerSpec, OperatorSpec, Reads, RopeSpec, RopeType,
    RouterSpec, StreamsEnd,
};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("deepseek4", deepseek4)
    .with_ends(ends)
    .predicting(plain::mtp_before_norm)
    .with_prediction_layers_if_stored()];

/// Tokens per compressed key in compressed sparse attention (CSA), and in heavily compressed attention (HCA).
const CSA_RATIO: usize = 4;
const HCA_RATIO: usize = 128;

fn ends(file: &ModelFile) -> Result<EndsSpec> {
    let hyper = hyper_connection(file, "output_hc")?;
    plain::ends_with_streams(file, StreamsEnd::Hyper(hyper))
}

fn deepseek4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = MixerSpec::Compressed(attention(file, layer)?);
    let ffn = feed_forward(file, layer)?;
    with_hyper_connections(file, plain::layer(file, attention, "ffn_norm", ffn))
}

fn attention(file: &ModelFile, layer: usize) -> Result<CompressedSpec> {
    let keys = file.keys;
    ensure!(
        file.is_causal,
        "its attention over pools can only be causal"
    );
    let heads = keys.size_in_layer("attention.head_count", layer, None)?;
    let head_dim = keys.size_or("attention.key_length", file.width / heads)?;
    let rotary_dim = keys.count("rope.dimension_count")?.unwrap_or(head_dim);
    // llama.cpp treats every layer as sliding-window attention, and so would follow these keys.
    keys.check_agrees("attention.key_length_swa", head_dim)?;
    keys.check_agrees("rope.dimension_count_swa", rotary_dim)?;

    let compressor = compressor(file, layer)?;
    let per_group = file
        .gguf
        .tensor(&name_in_layer(layer, "attn_output_a.weight"));
    Ok(CompressedSpec {
        heads,
        head_dim,
        window: keys.size("attention.sliding_window")?,
        query_norm: file.norm("attn_q_a_norm"),
        head_norm_epsilon: file.epsilon,
        kv_norm: file.norm("attn_kv_a_norm"),
        rope: rope(file, rotary_dim, compressor.is_some())?,
        compressor,
        output: GroupedOutputSpec {
            groups: keys.size("attention.output_group_count")?,
            rank: keys.size("attention.output_lora_rank")?,
            is_stacked: per_group.is_some_and(|tensor| tensor.shape.get(2) > Some(&1)),
        },
    })
}

fn compressor(file: &ModelFile, layer: usize) -> Result<Option<CompressorSpec>> {
    const KEY: &str = "attention.compress_ratios";
    let keys = file.keys;
    let ratio = keys.element(KEY, layer, Value::as_usize)?;
    let ratio = ratio.with_context(|| keys.missing(KEY))?;
    let indexer = match ratio {
        0 => return Ok(None),
        CSA_RATIO => Some(CompressedIndexerSpec {
            heads: keys.size("attention.indexer.head_count")?,
            head_dim: keys.size("attention.indexer.key_length")?,
            top_k: keys.size("attention.indexer.top_k")?,
        }),
        HCA_RATIO => None,
        _ => bail!(
            "key {} is {ratio} in layer {layer}, not 0, {CSA_RATIO} or {HCA_RATIO}",
            keys.full(KEY)
        ),
    };
    Ok(Some(CompressorSpec {
        ratio,
        overlaps: ratio == CSA_RATIO,
        norm: file.norm("attn_compressor_norm"),
        indexer,
    }))
}

/// Only layers with a compressor see beyond their window, so only they get RoPE scaling, and a base of their own.
fn rope(file: &ModelFile, rotary_dim: usize, is_compressed: bool) -> Result<RopeSpec> {
    const BASE: &str = "attention.compress_rope_freq_base";
    let mut rope = RopeKeys::read(file)?;
    if is_compressed {
        rope.base = file
            .keys
            .nonzero(BASE)?
            .with_context(|| file.keys.missing(BASE))?;
    } else {
        rope.scaling_factor = 1.0;
    }
    Ok(RopeSpec {
        magnitude: 1.0,
        ..rope.spec(rotary_dim, RopeType::Normal)?
    })
}

fn feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    let keys = file.keys;
    let is_hashed = layer < keys.count("hash_layer_count")?.unwrap_or(0);
    let router = RouterSpec {
        gating: moe::stored_gating(file)?.unwrap_or(Gating::SqrtSoftplus),
        bias: (!is_hashed).then_some(ROUTER_BIAS),
        table: is_hashed.then_some("ffn_gate_tid2eid.weight"),
        ..moe::scaled_router(file)?
    };
    let ffn = FeedForwardSpec {
        dense: Some(plain::dense("_shexp")),
        experts: Some(moe::experts(file, layer, router)),
    };
    with_clamps_before_silu(file, layer, ffn)
}

/// Clamps the gate before SiLU. The limit of a shared expert or dense FFN defaults to that of the routed experts.
pub fn with_clamps_before_silu(
    file: &ModelFile,
    layer: usize,
    mut ffn: FeedForwardSpec,
) -> Result<FeedForwardSpec> {
    let keys = file.keys;
    let limit = keys.number_in_layer("swiglu_clamp_exp", layer)?;
    let shared_limit = keys.number_in_layer("swiglu_clamp_shexp", layer)?.or(limit);
    if let Some(experts) = &mut ffn.experts {
        experts.mlp.activation = activation(limit);
    }
    if let Some(dense) = &mut ffn.dense {
        dense.mlp.activation = activation(shared_limit);
    }
    Ok(ffn)
}

/// As in llama.cpp, a limit near 0 means no clamp.
fn activation(limit: Option<f32>) -> Activation {
    match limit {
        Some(limit) if limit > 1e-6 => Activation::SiluOfClamped { limit },
        _ => Activation::Silu,
    }
}

/// Published models have 20. The limit keeps a damaged key from stalling a run.
const MAX_SINKHORN_ITERATIONS: usize = 1000;

fn hyper_connection(file: &ModelFile, prefix: &'static str) -> Result<HyperSpec> {
    const EPSILON: &str = "hyper_connection.epsilon";
    const ITERATIONS: &str = "hyper_connection.sinkhorn_iterations";
    let keys = file.keys;
    let sinkhorn_iterations = keys.size(ITERATIONS)?;
    ensure!(
        sinkhorn_iterations <= MAX_SINKHORN_ITERATIONS,
        "key {} is {sinkhorn_iterations}, more than {MAX_SINKHORN_ITERATIONS}",
        keys.full(ITERATIONS)
    );
    Ok(HyperSpec {
        prefix,
        norm_epsilon: file.epsilon,
        epsilon: keys.required_number(EPSILON)?,
        sinkhorn_iterations,
    })
}

/// Connects a layer's mixer through `hc_attn`, and its FFN through `hc_ffn`.
pub fn with_hyper_connections(file: &ModelFile, mut layer: LayerSpec) -> Result<LayerSpec> {
    for sublayer in &mut layer.sublayers {
        let prefix = match sublayer.operator {
            OperatorSpec::Mixer(_) => "hc_attn",
            _ => "hc_ffn",
        };
        sublayer.reads = Reads::Hyper(hyper_connection(file, prefix)?);
    }
    Ok(layer)
}
