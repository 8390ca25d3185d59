//! Cohere's Command and North: attention and FFN run in parallel from one norm, and the logits are scaled.

use anyhow::Result;

use super::{ModelFile, llama, moe, plain, windows};
use crate::model::Architecture;
use crate::model::spec::{
    AttentionSpec, EndsSpec, FeedForwardSpec, LayerSpec, MixerSpec, NormTensors, QkNormSpan,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("command-r", command_r)
        .with_layer_norm(NormTensors::Weight)
        .with_ends(ends),
    Architecture::new("cohere2", cohere2)
        .with_layer_norm(NormTensors::Weight)
        .with_ends(ends),
    COHERE2_MOE,
    // This is ik_llama.cpp's name for it.
    Architecture {
        name: "cohere2_moe",
        ..COHERE2_MOE
    },
];

const COHERE2_MOE: Architecture = Architecture {
    norm_kind: None,
    ..Architecture::new("cohere2moe", cohere2moe)
        .with_ends(ends)
        .predicting(plain::mtp_after_norm)
};

fn ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        logit_scale: file.keys.nonzero("logit_scale")?.unwrap_or(1.0),
        ..plain::ends(file)?
    })
}

fn command_r(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = llama::usual_attention(file, layer)?;
    // Only Command R+ has these norms.
    if file.has(layer, "attn_q_norm.weight") {
        attention = attention.with_qk_norm(file, QkNormSpan::HeadWithOwnWeights);
    }
    Ok(side_by_side(file, attention, plain::dense_only()))
}

fn cohere2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 4, 0)?;
    let attention = llama::usual_attention(file, layer)?
        .with_window(file, window)?
        .with_rope_only_if(window.is_some());
    Ok(side_by_side(file, attention, plain::dense_only()))
}

fn cohere2moe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    // The converter's sliding-window pattern omits the prediction layer, which has full attention.
    let predicts = layer >= file.layers;
    let window = if predicts {
        None
    } else {
        windows::after_full_layer(file, layer, 4)?
    };
    let has_rope = predicts || window.is_some() || moe::is_leading(file, layer)?;
    let attention = llama::usual_attention(file, layer)?
        .with_window(file, window)?
        .with_rope_only_if(has_rope);
    let ffn = moe::after_leading_layers(file, layer)?;
    let has_both_branches = ffn.dense.is_some() && ffn.experts.is_some();
    let mut spec = side_by_side(file, attention, ffn);
    // The shared expert and the routed ones are averaged.
    if has_both_branches {
        spec.sublayers[1].residual_scale = 0.5;
    }
    Ok(spec)
}

fn side_by_side(file: &ModelFile, attention: AttentionSpec, ffn: FeedForwardSpec) -> LayerSpec {
    plain::layer(file, MixerSpec::Attention(attention), "attn_norm", ffn).in_parallel()
}
