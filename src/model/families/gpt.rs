//! GPT-2, GPT-NeoX and their relatives, which have LayerNorm and mostly an MLP without a gate.

use anyhow::{Context, Result};

use super::{ModelFile, moe, plain};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    EndsSpec, Gate, LayerSpec, MixerSpec, NormTensors, Projections, QkNormSpan,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("gpt2", gpt2)
        .with_layer_norm(NormTensors::WeightAndBias)
        .with_ends(gpt2_ends),
    Architecture::new("starcoder", gpt2)
        .with_layer_norm(NormTensors::WeightAndBias)
        .with_ends(gpt2_ends),
    Architecture::new("gptneox", gptneox).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("falcon", falcon).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("stablelm", stablelm).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("starcoder2", with_gelu).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("codeshell", with_gelu).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("nemotron", with_squared_relu).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("jais2", with_squared_relu).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("orion", plain::dense_block).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("dbrx", dbrx).with_layer_norm(NormTensors::Weight),
];

fn gpt2_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        has_learned_positions: true,
        ..plain::ends(file)?
    })
}

/// GPT-2 and StarCoder: learned positions, biases, and an MLP without a gate.
fn gpt2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention_without_positions(file, layer)?;
    attention.projections = Projections::Fused;
    let ffn = plain::feed_forward(file, layer)?
        .with_dense_gate(Gate::None)
        .with_activation(Activation::Gelu);
    Ok(LayerSpec {
        required_biases: &["attn_qkv", "attn_output", "ffn_up", "ffn_down"],
        ..plain::block(file, attention, ffn)
    })
}

fn with_gelu(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    let ffn = plain::ungated(Activation::Gelu);
    Ok(plain::block(file, attention, ffn))
}

fn with_squared_relu(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    let ffn = plain::ungated(Activation::ReluSquared);
    Ok(plain::block(file, attention, ffn))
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

/// Attention and FFN run in parallel from `attn_norm`, unless attention has `attn_norm_2` for itself.
fn falcon(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = MixerSpec::Attention(plain::attention(file, layer)?);
    let mut spec = plain::layer(file, mixer, "attn_norm", plain::ungated(Activation::Gelu));
    if file.has(layer, "attn_norm_2.weight") {
        spec.sublayers[0].norm = Some(file.norm("attn_norm_2"));
    }
    Ok(spec.in_parallel())
}

/// The 12B model has QK norms, and runs attention and FFN in parallel.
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

fn dbrx(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention(file, layer)?;
    attention.clamp = file.keys.positive("attention.clamp_kqv")?;
    let ffn = moe::experts_only(file, layer, moe::router(file)?);
    let mixer = MixerSpec::Attention(attention);
    Ok(plain::layer(file, mixer, "attn_output_norm", ffn))
}
