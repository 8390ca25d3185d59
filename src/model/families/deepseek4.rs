//! DeepSeek-V4: hyper-connections (mHC), and attention over compressed keys and values.

use anyhow::{Context, Result, bail, ensure};

use super::moe::ROUTER_BIAS;
use super::rope::RopeKeys;
use super::{ModelFile, moe, plain, sparse_latent};
use crate::gguf::{Value, name_in_layer};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    CompressedSpec, CompressorSpec, EndsSpec, FeedForwardSpec, Gating, GroupedOutputSpec,
    HyperMixing, HyperSpec, IndexerKeys, IndexerSpec, LayerSpec, MixerSpec, OperatorSpec,
    PoolsSpec, Reads, RopeSpec, RopeType, RouterSpec, StreamsEnd,
};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("deepseek4", deepseek4)
    .with_ends(ends)
    .ignoring(IMAGE_BIAS)
    .predicting(plain::mtp_before_norm)
    .with_prediction_layers_if_stored()];

/// The router's bias for the tokens of images.
pub const IMAGE_BIAS: &[&str] = &["exp_probs_b_vl.bias"];
pub const RATIOS: &str = "attention.compress_ratios";

/// Tokens per compressed key in compressed sparse attention (CSA), and in heavily compressed attention (HCA).
const CSA_RATIO: usize = 4;
const HCA_RATIO: usize = 128;

fn ends(file: &ModelFile) -> Result<EndsSpec> {
    let hyper = hyper_connection(file, "output_hc", sinkhorn(file)?)?;
    plain::ends_with_streams(file, StreamsEnd::Hyper(hyper))
}

fn deepseek4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = attention(file, layer)?;
    attention.pools = pools(file, layer, &attention.rope)?;
    let spec = plain::layer(
        file,
        MixerSpec::Compressed(attention),
        "ffn_norm",
        feed_forward(file, layer)?,
    );
    with_hyper_connections(file, spec, sinkhorn(file)?, false)
}

/// Describes the attention, yet without its pools.
pub fn attention(file: &ModelFile, layer: usize) -> Result<CompressedSpec> {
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

    let per_group = file
        .gguf
        .tensor(&name_in_layer(layer, "attn_output_a.weight"));
    Ok(CompressedSpec {
        heads,
        head_dim,
        window: keys.size("attention.sliding_window")?,
        query_norm: file.norm("attn_q_a_norm"),
        head_norm_epsilon: Some(file.epsilon),
        kv_norm: file.norm("attn_kv_a_norm"),
        rope: rope(file, rotary_dim, ratio(file, layer)? > 0)?,
        pools: None,
        output: GroupedOutputSpec {
            groups: keys.size("attention.output_group_count")?,
            rank: keys.size("attention.output_lora_rank")?,
            is_stacked: per_group.is_some_and(|tensor| tensor.shape.get(2) > Some(&1)),
        },
    })
}

/// Reads the tokens per pool, or 0 in a layer without pools.
pub fn ratio(file: &ModelFile, layer: usize) -> Result<usize> {
    let ratio = file.keys.element(RATIOS, layer, Value::as_usize)?;
    ratio.with_context(|| file.keys.missing(RATIOS))
}

fn pools(file: &ModelFile, layer: usize, rope: &RopeSpec) -> Result<Option<PoolsSpec>> {
    let ratio = ratio(file, layer)?;
    let compressor = |[values, gates, ape, norm]: [&'static str; 4]| CompressorSpec {
        overlaps: ratio == CSA_RATIO,
        gates: Some(gates),
        ape: Some(ape),
        pool_norm: Some(file.norm(norm)),
        ..CompressorSpec::mean(values, ratio)
    };
    let indexer = match ratio {
        0 => return Ok(None),
        CSA_RATIO => {
            let keys = compressor([
                "indexer_compressor_kv",
                "indexer_compressor_gate",
                "indexer_compressor_ape",
                "indexer_compressor_norm",
            ]);
            Some(IndexerSpec {
                rope: Some(rope.clone()),
                ..sparse_latent::indexer_with(file, IndexerKeys::Own(keys))?
            })
        }
        HCA_RATIO => None,
        _ => bail!(
            "key {} is {ratio} in layer {layer}, not 0, {CSA_RATIO} or {HCA_RATIO}",
            file.keys.full(RATIOS)
        ),
    };
    Ok(Some(PoolsSpec {
        ratio,
        compressor: Some(compressor([
            "attn_compressor_kv",
            "attn_compressor_gate",
            "attn_compressor_ape",
            "attn_compressor_norm",
        ])),
        shared_key_norm: None,
        indexer,
    }))
}

/// Only layers with pools see beyond their window, so only they get RoPE scaling, and a base of their own.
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
        is_at_end: true,
        ..rope.spec(rotary_dim, RopeType::Normal)?
    })
}

pub fn feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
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
pub fn activation(limit: Option<f32>) -> Activation {
    match limit {
        Some(limit) if limit > 1e-6 => Activation::SiluOfClamped { limit },
        _ => Activation::Silu,
    }
}

/// Published models have 20. The limit keeps a damaged key from stalling a run.
const MAX_SINKHORN_ITERATIONS: usize = 1000;

pub fn sinkhorn(file: &ModelFile) -> Result<HyperMixing> {
    const ITERATIONS: &str = "hyper_connection.sinkhorn_iterations";
    let keys = file.keys;
    let iterations = keys.size(ITERATIONS)?;
    ensure!(
        iterations <= MAX_SINKHORN_ITERATIONS,
        "key {} is {iterations}, more than {MAX_SINKHORN_ITERATIONS}",
        keys.full(ITERATIONS)
    );
    Ok(HyperMixing::Sinkhorn { iterations })
}

pub fn hyper_connection(
    file: &ModelFile,
    prefix: &'static str,
    mixing: HyperMixing,
) -> Result<HyperSpec> {
    Ok(HyperSpec {
        prefix,
        norm_epsilon: file.epsilon,
        epsilon: file.keys.required_number("hyper_connection.epsilon")?,
        mixing,
        lags: false,
    })
}

/// Connects a layer's mixer through `hc_attn`, and its FFN through `hc_ffn`.
pub fn with_hyper_connections(
    file: &ModelFile,
    mut layer: LayerSpec,
    mixing: HyperMixing,
    lags: bool,
) -> Result<LayerSpec> {
    for sublayer in &mut layer.sublayers {
        let prefix = match sublayer.operator {
            OperatorSpec::Mixer(_) => "hc_attn",
            _ => "hc_ffn",
        };
        sublayer.reads = Reads::Hyper(HyperSpec {
            lags,
            ..hyper_connection(file, prefix, mixing)?
        });
    }
    Ok(layer)
}
