//! ERNIE 4.5, and PaddleOCR-VL, which is built on it.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{llama, plain, rope, routing};
use crate::model::spec::{LayerSpec, RouterSpec};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("ernie4_5", dense).ignoring(&["attn_output.bias"]),
    Architecture::new("ernie4_5-moe", with_experts).ignoring(&["attn_output.bias"]),
    Architecture::new("paddleocr", paddleocr),
];

fn dense(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn with_experts(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    if routing::is_leading(file, layer)? || !routing::ends_period(file, layer)? {
        return dense(file, layer);
    }
    let router = RouterSpec {
        bias: routing::bias(file, layer),
        ..plain::router(file)?
    };
    let ffn = routing::with_shared_expert(file, layer, router)?;
    Ok(plain::block(
        file,
        llama::usual_attention(file, layer)?,
        ffn,
    ))
}

fn paddleocr(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_sections(rope::sections_in_runs(file));
    Ok(plain::block(file, attention, plain::dense_only()))
}
