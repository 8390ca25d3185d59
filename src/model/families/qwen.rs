//! Qwen, from version 2 to the hybrids of delta nets and attention.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{plain, rope};
use crate::model::spec::{
    AttentionSpec, DeltaNetSpec, DenseSpec, FeedForwardSpec, HeadOrder, LayerSpec, MixerSpec,
    Sections,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("qwen2", qwen2),
    Architecture::new("qwen2moe", qwen2moe),
    Architecture::new("qwen3", qwen3),
    Architecture::new("qwen3moe", qwen3),
    Architecture::new("qwen3vl", qwen3vl),
    Architecture::new("qwen3next", qwen3next).with_prediction_layers(),
    Architecture::new("qwen35", qwen35).with_prediction_layers(),
    Architecture::new("qwen35moe", qwen35).with_prediction_layers(),
];

fn qwen2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}

fn qwen2moe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    let mut ffn = with_gated_shared_expert(file, layer)?;
    if let Some(experts) = &mut ffn.experts {
        experts.router.is_normalised = false;
    }
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}

fn qwen3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = normed_attention(file, layer, None)?;
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}

/// This is the language half of a model for images.
fn qwen3vl(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = normed_attention(file, layer, rope::interleaved_sections(file))?;
    let ffn = plain::feed_forward(file, layer)?;
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}

fn qwen3next(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    hybrid(file, layer, HeadOrder::InRuns, None)
}

fn qwen35(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    hybrid(
        file,
        layer,
        HeadOrder::InTurn,
        rope::interleaved_sections(file),
    )
}

/// Most layers have a delta net, and every fourth has gated attention.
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
    let mixer = if is_recurrent {
        // The keys were named for Mamba, and mean other things here.
        MixerSpec::DeltaNet(DeltaNetSpec {
            head_len: keys.size("ssm.state_size")?,
            conv_len: keys.size("ssm.conv_kernel")?,
            key_heads: keys.size("ssm.group_count")?,
            value_heads: keys.size("ssm.time_step_rank")?,
            head_order,
            norm: file.norm("ssm_norm"),
        })
    } else {
        MixerSpec::Attention(AttentionSpec {
            is_gated: true,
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
    let mut attention = plain::attention(file, layer)?;
    attention.qk_norm = Some(plain::qk_norm(file));
    if let Some(rope) = &mut attention.rope {
        rope.sections = sections;
    }
    Ok(attention)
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
