//! Models whose keys list the layers that have a sliding window, and that need no file of their own.

use anyhow::Result;

use super::rope::RopeKeys;
use super::{ModelFile, deepseek4, moe, plain, windows};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    AttentionGate, AttentionSpec, LayerSpec, QkNormSpan, RopeSpec, RouterSpec,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("spark2_5", spark2_5),
    Architecture::new("flint", flint),
    Architecture::new("maple", maple),
    Architecture::new("kolibri1", kolibri1),
];

/// Describes attention whose sliding-window layers may have their own base and number of rotated channels.
fn attention(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let mut attention = plain::attention(file, layer)?;
    let window = windows::listed(file, layer)?;
    if window.is_some() {
        let keys = RopeKeys::read(file)?;
        let head_dim = attention.head_dim;
        attention.rope = Some(RopeSpec {
            rotary_dim: windows::rotary_dim(file, head_dim)?,
            ..windows::rope(file, keys.stored_base, keys.stored_scaling_factor, head_dim)?
        });
    }
    attention.with_window(file, window)
}

/// The same with normed queries and keys, and with no RoPE in layers of full attention.
fn with_rope_in_windows(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let attention = attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    let has_window = attention.window.is_some();
    Ok(attention.with_rope_only_if(has_window))
}

fn spark2_5(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = attention(file, layer)?;
    attention.gate = Some(AttentionGate::Sigmoid);
    let ffn = plain::dense_only().with_activation(Activation::Gelu);
    Ok(plain::block(file, attention, ffn))
}

fn flint(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let has_rope = file.keys.flag_in_layer("attention.rope_pattern", layer)?;
    let mut attention = plain::attention(file, layer)?
        .with_qk_norm(file, QkNormSpan::Head)
        .with_window(file, windows::listed(file, layer)?)?
        .with_rope_only_if(has_rope.unwrap_or(true));
    attention.has_sinks = true;
    Ok(plain::block(
        file,
        attention,
        moe::after_leading_layers(file, layer)?,
    ))
}

fn maple(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let ffn = moe::experts_only(file, layer, moe::router(file)?);
    let ffn = deepseek4::with_clamps_before_silu(file, layer, ffn)?;
    Ok(plain::block(file, with_rope_in_windows(file, layer)?, ffn))
}

fn kolibri1(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let router = RouterSpec {
        selects_by_logits: true,
        scale: 1.0,
        ..moe::keyed_router(file, layer)?
    };
    let ffn = moe::with_shared_expert(file, layer, router)?;
    Ok(plain::block(file, with_rope_in_windows(file, layer)?, ffn).with_post_norms(file))
}
