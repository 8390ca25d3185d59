//! Phi-3 and Phi-4, which fuse their projections and have LongRoPE's factors.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::plain;
use super::rope::RopeKeys;
use crate::model::spec::{Gate, LayerSpec, MixerSpec};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("phi3", phi3)];

fn phi3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention(file, layer)?;
    if let Some(rope) = &mut attention.rope {
        rope.factors = RopeKeys::read(file)?.factors_if_present(file);
    }
    let ffn = plain::feed_forward(file, layer)?.with_dense_gate(Gate::Fused("ffn_up"));
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}
