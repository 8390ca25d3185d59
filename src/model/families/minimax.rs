//! MiniMax-M2, which norms queries and keys across all heads, and biases the choice of experts.

use anyhow::{Context, Result};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::plain;
use crate::model::spec::{LayerSpec, MixerSpec, QkNormSpec};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("minimax-m2", minimax_m2)];

fn minimax_m2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention(file, layer)?;
    attention.qk_norm = Some(QkNormSpec {
        spans_heads: true,
        ..plain::qk_norm(file)
    });

    let mut ffn = plain::feed_forward(file, layer)?;
    if let Some(experts) = &mut ffn.experts {
        let gating = plain::stored_gating(file)?;
        experts.router.gating = gating.with_context(|| file.keys.missing("expert_gating_func"))?;
        experts.router.bias = Some(plain::ROUTER_BIAS);
    }
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}
