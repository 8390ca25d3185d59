//! Kimi Linear and its kin: delta nets with a decay per channel, between layers of latent attention.

use anyhow::{Context, Result, ensure};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::rope::RopeKeys;
use super::{deepseek, plain, prediction};
use crate::model::spec::{
    ChainSpec, Gating, KdaSpec, LatentGate, LatentSpec, LayerSpec, LengthGuard, MixerSpec,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("kimi-linear", kimi_linear).ignoring(KDA_BIASES),
    Architecture::new("bailingmoe3", bailingmoe3)
        .predicting(prediction::after_norm)
        .ignoring(KDA_BIASES),
];

/// llama.cpp does not add these in KDA, and no published model has them.
pub const KDA_BIASES: &[&str] = &["attn_q.bias", "attn_k.bias", "attn_v.bias"];

const BOUND: &str = "kda.gate_lower_bound";

fn kimi_linear(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = if has_kda(file, layer)? {
        MixerSpec::Kda(kda(file, layer)?)
    } else {
        MixerSpec::Latent(deepseek::attention_without_positions(file, layer)?)
    };
    let mut ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?;
    if let Some(experts) = &mut ffn.experts {
        experts.router.is_normalised = true;
    }
    Ok(plain::layer(file, mixer, "ffn_norm", ffn))
}

fn bailingmoe3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let mixer = if has_kda(file, layer)? {
        ensure!(
            keys.flag("kda.safe_gate")? != Some(false),
            "key {} is false, but this architecture can only be run with bounded decays",
            keys.full("kda.safe_gate")
        );
        let bound = log_decay_bound(file)?.with_context(|| keys.missing(BOUND))?;
        MixerSpec::Kda(KdaSpec {
            log_decay_bound: Some(bound),
            stores_negated_a: false,
            ..kda(file, layer)?
        })
    } else {
        MixerSpec::Latent(LatentSpec {
            gate: Some(LatentGate::PerHead),
            ..deepseek::attention(file, layer, &RopeKeys::read(file)?)?
        })
    };
    let ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?.with_clamps(file, layer)?;
    Ok(plain::layer(file, mixer, "ffn_norm", ffn))
}

/// Whether a layer has KDA, and not latent attention.
pub fn has_kda(file: &ModelFile, layer: usize) -> Result<bool> {
    file.keys.is_zero_in_layer("attention.head_count_kv", layer)
}

/// Describes KDA with unbounded decays. The tensors say whether decays and gate take one matrix or two.
pub fn kda(file: &ModelFile, layer: usize) -> Result<KdaSpec> {
    let keys = file.keys;
    let has = |kind: &str| file.has(layer, &format!("{kind}.weight"));
    let chain = |first, second| ChainSpec {
        first,
        second: has(second).then_some(second),
    };
    let first_gate = if has("ssm_g") { "ssm_g" } else { "ssm_g_a" };
    Ok(KdaSpec {
        // llama.cpp takes the first layer's count for all.
        heads: keys.size_in_layer("attention.head_count", 0, None)?,
        head_len: keys.size("kda.head_dim")?,
        conv_len: keys.size("ssm.conv_kernel")?,
        length_guard: LengthGuard::AtLeast(file.epsilon),
        decay: chain("ssm_f_a", "ssm_f_b"),
        log_decay_bound: None,
        stores_negated_a: true,
        gate: chain(first_gate, "ssm_g_b"),
        norm: file.norm("ssm_norm"),
    })
}

/// Reads the bound below which no decay's logarithm falls, if there is one.
pub fn log_decay_bound(file: &ModelFile) -> Result<Option<f32>> {
    let bound = file.keys.number(BOUND)?;
    ensure!(
        bound.is_none_or(|bound| bound < 0.0),
        "key {} is not negative",
        file.keys.full(BOUND)
    );
    Ok(bound)
}
