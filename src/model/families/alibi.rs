//! Models with ALiBi in place of RoPE.

use anyhow::Result;

use super::{ModelFile, llama, plain};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{AttentionSpec, EndsSpec, LayerSpec, NormTensors, QkNormSpan};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("bloom", bloom)
        .with_layer_norm(NormTensors::WeightAndBias)
        .with_ends(bloom_ends),
    Architecture::new("mpt", mpt)
        .with_layer_norm(NormTensors::WeightAndBiasIfPresent)
        .with_ends(mpt_ends),
    Architecture::new("jais", jais).with_layer_norm(NormTensors::WeightAndBias),
    Architecture::new("refact", refact).ignoring(&[
        "rope_freqs.weight",
        "attn_output.bias",
        "ffn_gate.bias",
        "ffn_up.bias",
        "ffn_down.bias",
    ]),
    Architecture::new("baichuan", baichuan),
];

/// ALiBi's maximum bias in the architectures that have no key for it.
const DEFAULT_MAX_BIAS: Option<f32> = Some(8.0);
const MAX_BIAS_KEY: &str = "attention.max_alibi_bias";

fn attention(file: &ModelFile, layer: usize, alibi_max_bias: Option<f32>) -> Result<AttentionSpec> {
    Ok(AttentionSpec {
        alibi_max_bias,
        ..plain::attention_without_positions(file, layer)?
    })
}

fn bloom_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_norm: Some(file.norm("token_embd_norm")),
        ..plain::ends(file)?
    })
}

fn bloom(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = attention(file, layer, DEFAULT_MAX_BIAS)?;
    let ffn = plain::ungated(Activation::Gelu);
    Ok(plain::block(file, attention, ffn))
}

fn mpt_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        has_learned_positions: file.has_global("position_embd.weight"),
        ..plain::ends(file)?
    })
}

fn mpt(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = attention(file, layer, file.keys.positive(MAX_BIAS_KEY)?)?;
    attention.clamp = file.keys.positive("attention.clamp_kqv")?;
    if file.has(layer, "attn_q_norm.weight") {
        attention = attention.with_qk_norm(file, QkNormSpan::AllHeads);
    }
    let ffn = plain::ungated(Activation::Gelu);
    Ok(plain::block(file, attention, ffn))
}

fn jais(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = attention(file, layer, file.keys.positive(MAX_BIAS_KEY)?)?;
    attention.score_scale = (attention.head_dim as f32).recip();
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn refact(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = attention(file, layer, DEFAULT_MAX_BIAS)?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

/// The 7B model has RoPE and the 13B model ALiBi, but no key says so. llama.cpp tells them by their layer counts, and
/// gives any other size no position encoding.
fn baichuan(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = match file.layers {
        32 => llama::usual_attention(file, layer)?,
        40 => attention(file, layer, DEFAULT_MAX_BIAS)?,
        _ => attention(file, layer, None)?,
    };
    Ok(plain::block(file, attention, plain::dense_only()))
}
