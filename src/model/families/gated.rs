//! Models with gated attention, QK norms, and a sliding window in most layers.

use anyhow::Result;

use super::rope::{DEFAULT_BASE, RopeKeys};
use super::{ModelFile, gemma, moe, plain, windows};
use crate::model::Architecture;
use crate::model::spec::{
    AttentionGate, EndsSpec, LayerSpec, NormSpec, NormTensors, QkNormSpan, RopeFactors, RopeSpec,
    RopeType,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("muse-glimmer", muse_glimmer).with_ends(muse_glimmer_ends),
    Architecture::new("afmoe", afmoe).with_ends(gemma::scaled_ends),
    Architecture::new("laguna", laguna),
    Architecture::new("step35", step35)
        .predicting(plain::mtp_before_norm)
        .ignoring(plain::QKV_BIASES_AND_DENSE_FFN),
];

fn muse_glimmer_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_norm: Some(NormSpec {
            tensors: NormTensors::None,
            ..file.norm("")
        }),
        logit_scale: file.keys.required_number("logit_scale")?,
        logit_cap: gemma::soft_cap(file, "final_logit_softcapping", 30.0)?,
        ..plain::ends(file)?
    })
}

fn muse_glimmer(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 4, 0)?;
    let base = RopeKeys::read(file)?.stored_base;
    let mut attention = windows::attention(file, layer, window, base, 1.0)?
        .with_rope_type(RopeType::Normal)
        .with_rope_only_if(window.is_some())
        .with_qk_norm(file, QkNormSpan::Head);
    attention.gate = Some(AttentionGate::Sigmoid);
    // No key holds this epsilon.
    let post_norm = NormSpec {
        epsilon: 1e-8,
        ..file.norm("")
    };
    Ok(plain::block(file, attention, plain::dense_only()).with_post_norms_like(post_norm))
}

fn afmoe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 4, 0)?;
    let mut attention = windows::with_stored_rope(file, layer, window)?
        .with_rope_only_if(!(layer + 1).is_multiple_of(4))
        .with_qk_norm(file, QkNormSpan::Head);
    attention.gate = Some(AttentionGate::Sigmoid);
    let ffn = moe::after_leading_layers(file, layer)?;
    Ok(plain::block(file, attention, ffn).with_post_norms(file))
}

/// Its sliding-window layers have their own RoPE, without YaRN.
fn laguna(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    attention.gate = Some(AttentionGate::Softplus);
    let window = windows::after_full_layer(file, layer, 4)?;
    if window.is_some() {
        let mut rope = RopeKeys::read(file)?.unscaled();
        rope.base = file
            .keys
            .nonzero("rope.freq_base_swa")?
            .unwrap_or(rope.stored_base);
        let rotary_dim = windows::rotary_dim(file, attention.head_dim)?;
        attention.rope = Some(rope.spec(rotary_dim, RopeType::Neox)?);
    }
    let ffn = moe::after_leading_layers(file, layer)?;
    let attention = attention.with_window(file, window)?;
    Ok(plain::block(file, attention, ffn))
}

fn step35(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention_without_positions(file, layer)?;
    let window = windows::listed(file, layer)?;
    attention.rope = Some(step35_rope(file, window.is_some(), attention.head_dim)?);
    if file.has(layer, "attn_q_norm.weight") {
        attention = attention.with_qk_norm(file, QkNormSpan::Head);
    }
    if file.has(layer, "attn_gate.weight") {
        attention.gate = Some(AttentionGate::Sigmoid);
    }
    let ffn = moe::wherever_stored(file, layer)?.with_clamps(file, layer)?;
    let attention = attention.with_window(file, window)?;
    Ok(plain::block(file, attention, ffn))
}

/// Full-attention layers rotate half as many channels as the key says, and only they have frequency factors.
fn step35_rope(file: &ModelFile, has_window: bool, head_dim: usize) -> Result<RopeSpec> {
    let in_windows = windows::rotary_dim(file, head_dim)?;
    if has_window {
        return Ok(RopeSpec {
            rotary_dim: in_windows,
            ..windows::rope(file, DEFAULT_BASE, 1.0, head_dim)?
        });
    }
    let mut rope = plain::rope(file, &RopeKeys::read(file)?, head_dim)?;
    rope.rotary_dim /= 2;
    rope.factors = RopeFactors::PaddedIfPresent {
        len: in_windows / 2,
    };
    Ok(rope)
}
