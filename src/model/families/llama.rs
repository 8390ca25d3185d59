//! Llama and Mistral, and Mixtral, whose files are `llama` with experts.

use anyhow::{Result, ensure};

use super::rope::RopeKeys;
use super::{ModelFile, moe, plain, windows};
use crate::model::Architecture;
use crate::model::spec::{
    AttentionSpec, ExpertsSpec, FeedForwardSpec, Gating, LayerSpec, NormTensors, QkNormSpan,
    RopeSpec, RopeType, RouterSpec, Temperature,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("llama", llama),
    Architecture::new("mistral3", mistral3),
    Architecture::new("llama4", llama4),
];

fn llama(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = usual_attention(file, layer)?;
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

/// Describes Llama's layer without experts.
pub fn dense(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = usual_attention(file, layer)?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

/// Its keys set YaRN's betas and mscale, and an attention temperature that grows with the position.
fn mistral3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let mut overrides = file.options.rope;
    overrides.beta_fast = overrides
        .beta_fast
        .or(keys.number("rope.scaling.yarn_beta_fast")?);
    overrides.beta_slow = overrides
        .beta_slow
        .or(keys.number("rope.scaling.yarn_beta_slow")?);
    let mut rope = RopeKeys::read_with(file, overrides)?;
    if let Some(multiplier) = keys.number("rope.scaling.yarn_log_multiplier")? {
        rope.divide_mscale(multiplier.into());
    }
    let mut attention = attention(file, layer, &rope)?;
    if let Some(scale) = keys.number("attention.temperature_scale")? {
        attention.temperature = Some(Temperature {
            scale,
            period: rope.stored_context,
        });
    }
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

/// Describes attention with RoPE on adjacent channels, for which the converter has permuted the weights.
pub fn attention(file: &ModelFile, layer: usize, rope: &RopeKeys) -> Result<AttentionSpec> {
    let mut attention = plain::attention_without_positions(file, layer)?;
    attention.rope = Some(RopeSpec {
        rope_type: RopeType::Normal,
        factors: rope.factors_if_present(file),
        ..plain::rope(file, rope, attention.head_dim)?
    });
    Ok(attention)
}

/// Describes [`attention`] with the file's own RoPE.
pub fn usual_attention(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    attention(file, layer, &RopeKeys::read(file)?)
}

/// Every fourth layer has full attention without RoPE. The others have chunked attention.
fn llama4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    // No key holds these.
    const CHUNK_SIZE: usize = 8192;
    const TEMPERATURE: Temperature = Temperature {
        scale: 0.1,
        period: 8192,
    };

    let keys = file.keys;
    ensure!(
        keys.tokens("attention.sliding_window")? != Some(0),
        "key {} is 0, which llama.cpp cannot run either",
        keys.full("attention.sliding_window")
    );
    let chunk_size = windows::before_full_layer(file, layer, 4, CHUNK_SIZE)?.map(|_| CHUNK_SIZE);
    let mut attention = windows::with_stored_rope(file, layer, chunk_size)?
        .with_rope_type(RopeType::Normal)
        .with_factors(file)?;
    attention.window = None;
    attention.chunk_size = chunk_size;
    if (layer + 1).is_multiple_of(4) {
        attention.rope = None;
        attention.temperature = Some(TEMPERATURE);
        attention.temperature_offset = 1;
    } else if keys.size("expert_count")? != 128 {
        // Maverick, which is told by its 128 experts, has no QK norm.
        attention = attention.with_qk_norm_of(file, QkNormSpan::HeadAfterRope, NormTensors::None);
    }
    let ffn = llama4_feed_forward(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

fn llama4_feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    if !moe::ends_period(file, layer)? {
        return Ok(plain::dense_only());
    }
    let router = RouterSpec {
        gating: Gating::Sigmoid,
        is_normalised: false,
        ..moe::router(file)?
    };
    Ok(FeedForwardSpec {
        dense: Some(plain::dense("_shexp")),
        experts: Some(ExpertsSpec {
            weighs_inputs: true,
            ..moe::experts(file, layer, router)
        }),
    })
}
