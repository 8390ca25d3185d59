//! DeepSeek-V2 and V3, and other models with their latent attention (MLA), such as Kimi K2 and Mistral 4.

use anyhow::{Result, ensure};

use super::moe::ROUTER_BIAS;
use super::rope::{RopeKeys, mscale};
use super::{ModelFile, moe, plain};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    EndsSpec, FeedForwardSpec, Gating, KvSharing, LayerSpec, MixerSpec, MlaSpec, RopeSpec,
    RopeType, RouterSpec, Temperature,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("deepseek2", deepseek2).predicting(plain::mtp_after_norm),
    Architecture::new("mistral4", mistral4).with_prediction_layers(),
    Architecture::new("minicpm3", minicpm3).with_ends(minicpm3_ends),
    Architecture::new("plm", plm),
];

fn deepseek2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut rope = RopeKeys::read(file)?;
    let multiplier = yarn_multiplier(file)?;
    if multiplier != 0.0 {
        rope.set_mscale(1.0);
    }
    let attention = MlaSpec {
        temperature: temperature(file, &rope)?,
        ..yarn_attention(file, layer, &rope, multiplier)?
    };
    let gating = if is_early_glm_flash(file) {
        Gating::Sigmoid
    } else {
        Gating::Softmax
    };
    with_experts(file, layer, attention, gating)
}

fn mistral4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut rope = RopeKeys::read(file)?;
    let multiplier = yarn_multiplier(file)?;
    rope.divide_mscale(multiplier);
    let attention = MlaSpec {
        temperature: temperature(file, &rope)?,
        ..yarn_attention(file, layer, &rope, multiplier)?
    };
    with_experts(file, layer, attention, Gating::Softmax)
}

/// MiniCPM3's files have no keys for its scales, so these are the published model's, as in llama.cpp.
fn minicpm3_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_scale: 12.0,
        logit_scale: 256.0 / file.width as f32,
        ..plain::ends(file)?
    })
}

fn minicpm3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = attention_without_positions(file, layer)?;
    let rope = RopeKeys::read(file)?;
    attention.rope = Some(RopeSpec {
        factors: rope.factors_if_present(file),
        ..rope.spec(attention.rope_dim, RopeType::Neox)?
    });
    let mixer = MixerSpec::Latent(attention);
    let scale = 1.4 / (file.layers as f32).sqrt();
    Ok(plain::layer(file, mixer, "ffn_norm", plain::dense_only()).with_residual_scale(scale))
}

fn plm(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = MixerSpec::Latent(attention(file, layer, &RopeKeys::read(file)?)?);
    let ffn = plain::ungated(Activation::ReluSquared);
    Ok(plain::layer(file, mixer, "ffn_norm", ffn))
}

pub fn with_experts(
    file: &ModelFile,
    layer: usize,
    attention: MlaSpec,
    default_gating: Gating,
) -> Result<LayerSpec> {
    let ffn = feed_forward(file, layer, default_gating)?;
    let mixer = MixerSpec::Latent(attention);
    Ok(plain::layer(file, mixer, "ffn_norm", ffn))
}

/// Describes MLA without RoPE.
pub fn attention_without_positions(file: &ModelFile, layer: usize) -> Result<MlaSpec> {
    attention_sized_by(file, layer, "")
}

