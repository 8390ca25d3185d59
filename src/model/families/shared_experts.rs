//! DeepSeekMoE and the models that follow it: ordinary attention, many small experts, and a shared one.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{llama, plain, routing};
use crate::model::spec::{Gating, LayerSpec, QkNormSpan, RouterSpec};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("deepseek", deepseek),
    Architecture::new("bailingmoe", bailingmoe),
    Architecture::new("bailingmoe2", with_normed_heads).with_prediction_layers(),
    Architecture::new("dots1", with_normed_heads),
];

fn deepseek(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    if routing::is_leading(file, layer)? {
        return Ok(plain::block(file, attention, plain::dense_only()));
    }
    let router = RouterSpec {
        gating: Gating::Softmax,
        is_normalised: false,
        ..routing::keyed_router(file, layer)?
    };
    Ok(plain::block(
        file,
        attention,
        routing::with_shared_expert(file, layer, router)?,
    ))
}

fn bailingmoe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    // llama.cpp sizes the heads by this key.
    file.keys
        .check_agrees("rope.dimension_count", attention.head_len)?;
    let router = RouterSpec {
        gating: Gating::Softmax,
        ..routing::keyed_router(file, layer)?
    };
    Ok(plain::block(
        file,
        attention,
        routing::with_shared_expert(file, layer, router)?,
    ))
}

fn with_normed_heads(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    Ok(plain::block(
        file,
        attention,
        routing::after_leading_layers(file, layer)?,
    ))
}
