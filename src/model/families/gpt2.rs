//! GPT-2 and StarCoder: learned positions, LayerNorm, biases, and an MLP without a gate.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::plain;
use crate::kernels::Activation;
use crate::model::spec::{EndsSpec, Gate, LayerSpec, MixerSpec, NormTensors, Projections};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("gpt2", gpt2)
        .with_layer_norm(NormTensors::WeightAndBias)
        .with_ends(ends),
    Architecture::new("starcoder", gpt2)
        .with_layer_norm(NormTensors::WeightAndBias)
        .with_ends(ends),
];

fn ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        has_learned_positions: true,
        ..plain::ends(file)?
    })
}

fn gpt2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention_without_positions(file, layer)?;
    attention.projections = Projections::Fused;
    let ffn = plain::feed_forward(file, layer)?
        .with_dense_gate(Gate::None)
        .with_activation(Activation::Gelu);
    Ok(LayerSpec {
        required_biases: &["attn_qkv", "attn_output", "ffn_up", "ffn_down"],
        ..plain::layer(file, MixerSpec::Attention(attention), "ffn_norm", ffn)
    })
}
