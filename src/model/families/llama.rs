//! Llama and Mistral, and Mixtral, whose files are `llama` with experts.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::plain;
use super::rope::RopeKeys;
use crate::model::spec::{AttentionSpec, LayerSpec, MixerSpec, Pairing, RopeSpec, Temperature};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("llama", llama),
    Architecture::new("mistral3", mistral3),
];

fn llama(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = attention(file, layer, &RopeKeys::read(file)?)?;
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}

/// Its keys set YaRN's ramp and growth, and its queries grow with their position.
fn mistral3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let overrides = file.options.rope;
    let mut rope = RopeKeys::read(file)?;
    if let Some(beta) = overrides
        .beta_fast
        .or(keys.number("rope.scaling.yarn_beta_fast")?)
    {
        rope.yarn.beta_fast = beta.into();
    }
    if let Some(beta) = overrides
        .beta_slow
        .or(keys.number("rope.scaling.yarn_beta_slow")?)
    {
        rope.yarn.beta_slow = beta.into();
    }
    if let Some(multiplier) = keys.number("rope.scaling.yarn_log_multiplier")? {
        rope.divide_yarn_growth(multiplier.into());
    }
    let mut attention = attention(file, layer, &rope)?;
    if let Some(scale) = keys.number("attention.temperature_scale")? {
        attention.temperature = Some(Temperature {
            scale,
            period: rope.stored_context,
        });
    }
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}

/// The converter orders the channels so that RoPE turns neighbours.
pub fn attention(file: &ModelFile, layer: usize, rope: &RopeKeys) -> Result<AttentionSpec> {
    let attention = plain::attention_without_positions(file, layer)?;
    let rope = RopeSpec {
        pairing: Pairing::Adjacent,
        factors: rope.factors_if_present(file),
        ..plain::rope(file, rope, attention.head_len)?
    };
    Ok(AttentionSpec {
        rope: Some(rope),
        ..attention
    })
}