/// The same, with the sizes from the keys that have this `end`.
pub fn attention_sized_by(file: &ModelFile, layer: usize, end: &str) -> Result<MlaSpec> {
    let keys = file.keys;
    let heads = keys.size_in_layer("attention.head_count", layer, None)?;
    let kv_lora_rank = keys.size(&format!("attention.kv_lora_rank{end}"))?;
    // In files with a matrix per head, the keys without `_mla` hold the sizes of the latent space.
    let has_stacked_heads = keys.is_positive("attention.key_length_mla")?
        && keys.is_positive("attention.value_length_mla")?;
    let suffix = if has_stacked_heads { "_mla" } else { "" };
    let usual_len = file.width / heads;
    let key_len = keys.size_or(&format!("attention.key_length{suffix}{end}"), usual_len)?;
    let value_len = keys.size_or(&format!("attention.value_length{suffix}{end}"), usual_len)?;
    let rope_dim = keys.count("rope.dimension_count")?.unwrap_or(key_len);
    ensure!(
        rope_dim <= key_len,
        "RoPE cannot turn {rope_dim} of a head's {key_len} channels"
    );
    Ok(MlaSpec {
        heads,
        kv_lora_rank,
        nope_dim: key_len - rope_dim,
        rope_dim,
        value_len,
        has_stacked_heads,
        query_norm: file.norm("attn_q_a_norm"),
        latent_norm: file.norm("attn_kv_a_norm"),
        rope: None,
        temperature: None,
        score_scale: (key_len as f32).sqrt().recip(),
        is_causal: file.is_causal,
        gate: None,
        indexer: None,
        window: None,
        rope_key_norm: None,
        has_sinks: false,
        has_ssmax: false,
        kv_sharing: KvSharing::None,
        cache_padding: 0,
    })
}

/// Describes MLA with RoPE on adjacent channels.
pub fn attention(file: &ModelFile, layer: usize, rope: &RopeKeys) -> Result<MlaSpec> {
    let mut attention = attention_without_positions(file, layer)?;
    attention.rope = Some(rope.spec(attention.rope_dim, RopeType::Normal)?);
    Ok(attention)
}

/// Describes MLA whose scores are multiplied by YaRN's mscale², which so covers the channels without RoPE too.
pub fn yarn_attention(
    file: &ModelFile,
    layer: usize,
    rope: &RopeKeys,
    yarn_multiplier: f64,
) -> Result<MlaSpec> {
    let attention = attention(file, layer, rope)?;
    let score_mscale =
        mscale(rope.scaling_factor, 1.0) * mscale(rope.scaling_factor, yarn_multiplier);
    let score_factor = (rope.magnitude * score_mscale).powi(2) as f32;
    Ok(MlaSpec {
        score_scale: score_factor / (attention.key_len() as f32).sqrt(),
        ..attention
    })
}

/// Reads YaRN's `mscale_all_dim`, of which the key holds a tenth.
pub fn yarn_multiplier(file: &ModelFile) -> Result<f64> {
    let stored = file.keys.number("rope.scaling.yarn_log_multiplier")?;
    Ok(10.0 * f64::from(stored.unwrap_or(0.0)))
}

fn temperature(file: &ModelFile, rope: &RopeKeys) -> Result<Option<Temperature>> {
    let keys = file.keys;
    let period = keys
        .tokens("attention.temperature_length")?
        .filter(|&period| period > 0);
    let period = period.unwrap_or(rope.stored_context);
    let scale = keys.number("attention.temperature_scale")?;
    Ok(scale.map(|scale| Temperature { scale, period }))
}

/// Describes DeepSeekMoE: dense leading layers, and then routed experts with a shared one.
pub fn feed_forward(
    file: &ModelFile,
    layer: usize,
    default_gating: Gating,
) -> Result<FeedForwardSpec> {
    if moe::is_leading(file, layer)? || !moe::has_experts(file)? {
        return Ok(plain::dense_only());
    }
    let router = RouterSpec {
        gating: moe::stored_gating(file)?.unwrap_or(default_gating),
        bias: file.has(layer, ROUTER_BIAS).then_some(ROUTER_BIAS),
        ..moe::scaled_router(file)?
    };
    Ok(FeedForwardSpec {
        dense: moe::shared_expert(file)?,
        experts: Some(moe::experts(file, layer, router)),
    })
}

/// The first GLM-4.7-Flash files lack the key for their gating function. llama.cpp knows them by their sizes.
fn is_early_glm_flash(file: &ModelFile) -> bool {
    let vocabulary = file
        .gguf
        .tensor("token_embd.weight")
        .and_then(|tensor| tensor.shape.get(1));
    matches!(file.layers, 47 | 48) && vocabulary == Some(&154_880)
}
