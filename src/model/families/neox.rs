//! GPT-NeoX and the other models that have RoPE on halves and still use LayerNorm.

use anyhow::{Context, Result};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{plain, routing};
use crate::kernels::Activation;
use crate::model::spec::{LayerSpec, MixerSpec, NormTensors, QkNormSpan};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("gptneox", gptneox).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("falcon", falcon).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("stablelm", stablelm).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("starcoder2", with_gelu).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("codeshell", with_gelu).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("nemotron", with_squared_relu).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("jais2", with_squared_relu).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("orion", orion).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("dbrx", dbrx).with_layer_norm(NormTensors::Weight),
];

fn with_gelu(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    Ok(plain::block(
        file,
        attention,
        plain::ungated(Activation::Gelu),
    ))
}

fn with_squared_relu(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    Ok(plain::block(
        file,
        attention,
        plain::ungated(Activation::ReluSquared),
    ))
}

fn gptneox(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    const KEY: &str = "use_parallel_residual";
    let is_parallel = file
        .keys
        .flag(KEY)?
        .with_context(|| file.keys.missing(KEY))?;
    let spec = with_gelu(file, layer)?;
    Ok(if is_parallel {
        spec.in_parallel()
    } else {
        spec
    })
}

/// Both halves read `attn_norm`, unless attention has a second norm for itself.
fn falcon(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = MixerSpec::Attention(plain::attention(file, layer)?);
    let mut spec = plain::layer(file, mixer, "attn_norm", plain::ungated(Activation::Gelu));
    if file.has(layer, "attn_norm_2.weight") {
        spec.sublayers[0].norm = Some(file.norm("attn_norm_2"));
    }
    Ok(spec.in_parallel())
}

/// The 12B model norms its queries and keys, and has its halves side by side.
fn stablelm(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention(file, layer)?;
    if file.has(layer, "attn_q_norm.weight") {
        attention =
            attention.with_qk_norm_of(file, QkNormSpan::HeadWithOwnWeights, NormTensors::Weight);
    }
    if file.has(layer, "ffn_norm.weight") {
        return Ok(plain::block(file, attention, plain::dense_only()));
    }
    let mixer = MixerSpec::Attention(attention);
    Ok(plain::layer(file, mixer, "attn_norm", plain::dense_only()).in_parallel())
}

fn orion(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn dbrx(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention(file, layer)?;
    attention.clamp = file.keys.positive("attention.clamp_kqv")?;
    let ffn = routing::experts_only(file, layer, plain::router(file)?);
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "attn_output_norm",
        ffn,
    ))
}
