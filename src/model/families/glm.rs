//! GLM-4.5 and its successors: ordinary attention, with DeepSeek's experts.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{deepseek, plain, rope};
use crate::model::spec::{Gating, LayerSpec, MixerSpec};

pub const ARCHITECTURES: &[Architecture] =
    &[Architecture::new("glm4moe", glm4moe).with_prediction_layers()];

fn glm4moe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = plain::attention(file, layer)?;
    if file.has(layer, "attn_q_norm.weight") {
        attention.qk_norm = Some(plain::qk_norm(file));
    }
    if let Some(spec) = &mut attention.rope {
        spec.sections = rope::sections_in_runs(file);
    }
    let mut ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?;
    if let Some(experts) = &mut ffn.experts {
        // The bias is not optional here.
        experts.router.bias = Some(plain::ROUTER_BIAS);
    }
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "post_attention_norm",
        ffn,
    ))
}
