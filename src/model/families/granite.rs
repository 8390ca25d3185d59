//! Granite and MiniCPM: Llama with scales on the embeddings, the attention scores, the residual branches and the
//! logits.

use anyhow::Result;

use super::rope::RopeKeys;
use super::{ModelFile, llama, moe, plain, windows};
use crate::model::Architecture;
use crate::model::spec::{AttentionSpec, EndsSpec, Gate, LayerSpec, MixerSpec};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("granite", granite).with_ends(ends),
    Architecture::new("granitemoe", granite).with_ends(ends),
    Architecture::new("granite_swa", granite_swa).with_ends(ends),
    Architecture::new("minicpm", minicpm).with_ends(minicpm_ends),
];

pub fn ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_scale: file.keys.nonzero("embedding_scale")?.unwrap_or(1.0),
        // The key holds a divisor.
        logit_scale: file.keys.nonzero("logit_scale")?.unwrap_or(1.0).recip(),
        ..plain::ends(file)?
    })
}

fn granite(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = attention(file, layer)?;
    layer_with(file, layer, MixerSpec::Attention(attention))
}

pub fn attention(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let keys = file.keys;
    let mut attention = llama::attention(file, layer, &RopeKeys::read(file)?)?;
    if let Some(scale) = keys.nonzero("attention.scale")? {
        attention.score_scale = scale;
    }
    // The converter uses this key to say whether the model has positions at all.
    if keys.flag("rope.scaling.finetuned")? == Some(false) {
        attention.rope = None;
    }
    Ok(attention)
}

pub fn layer_with(file: &ModelFile, layer: usize, mixer: MixerSpec) -> Result<LayerSpec> {
    let mut ffn = plain::feed_forward(file, layer)?;
    if ffn.experts.is_some() {
        ffn.dense = moe::shared_expert(file)?;
    }
    let scale = file.keys.nonzero("residual_scale")?.unwrap_or(1.0);
    Ok(plain::layer(file, mixer, "ffn_norm", ffn).with_residual_scale(scale))
}

/// It has attention sinks, and keys list the layers with a sliding window and those with RoPE.
fn granite_swa(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let has_rope = keys
        .flag_in_layer("attention.rope_pattern", layer)?
        .unwrap_or(true);
    let mut attention = llama::usual_attention(file, layer)?
        .with_window(file, windows::listed(file, layer)?)?
        .with_rope_only_if(has_rope);
    attention.has_sinks = true;
    if let Some(scale) = keys.nonzero("attention.scale")? {
        attention.score_scale = scale;
    }
    let mut ffn = plain::feed_forward(file, layer)?;
    if ffn.experts.is_some() {
        ffn.dense = moe::shared_expert(file)?;
        ffn = ffn.with_dense_gate(Gate::Fused("ffn_up"));
    }
    let scale = keys.nonzero("residual_scale")?.unwrap_or(1.0);
    Ok(plain::block(file, attention, ffn).with_residual_scale(scale))
}

fn minicpm_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_scale: minicpm_factor(file, "embedding_scale", 12.0)?,
        logit_scale: minicpm_factor(file, "logit_scale", 256.0 / file.width as f32)?.recip(),
        ..plain::ends(file)?
    })
}

fn minicpm(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let scale = minicpm_factor(file, "residual_scale", 1.4 / (file.layers as f32).sqrt())?;
    let attention = llama::usual_attention(file, layer)?;
    Ok(plain::block(file, attention, plain::feed_forward(file, layer)?).with_residual_scale(scale))
}

/// The first MiniCPM files have no keys for their scales. A stored 0 means 1.
fn minicpm_factor(file: &ModelFile, key: &str, default: f32) -> Result<f32> {
    let factor = file.keys.number(key)?.unwrap_or(default);
    Ok(if factor == 0.0 { 1.0 } else { factor })
}
