//! MiMo-V2: short windows with sinks, and values that are shorter than the keys.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::rope::USUAL_BASE;
use super::{plain, prediction, routing, windows};
use crate::model::spec::{Gating, LayerSpec, RouterSpec};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("mimo2", mimo2)
    .predicting(prediction::before_norm)
    .ignoring(&[
        "attn_q.bias",
        "attn_k.bias",
        "attn_v.bias",
        "ffn_gate.weight",
        "ffn_up.weight",
        "ffn_down.weight",
    ])];

fn mimo2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let window = windows::listed(file, layer)?;
    let mut attention = plain::windowed_attention(file, layer, window, USUAL_BASE, 1.0)?;
    let value_len = keys.size_or("attention.value_length", file.width / attention.heads)?;
    keys.check_agrees("attention.value_length_swa", value_len)?;
    attention.value_len = Some(value_len);
    attention.has_sinks = file.has(layer, "attn_sinks.weight");

    let mut ffn = plain::dense_only();
    if routing::has_router(file, layer) {
        let router = RouterSpec {
            gating: Gating::Sigmoid,
            bias: routing::bias(file, layer),
            ..plain::router(file)?
        };
        ffn = routing::experts_only(file, layer, router);
    }
    let mut spec = plain::block(file, attention, ffn);
    // llama.cpp applies this factor after `attn_output`, whose entry therefore lacks it.
    spec.sublayers[0].join.scale = keys.nonzero("attention.value_scale")?.unwrap_or(1.0);
    Ok(spec)
}
