//! OLMo. The first has norms without weights, and the later ones norm queries and keys across all heads.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{llama, plain, routing, windows};
use crate::model::spec::{LayerSpec, NormTensors, QkNormSpan, RouterSpec};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("olmo", olmo).with_layer_norm(NormTensors::None),
    Architecture::new("olmo2", olmo2).ignoring(BIASES),
    Architecture::new("olmoe", olmoe).ignoring(BIASES),
];

const BIASES: &[&str] = &["attn_q.bias", "attn_k.bias", "attn_v.bias"];

fn olmo(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = llama::usual_attention(file, layer)?;
    attention.clamp = file.keys.positive("attention.clamp_kqv")?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

/// Olmo 3 has this architecture too, and adds the windows.
fn olmo2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = plain::window(file, layer, 4, 0)?;
    let attention = windows::with_unstretched_rope(file, layer, window)?
        .with_qk_norm(file, QkNormSpan::AllHeads);
    Ok(plain::block(file, attention, plain::dense_only()).with_post_norms_only(file))
}

fn olmoe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::AllHeads);
    let router = RouterSpec {
        is_normalised: false,
        ..plain::router(file)?
    };
    Ok(plain::block(
        file,
        attention,
        routing::experts_only(file, layer, router),
    ))
}
