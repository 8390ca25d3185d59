//! Kimi K3: the mixers of Kimi Linear, experts in a narrower space, and attention over depth.

use anyhow::{Context, Result, ensure};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::kimi::{self, KDA_BIASES};
use super::{deepseek, plain};
use crate::kernels::Activation;
use crate::model::spec::{
    ExpertSpaceSpec, FeedForwardSpec, Gating, KdaSpec, LatentGate, LatentSpec, LayerSpec,
    MixerSpec, Reads, SavedSpec,
};

pub const ARCHITECTURES: &[Architecture] =
    &[Architecture::new("kimi-k3", kimi_k3).ignoring(KDA_BIASES)];

fn kimi_k3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut spec = plain::layer(
        file,
        mixer(file, layer)?,
        "ffn_norm",
        feed_forward(file, layer)?,
    );
    // The first layer of each block saves the residual that it gets.
    let Some(block_len @ 1..) = file.keys.count("attn_res.block_size")? else {
        return Ok(spec);
    };
    let after_mixer = |scores| SavedSpec {
        scores,
        epsilon: file.epsilon,
        saved: layer / block_len + 1,
        saves: false,
    };
    spec.sublayers[0].reads = Reads::Saved(SavedSpec {
        scores: "attn_res_score",
        epsilon: file.epsilon,
        saved: layer.div_ceil(block_len),
        saves: layer.is_multiple_of(block_len),
    });
    spec.sublayers[1].reads = Reads::Saved(after_mixer("ffn_res_score"));
    if layer + 1 == file.layers {
        spec.output_blend = Some(after_mixer("output_res_score"));
    }
    Ok(spec)
}

fn mixer(file: &ModelFile, layer: usize) -> Result<MixerSpec> {
    if kimi::has_kda(file, layer)? {
        return Ok(MixerSpec::Kda(KdaSpec {
            log_decay_bound: kimi::log_decay_bound(file)?,
            ..kimi::kda(file, layer)?
        }));
    }
    let is_gated = file.has(layer, "attn_gate.weight");
    Ok(MixerSpec::Latent(LatentSpec {
        gate: is_gated.then_some(LatentGate::PerChannel),
        ..deepseek::attention_without_positions(file, layer)?
    }))
}

fn feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    let mut ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?;
    if let Some(experts) = &mut ffn.experts {
        // The tensors say whether there is a shared expert, whatever the key counts.
        let has_shared = file.has(layer, "ffn_gate_shexp.weight");
        ffn.dense = has_shared.then(|| plain::dense("_shexp"));
        if file.keys.is_positive("expert_latent_length")? {
            let has_norm = file.has(layer, "ffn_routed_norm.weight");
            experts.space = Some(ExpertSpaceSpec {
                down: "ffn_routed_down",
                norm: has_norm.then(|| file.norm("ffn_routed_norm")),
                up: "ffn_routed_up",
            });
        }
    }
    Ok(ffn.with_activation(activation(file)?))
}

fn activation(file: &ModelFile) -> Result<Activation> {
    const GATE_CAP: &str = "activation.situ_beta";
    let keys = file.keys;
    let gate_cap = keys
        .number(GATE_CAP)?
        .with_context(|| keys.missing(GATE_CAP))?;
    ensure!(
        gate_cap > 0.0,
        "key {} is not positive",
        keys.full(GATE_CAP)
    );
    let up_cap = keys.number("activation.situ_linear_beta")?;
    Ok(Activation::Situ {
        gate_cap,
        up_cap: up_cap.filter(|&cap| cap > 0.0),
    })
}
