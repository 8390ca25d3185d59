//! Mamba and Mamba-2, alone and in hybrids with attention.

use anyhow::Result;

use super::moe::ROUTER_BIAS;
use super::{ModelFile, granite, moe, plain};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    DtBcNormsSpec, FeedForwardSpec, Gate, Gating, LatentMoeSpec, LayerSpec, Mamba2Spec, MambaSpec,
    MixerSpec, NormSpec, NormTensors, OperatorSpec, Reads, RouterSpec,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("mamba", mamba),
    Architecture::new("jamba", jamba),
    Architecture::new("mamba2", mamba2),
    Architecture::new("granitehybrid", granite_hybrid).with_ends(granite::ends),
    Architecture::new("falcon-h1", falcon_h1).ignoring(&["attn_output.bias", "rope_freqs.weight"]),
    Architecture::new("nemotron_h", nemotron_h).with_prediction_layers(),
    Architecture::new("nemotron_h_moe", nemotron_h).predicting(plain::mtp_after_norm),
];

fn mamba(file: &ModelFile, _: usize) -> Result<LayerSpec> {
    let mut mixer = mamba_mixer(file)?;
    // FalconMamba sets this key.
    if file.keys.flag("ssm.dt_b_c_rms")? == Some(true) {
        mixer.dt_b_c_norms = Some(DtBcNormsSpec {
            epsilon: file.epsilon,
            has_weights: false,
        });
    }
    Ok(alone(file, OperatorSpec::Mixer(MixerSpec::Mamba(mixer))))
}

fn jamba(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = if file.is_recurrent(layer)? {
        MixerSpec::Mamba(MambaSpec {
            dt_b_c_norms: Some(DtBcNormsSpec {
                epsilon: file.epsilon,
                has_weights: true,
            }),
            ..mamba_mixer(file)?
        })
    } else {
        MixerSpec::Attention(plain::attention_without_positions(file, layer)?)
    };
    // No key says which layers have experts.
    if !moe::has_router(file, layer) {
        return Ok(plain::layer(file, mixer, "ffn_norm", plain::dense_only()));
    }
    let router = RouterSpec {
        is_normalised: false,
        ..moe::router(file)?
    };
    let ffn = moe::experts_only(file, layer, router);
    Ok(plain::layer(file, mixer, "ffn_norm", ffn))
}

fn mamba2(file: &ModelFile, _: usize) -> Result<LayerSpec> {
    let mixer = MixerSpec::Mamba2(mamba2_mixer(file)?);
    Ok(alone(file, OperatorSpec::Mixer(mixer)))
}

fn granite_hybrid(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = if file.is_recurrent(layer)? {
        MixerSpec::Mamba2(mamba2_mixer(file)?)
    } else {
        MixerSpec::Attention(granite::attention(file, layer)?)
    };
    granite::layer_with(file, layer, mixer)
}

/// Attention and Mamba-2 read the same normed stream, and both add to it.
fn falcon_h1(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut scan = mamba2_mixer(file)?;
    scan.is_beside_attention = true;
    if !file.has(layer, "ssm_norm.weight") {
        scan.norm = None;
    }
    let scan = OperatorSpec::Mixer(MixerSpec::Mamba2(scan));
    let mut beside = plain::sublayer(file, "attn_norm", scan);
    beside.reads = Reads::LayerStart;

    let attention = MixerSpec::Attention(plain::attention(file, layer)?);
    let mut spec = plain::layer(file, attention, "ffn_norm", plain::dense_only());
    // The converter stores this norm without `.weight`.
    spec.sublayers[1].norm = Some(NormSpec {
        tensors: NormTensors::WeightWithoutSuffix,
        ..file.norm("ffn_norm")
    });
    spec.sublayers.insert(1, beside);
    Ok(spec)
}

/// A layer is one of an FFN, Mamba-2 and attention. Only a prediction layer has both attention and an FFN.
fn nemotron_h(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    if layer >= file.layers {
        let attention = MixerSpec::Attention(plain::attention_without_positions(file, layer)?);
        let ffn = nemotron_feed_forward(file, layer)?;
        return Ok(plain::layer(file, attention, "post_attention_norm", ffn));
    }
    let operator = if !file.keys.is_zero_in_layer("feed_forward_length", layer)? {
        OperatorSpec::FeedForward(nemotron_feed_forward(file, layer)?)
    } else if file.is_recurrent(layer)? {
        OperatorSpec::Mixer(MixerSpec::Mamba2(mamba2_mixer(file)?))
    } else {
        let attention = plain::attention_without_positions(file, layer)?;
        OperatorSpec::Mixer(MixerSpec::Attention(attention))
    };
    Ok(alone(file, operator))
}

/// No MLP has a gate. With experts, the dense one is the shared expert.
fn nemotron_feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    let mut ffn = plain::dense_only();
    if moe::has_experts(file)? {
        let router = RouterSpec {
            gating: Gating::Sigmoid,
            bias: Some(ROUTER_BIAS),
            ..moe::scaled_router(file)?
        };
        let mut experts = moe::experts(file, layer, router);
        experts.mlp.gate = Gate::None;
        if file.has(layer, "ffn_latent_down.weight") {
            experts.latent = Some(LatentMoeSpec {
                down: "ffn_latent_down",
                norm: None,
                up: "ffn_latent_up",
            });
        }
        ffn.dense = Some(plain::dense("_shexp"));
        ffn.experts = Some(experts);
    }
    Ok(ffn
        .with_dense_gate(Gate::None)
        .with_activation(Activation::ReluSquared))
}

/// Describes a layer that has only this operator.
fn alone(file: &ModelFile, operator: OperatorSpec) -> LayerSpec {
    LayerSpec::new(vec![plain::sublayer(file, "attn_norm", operator)])
}

fn mamba_mixer(file: &ModelFile) -> Result<MambaSpec> {
    let keys = file.keys;
    Ok(MambaSpec {
        inner_size: keys.size("ssm.inner_size")?,
        state_size: keys.size("ssm.state_size")?,
        dt_rank: keys.size("ssm.time_step_rank")?,
        conv_kernel: keys.size("ssm.conv_kernel")?,
        dt_b_c_norms: None,
    })
}

fn mamba2_mixer(file: &ModelFile) -> Result<Mamba2Spec> {
    let keys = file.keys;
    Ok(Mamba2Spec {
        // Mamba-2 stores its head count under Mamba's key.
        heads: keys.size("ssm.time_step_rank")?,
        inner_size: keys.size("ssm.inner_size")?,
        state_size: keys.size("ssm.state_size")?,
        groups: keys.size("ssm.group_count")?,
        conv_kernel: keys.size("ssm.conv_kernel")?,
        norm: Some(file.norm("ssm_norm")),
        is_beside_attention: false,
    })
}
