//! Kimi Linear and its relatives: Kimi delta attention (KDA) between layers of latent attention.

use anyhow::{Context, Result, ensure};

use super::rope::RopeKeys;
use super::{ModelFile, deepseek, plain, sparse_latent};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    AttnResSpec, FeedForwardSpec, Gating, KdaSpec, LatentGate, LatentMoeSpec, LayerSpec, MixerSpec,
    MlaSpec, OperatorSpec, ProjectionSpec, Reads,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("kimi-linear", kimi_linear).ignoring(plain::QKV_BIASES),
    Architecture::new("bailingmoe3", bailingmoe3)
        .predicting(plain::mtp_after_norm)
        .ignoring(plain::QKV_BIASES),
    Architecture::new("kimi-k3", kimi_k3).ignoring(plain::QKV_BIASES),
    Architecture::new("kimi-k31", kimi_k31).ignoring(plain::QKV_BIASES),
];

const BOUND: &str = "kda.gate_lower_bound";

fn kimi_linear(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = if file.is_recurrent(layer)? {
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
    let mixer = if file.is_recurrent(layer)? {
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
        MixerSpec::Latent(MlaSpec {
            gate: Some(LatentGate::PerHead),
            ..deepseek::attention(file, layer, &RopeKeys::read(file)?)?
        })
    };
    let ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?.with_clamps(file, layer)?;
    Ok(plain::layer(file, mixer, "ffn_norm", ffn))
}

/// Describes KDA without a bound on the decay. The tensors show whether decay and gate are low-rank.
pub fn kda(file: &ModelFile, layer: usize) -> Result<KdaSpec> {
    let keys = file.keys;
    let has = |kind: &str| file.has(layer, &format!("{kind}.weight"));
    let chain = |first, second| ProjectionSpec {
        first,
        second: has(second).then_some(second),
    };
    let first_gate = if has("ssm_g") { "ssm_g" } else { "ssm_g_a" };
    Ok(KdaSpec {
        // llama.cpp takes the first layer's count for all.
        heads: keys.size_in_layer("attention.head_count", 0, None)?,
        head_dim: keys.size("kda.head_dim")?,
        conv_kernel: keys.size("ssm.conv_kernel")?,
        l2_epsilon: file.epsilon,
        decay: chain("ssm_f_a", "ssm_f_b"),
        log_decay_bound: None,
        stores_negated_a: true,
        gate: chain(first_gate, "ssm_g_b"),
        norm: file.norm("ssm_norm"),
    })
}

/// Reads the lower bound of the log decay, if there is one.
pub fn log_decay_bound(file: &ModelFile) -> Result<Option<f32>> {
    let bound = file.keys.number(BOUND)?;
    file.keys.check(
        BOUND,
        bound.is_none_or(|bound| bound < 0.0),
        "is not negative",
    )?;
    Ok(bound)
}

/// The mixers of Kimi Linear, with latent experts and attention residuals.
fn kimi_k3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let (mixer, ffn) = (k3_mixer(file, layer)?, k3_feed_forward(file, layer)?);
    let mut spec = plain::layer(file, mixer, "ffn_norm", ffn);
    // The first layer of each block saves its input as that of a finished block.
    let Some(block_len @ 1..) = file.keys.count("attn_res.block_size")? else {
        return Ok(spec);
    };
    let after_mixer = |scores| AttnResSpec {
        scores,
        epsilon: file.epsilon,
        blocks: file.layers.div_ceil(block_len),
        saved: layer / block_len + 1,
        saves: false,
    };
    spec.sublayers[0].reads = Reads::AttnRes(AttnResSpec {
        saved: layer.div_ceil(block_len),
        saves: layer.is_multiple_of(block_len),
        ..after_mixer("attn_res_score")
    });
    spec.sublayers[1].reads = Reads::AttnRes(after_mixer("ffn_res_score"));
    if layer + 1 == file.layers {
        spec.output_attn_res = Some(after_mixer("output_res_score"));
    }
    Ok(spec)
}

/// Kimi K3 with an indexer in its latent attention.
fn kimi_k31(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut spec = kimi_k3(file, layer)?;
    if let OperatorSpec::Mixer(MixerSpec::Latent(attention)) = &mut spec.sublayers[0].operator {
        let epsilon = file
            .keys
            .number("attention.layer_norm_epsilon")?
            .unwrap_or(1e-5);
        attention.indexer = Some(sparse_latent::indexer(file, layer, epsilon)?);
    }
    Ok(spec)
}

fn k3_mixer(file: &ModelFile, layer: usize) -> Result<MixerSpec> {
    if file.is_recurrent(layer)? {
        return Ok(MixerSpec::Kda(KdaSpec {
            log_decay_bound: log_decay_bound(file)?,
            ..kda(file, layer)?
        }));
    }
    let is_gated = file.has(layer, "attn_gate.weight");
    Ok(MixerSpec::Latent(MlaSpec {
        gate: is_gated.then_some(LatentGate::PerChannel),
        ..deepseek::attention_without_positions(file, layer)?
    }))
}

fn k3_feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    let mut ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?;
    if let Some(experts) = &mut ffn.experts {
        // The tensors say whether there is a shared expert, whatever the key counts.
        let has_shared = file.has(layer, "ffn_gate_shexp.weight");
        ffn.dense = has_shared.then(|| plain::dense("_shexp"));
        if file.keys.is_positive("expert_latent_length")? {
            let has_norm = file.has(layer, "ffn_routed_norm.weight");
            experts.latent = Some(LatentMoeSpec {
                down: "ffn_routed_down",
                norm: has_norm.then(|| file.norm("ffn_routed_norm")),
                up: "ffn_routed_up",
            });
        }
    }
    Ok(ffn.with_activation(situ(file)?))
}

/// Reads the soft caps of the SiTU activation.
fn situ(file: &ModelFile) -> Result<Activation> {
    const GATE_CAP: &str = "activation.situ_beta";
    let keys = file.keys;
    let gate_cap = keys.required_number(GATE_CAP)?;
    keys.check(GATE_CAP, gate_cap > 0.0, "is not positive")?;
    let up_cap = keys.number("activation.situ_linear_beta")?;
    Ok(Activation::Situ {
        gate_cap,
        up_cap: up_cap.filter(|&cap| cap > 0.0),
    })
}
