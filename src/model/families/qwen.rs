//! Qwen, from its first version to the hybrids of Gated DeltaNet and attention.

use anyhow::Result;

use super::{ModelFile, plain, rope, windows};
use crate::model::Architecture;
use crate::model::spec::{
    AttentionGate, AttentionSpec, DeltaNetSpec, DenseSpec, FeedForwardSpec, HeadOrder, LayerSpec,
    MixerSpec, QkNormSpan, Sections,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("qwen2", qwen2),
    Architecture::new("qwen2moe", qwen2moe),
    Architecture::new("qwen3", qwen3),
    Architecture::new("qwen3moe", qwen3),
    Architecture::new("qwen3vl", qwen3vl),
    Architecture::new("qwen3next", qwen3next).predicting(plain::mtp_after_norm),
    Architecture::new("qwen35", qwen35).predicting(plain::mtp_after_norm),
    Architecture::new("qwen35moe", qwen35).predicting(plain::mtp_after_norm),
    Architecture::new("qwen", qwen2),
    Architecture::new("qwen2vl", qwen2vl).ignoring(&["output.bias"]),
    Architecture::new("qwen3vlmoe", qwen3vl),
    Architecture::new("paddleocr", qwen2vl),
    Architecture::new("mellum", mellum),
];

fn qwen2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

/// Describes the language model of a vision-language model.
fn qwen2vl(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_sections(rope::contiguous_sections(file));
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn qwen2moe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    let mut ffn = with_gated_shared_expert(file, layer)?;
    if let Some(experts) = &mut ffn.experts {
        experts.router.is_normalised = false;
    }
    Ok(plain::block(file, attention, ffn))
}

fn qwen3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = normed_attention(file, layer, None)?;
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

fn qwen3vl(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = normed_attention(file, layer, rope::interleaved_sections(file))?;
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

/// Qwen3-MoE with sliding windows.
fn mellum(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 4, 0)?;
    let attention =
        windows::with_unscaled_rope(file, layer, window)?.with_qk_norm(file, QkNormSpan::Head);
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

fn qwen3next(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    hybrid(file, layer, HeadOrder::Grouped, None)
}

pub fn qwen35(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let sections = rope::interleaved_sections(file);
    hybrid(file, layer, HeadOrder::Tiled, sections)
}

/// Most layers have Gated DeltaNet, and every fourth has gated attention.
fn hybrid(
    file: &ModelFile,
    layer: usize,
    head_order: HeadOrder,
    sections: Option<Sections>,
) -> Result<LayerSpec> {
    let keys = file.keys;
    let is_recurrent = match keys.flag_in_layer("attention.recurrent_layers", layer)? {
        Some(is_recurrent) => is_recurrent,
        None => !(layer + 1).is_multiple_of(keys.size_or("full_attention_interval", 4)?),
    };
    // A prediction layer always has attention.
    let mixer = if is_recurrent && layer < file.layers {
        // The keys are named after Mamba's parameters, but hold Gated DeltaNet's.
        MixerSpec::DeltaNet(DeltaNetSpec {
            head_dim: keys.size("ssm.state_size")?,
            conv_kernel: keys.size("ssm.conv_kernel")?,
            key_heads: keys.size("ssm.group_count")?,
            value_heads: keys.size("ssm.time_step_rank")?,
            head_order,
            l2_epsilon: file.epsilon,
            has_sigmoid_gate: false,
            norm: file.norm("ssm_norm"),
        })
    } else {
        MixerSpec::Attention(AttentionSpec {
            gate: Some(AttentionGate::AfterQuery),
            ..normed_attention(file, layer, sections)?
        })
    };
    let ffn = with_gated_shared_expert(file, layer)?;
    Ok(plain::layer(file, mixer, "post_attention_norm", ffn))
}

fn normed_attention(
    file: &ModelFile,
    layer: usize,
    sections: Option<Sections>,
) -> Result<AttentionSpec> {
    Ok(plain::attention(file, layer)?
        .with_qk_norm(file, QkNormSpan::Head)
        .with_sections(sections))
}

/// A model without experts has just a dense FFN.
fn with_gated_shared_expert(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    let mut ffn = plain::feed_forward(file, layer)?;
    if ffn.experts.is_some() {
        ffn.dense = Some(DenseSpec {
            output_gate: Some("ffn_gate_inp_shexp"),
            ..plain::dense("_shexp")
        });
    }
    Ok(ffn)
}
