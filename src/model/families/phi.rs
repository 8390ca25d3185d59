//! Phi: halves side by side in Phi-2, and from Phi-3 on fused projections and LongRoPE's factors.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::plain;
use crate::kernels::Activation;
use crate::model::spec::{Gate, LayerSpec, MixerSpec, NormTensors};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("phi3", phi3),
    Architecture::new("phi2", phi2).with_layer_norm(NormTensors::WeightAndBias),
    Architecture {
        norm_tensors: NormTensors::WeightAndBias,
        ..Architecture::new("phimoe", phi3)
    },
];

fn phi3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_factors(file)?;
    let ffn = plain::feed_forward(file, layer)?.with_dense_gate(Gate::Fused("ffn_up"));
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}

fn phi2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = MixerSpec::Attention(plain::attention(file, layer)?);
    Ok(plain::layer(file, mixer, "attn_norm", plain::ungated(Activation::Gelu)).in_parallel())
}
