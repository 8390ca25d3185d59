//! PLaMo: halves side by side in the first version, and windows and norms after each half in the third.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::plain;
use super::rope::USUAL_BASE;
use crate::model::spec::{Gate, LayerSpec, MixerSpec, NormSpec, NormTensors, QkNormSpan};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("plamo", plamo),
    Architecture::new("plamo3", plamo3),
];

fn plamo(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    // llama.cpp turns the whole head, whatever this key says.
    file.keys
        .check_agrees("rope.dimension_count", attention.head_len)?;
    let mixer = MixerSpec::Attention(attention);
    Ok(plain::layer(file, mixer, "attn_norm", plain::dense_only()).in_parallel())
}

fn plamo3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = plain::window(file, layer, 8, 0)?;
    let attention = plain::windowed_attention(file, layer, window, USUAL_BASE, 1.0)?
        .with_qk_norm(file, QkNormSpan::Head);
    let ffn = plain::dense_only().with_dense_gate(Gate::Fused("ffn_up"));
    let post_norm = NormSpec {
        tensors: NormTensors::WeightWithoutSuffix,
        ..file.norm("")
    };
    Ok(plain::block(file, attention, ffn).with_post_norms_like(post_norm))
}
