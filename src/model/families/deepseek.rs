//! DeepSeek-V2 to V3.2, and other models with their latent attention (MLA), such as Kimi K2, GLM-5 and Mistral 4.

use anyhow::{Result, ensure};

use super::moe::ROUTER_BIAS;
use super::rope::{RopeKeys, mscale};
use super::{ModelFile, moe, plain};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    EndsSpec, FeedForwardSpec, Gating, IndexerSpec, LayerSpec, MixerSpec, MlaSpec, NormKind,
    NormSpec, NormTensors, RopeSpec, RopeType, RouterSpec, SelectionSpec, Temperature,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("deepseek2", deepseek2).predicting(plain::mtp_after_norm),
    Architecture::new("deepseek32", deepseek32).predicting(plain::mtp_after_norm),
    Architecture::new("glm-dsa", glm_dsa).predicting(plain::mtp_after_norm),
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

fn deepseek32(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut rope = RopeKeys::read(file)?;
    let multiplier = yarn_multiplier(file)?;
    rope.divide_mscale(multiplier);
    let mut attention = yarn_attention(file, layer, &rope, multiplier)?;
    attention.indexer = Some(indexer(file, None)?);
    attention.selection = selection(file, layer, rope.spec(attention.rope_dim, RopeType::Neox)?)?;
    with_experts(file, layer, attention, Gating::Sigmoid)
}

fn glm_dsa(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let rope = RopeKeys::read(file)?;
    let mut attention = yarn_attention(file, layer, &rope, 0.0)?;
    let indexer_rope = rope.spec(attention.rope_dim, RopeType::Normal)?;
    attention.selection = selection(file, layer, indexer_rope)?;
    attention.indexer = Some(indexer(file, None)?);
    if !runs_own_indexer(file, layer)? {
        attention.indexer = Some(IndexerSpec::Reused);
    }
    with_experts(file, layer, attention, Gating::Sigmoid)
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

fn with_experts(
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
    let keys = file.keys;
    let heads = keys.size_in_layer("attention.head_count", layer, None)?;
    let kv_lora_rank = keys.size("attention.kv_lora_rank")?;
    // In files with a matrix per head, the keys without `_mla` hold the sizes of the latent space.
    let has_stacked_heads = keys.is_positive("attention.key_length_mla")?
        && keys.is_positive("attention.value_length_mla")?;
    let suffix = if has_stacked_heads { "_mla" } else { "" };
    let usual_len = file.width / heads;
    let key_len = keys.size_or(&format!("attention.key_length{suffix}"), usual_len)?;
    let value_len = keys.size_or(&format!("attention.value_length{suffix}"), usual_len)?;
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
        selection: None,
    })
}

/// Describes MLA with RoPE on adjacent channels.
pub fn attention(file: &ModelFile, layer: usize, rope: &RopeKeys) -> Result<MlaSpec> {
    let mut attention = attention_without_positions(file, layer)?;
    attention.rope = Some(rope.spec(attention.rope_dim, RopeType::Normal)?);
    Ok(attention)
}

/// Describes MLA whose scores are multiplied by YaRN's mscale², which so covers the channels without RoPE too.
fn yarn_attention(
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
fn yarn_multiplier(file: &ModelFile) -> Result<f64> {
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

/// Describes the indexer's top-k selection, or `None` if it would keep every key. As in llama.cpp, prediction layers
/// attend to all keys.
fn selection(file: &ModelFile, layer: usize, rope: RopeSpec) -> Result<Option<SelectionSpec>> {
    let top_k = file.keys.size("attention.indexer.top_k")?;
    if file.options.context <= top_k || layer >= file.layers {
        return Ok(None);
    }
    ensure!(file.is_causal, "its indexer can only be causal");
    let key_norm = NormSpec {
        tensor: "indexer.k_norm",
        kind: NormKind::Layer,
        tensors: NormTensors::WeightAndBias,
        // No key holds this epsilon.
        epsilon: 1e-6,
    };
    Ok(Some(SelectionSpec {
        top_k,
        key_norm,
        rope,
    }))
}

pub fn indexer(file: &ModelFile, pool_len: Option<usize>) -> Result<IndexerSpec> {
    let keys = file.keys;
    Ok(IndexerSpec::Own {
        heads: keys.size("attention.indexer.head_count")?,
        head_dim: keys.size("attention.indexer.key_length")?,
        pool_len,
    })
}

/// Whether a layer runs its own indexer, if a key says so.
pub fn stored_indexer_type(file: &ModelFile, layer: usize) -> Result<Option<bool>> {
    const TYPES: &str = "attention.indexer.types";
    match file.keys.flag_in_layer(TYPES, layer)? {
        Some(is_own) => Ok(Some(is_own)),
        None => Ok(file.keys.count(TYPES)?.map(|for_all| for_all != 0)),
    }
}

/// From GLM-5.2 on, most layers reuse the top-k keys of an earlier layer's indexer.
fn runs_own_indexer(file: &ModelFile, layer: usize) -> Result<bool> {
    let keys = file.keys;
    // The key does not cover prediction layers.
    if layer >= file.layers {
        return Ok(file.has(layer, "indexer.proj.weight"));
    }
    if let Some(is_own) = stored_indexer_type(file, layer)? {
        return Ok(is_own);
    }
    // The first files of GLM-5.2 lack the key. llama.cpp knows them by their long context.
    let has_long_context = keys.tokens("context_length")?.unwrap_or(0) >= 1 << 20;
    Ok(!has_long_context || layer < 3 || layer % 4 == 2)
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
