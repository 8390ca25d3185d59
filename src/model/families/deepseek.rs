//! DeepSeek-V2 and V3, and the models that took their design, such as Kimi K2 and GLM-4.7-Flash.

use anyhow::{Result, ensure};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::plain::{self, ROUTER_BIAS};
use super::rope::{RopeKeys, growth};
use crate::model::spec::{
    FeedForwardSpec, Gating, LatentSpec, LayerSpec, MixerSpec, Pairing, RouterSpec, Temperature,
};

pub const ARCHITECTURES: &[Architecture] =
    &[Architecture::new("deepseek2", deepseek2).with_prediction_layers()];

fn deepseek2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = latent_attention(file, layer)?;
    let gating = if is_early_glm_flash(file) {
        Gating::Sigmoid
    } else {
        Gating::Softmax
    };
    let ffn = feed_forward(file, layer, gating)?;
    Ok(plain::layer(
        file,
        MixerSpec::Latent(attention),
        "ffn_norm",
        ffn,
    ))
}

fn latent_attention(file: &ModelFile, layer: usize) -> Result<LatentSpec> {
    let keys = file.keys;
    let heads = keys.size_in_layer("attention.head_count", layer, None)?;
    let latent_len = keys.size("attention.kv_lora_rank")?;
    // Files with a matrix per head keep the sizes of the latent space under the usual keys.
    let has_stacked_heads = keys.is_positive("attention.key_length_mla")?
        && keys.is_positive("attention.value_length_mla")?;
    let suffix = if has_stacked_heads { "_mla" } else { "" };
    let key_len = keys.size(&format!("attention.key_length{suffix}"))?;
    let value_len = keys.size(&format!("attention.value_length{suffix}"))?;
    let rotated_len = keys.size("rope.dimension_count")?;
    ensure!(
        rotated_len < key_len,
        "RoPE cannot turn {rotated_len} of a head's {key_len} channels"
    );

    // YaRN's growth moves into the scores, so that it reaches the channels that do not turn too.
    let mut rope = RopeKeys::read(file)?;
    let multiplier = f64::from(
        keys.number("rope.scaling.yarn_log_multiplier")?
            .unwrap_or(0.0),
    );
    if multiplier != 0.0 {
        rope.set_yarn_growth(1.0);
    }
    let score_growth = growth(rope.stretch, 1.0) * growth(rope.stretch, 10.0 * multiplier);
    let score_factor = (rope.magnitude * score_growth).powi(2) as f32;

    let period = keys
        .tokens("attention.temperature_length")?
        .filter(|&period| period > 0);
    let period = period.unwrap_or(rope.stored_context);
    let temperature = keys
        .number("attention.temperature_scale")?
        .map(|scale| Temperature { scale, period });
    Ok(LatentSpec {
        heads,
        latent_len,
        nope_len: key_len - rotated_len,
        value_len,
        has_stacked_heads,
        query_norm: file.norm("attn_q_a_norm"),
        latent_norm: file.norm("attn_kv_a_norm"),
        rope: rope.spec(rotated_len, Pairing::Adjacent)?,
        temperature,
        score_scale: score_factor / (key_len as f32).sqrt(),
        is_causal: file.is_causal,
    })
}

/// The first layers are dense. The others have a shared expert, and a router that keys describe.
pub fn feed_forward(
    file: &ModelFile,
    layer: usize,
    default_gating: Gating,
) -> Result<FeedForwardSpec> {
    let keys = file.keys;
    let dense_layers = keys.count("leading_dense_block_count")?.unwrap_or(0);
    if layer < dense_layers || !plain::has_experts(file)? {
        return Ok(plain::dense_only());
    }
    let router = RouterSpec {
        gating: plain::stored_gating(file)?.unwrap_or(default_gating),
        bias: file.has(layer, ROUTER_BIAS).then_some(ROUTER_BIAS),
        is_normalised: keys.flag("expert_weights_norm")?.unwrap_or(false),
        scale: keys.nonzero("expert_weights_scale")?.unwrap_or(1.0),
        ..plain::router(file)?
    };
    Ok(FeedForwardSpec {
        dense: plain::shared_expert(file)?,
        experts: Some(plain::experts(file, layer, router)),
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
