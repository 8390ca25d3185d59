//! EXAONE. From version 4 on, a model with sliding windows has RoPE only in the layers that have one.

use anyhow::Result;

use super::{ModelFile, moe, plain, windows};
use crate::model::Architecture;
use crate::model::spec::{AttentionSpec, LayerSpec, QkNormSpan};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("exaone", exaone),
    Architecture::new("exaone4", exaone4).with_prediction_layers(),
    Architecture::new("exaone-moe", with_experts).with_prediction_layers(),
];

fn exaone(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = attention(file, layer)?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn exaone4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    // llama.cpp gives sliding windows only to the 32B model, which it tells by its layer count.
    let attention = if file.layers == 64 {
        with_rope_in_windows(file, layer, 4096)?
    } else {
        attention(file, layer)?
    };
    let attention = attention.with_qk_norm(file, QkNormSpan::Head);
    Ok(plain::block(file, attention, plain::dense_only()).with_post_norms_only(file))
}

fn with_experts(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = with_rope_in_windows(file, layer, 128)?.with_qk_norm(file, QkNormSpan::Head);
    let ffn = moe::after_leading_layers(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

fn attention(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    plain::attention(file, layer)?.with_factors(file)
}

fn with_rope_in_windows(
    file: &ModelFile,
    layer: usize,
    default_len: usize,
) -> Result<AttentionSpec> {
    let window = windows::before_full_layer(file, layer, 4, default_len)?;
    Ok(attention(file, layer)?
        .with_window(file, window)?
        .with_rope_only_if(window.is_some()))
}
