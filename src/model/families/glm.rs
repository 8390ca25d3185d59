//! GLM: dense models with a fused FFN, and from 4.5 on ordinary attention with DeepSeek's experts.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{deepseek, llama, plain, prediction, rope};
use crate::model::spec::{FeedForwardSpec, Gate, Gating, LayerSpec, MixerSpec};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("glm4moe", glm4moe).predicting(prediction::after_norm),
    Architecture::new("glm4", glm4).with_prediction_layers(),
    Architecture::new("chatglm", chatglm),
];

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

fn glm4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    // The converter reorders the channels only in the models for images.
    let attention = match rope::sections_in_runs(file) {
        None => llama::usual_attention(file, layer)?,
        sections => plain::attention(file, layer)?.with_sections(sections),
    };
    Ok(plain::block(file, attention, fused_ffn()).with_post_norms(file))
}

fn chatglm(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    Ok(plain::block(
        file,
        llama::usual_attention(file, layer)?,
        fused_ffn(),
    ))
}

fn fused_ffn() -> FeedForwardSpec {
    plain::dense_only().with_dense_gate(Gate::Fused("ffn_up"))
}
