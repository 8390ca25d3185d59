//! Hunyuan, which norms queries and keys after RoPE, and its successor Hy3, which does so before.

use anyhow::Result;

use super::rope::RopeKeys;
use super::{ModelFile, moe, plain, rope};
use crate::model::Architecture;
use crate::model::spec::{LayerSpec, QkNormSpan, Sections};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("hunyuan-dense", |file, layer| dense(file, layer, None)),
    Architecture::new("hunyuan_vl", |file, layer| {
        dense(file, layer, rope::contiguous_sections(file))
    }),
    Architecture::new("hunyuan-moe", with_experts),
    Architecture::new("hy_v3", hy_v3)
        .predicting(plain::mtp_after_norm)
        .ignoring(&["ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"]),
];

fn dense(file: &ModelFile, layer: usize, sections: Option<Sections>) -> Result<LayerSpec> {
    let mut attention = plain::attention_without_positions(file, layer)?;
    let mut rope = RopeKeys::read(file)?;
    // NTK-aware scaling: the base grows so that the lowest frequency is divided by alpha.
    if let Some(alpha) = file.keys.positive("rope.scaling.alpha")?
        && file.options.rope.base.is_none()
    {
        let len = attention.head_dim as f32;
        rope.base *= alpha.powf(len / (len - 2.0));
    }
    attention.rope = Some(plain::rope(file, &rope, attention.head_dim)?);
    let attention = attention
        .with_sections(sections)
        .with_qk_norm(file, QkNormSpan::HeadAfterRope);
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn with_experts(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::HeadAfterRope);
    let ffn = moe::with_shared_expert(file, layer, moe::router(file)?)?;
    Ok(plain::block(file, attention, ffn))
}

fn hy_v3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    let ffn = moe::wherever_stored(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}
