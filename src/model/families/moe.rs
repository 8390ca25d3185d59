//! Mixtures of experts: routers, shared experts, and the rules for which layers have them.

use anyhow::{Result, bail};

use super::{ModelFile, plain};
use crate::kernels::Activation;
use crate::model::spec::{
    DenseSpec, ExpertGroups, ExpertsSpec, FeedForwardSpec, Gate, Gating, MlpSpec, RouterInput,
    RouterSpec,
};

/// The tensor that biases the selection of experts.
pub const ROUTER_BIAS: &str = "exp_probs_b.bias";

pub fn has_experts(file: &ModelFile) -> Result<bool> {
    file.keys.is_positive("expert_count")
}

/// Describes a softmax router whose weights add up to 1.
pub fn router(file: &ModelFile) -> Result<RouterSpec> {
    let keys = file.keys;
    let mut router = RouterSpec {
        experts: keys.size("expert_count")?,
        used: keys.size("expert_used_count")?,
        gating: Gating::Softmax,
        bias: None,
        selects_by_logits: false,
        table: None,
        groups: None,
        is_normalised: true,
        scale: 1.0,
    };
    if let Some(count @ 2..) = keys.count("expert_group_count")? {
        router.groups = Some(ExpertGroups {
            count,
            used: keys.size("expert_group_used_count")?,
        });
    }
    Ok(router)
}

pub fn stored_gating(file: &ModelFile) -> Result<Option<Gating>> {
    match file.keys.count("expert_gating_func")? {
        None | Some(0) => Ok(None),
        Some(1) => Ok(Some(Gating::Softmax)),
        Some(2) => Ok(Some(Gating::Sigmoid)),
        Some(3) => Ok(Some(Gating::SoftmaxOfChosen)),
        Some(4) => Ok(Some(Gating::SqrtSoftplus)),
        Some(other) => bail!("expert gating function {other} is not supported"),
    }
}

pub fn experts(file: &ModelFile, layer: usize, router: RouterSpec) -> ExpertsSpec {
    let is_fused = file.has(layer, "ffn_gate_up_exps.weight");
    let gate = if is_fused {
        Gate::Fused("ffn_gate_up")
    } else {
        Gate::Separate
    };
    ExpertsSpec {
        mlp: MlpSpec {
            suffix: "_exps",
            gate,
            activation: Activation::Silu,
        },
        router,
        norm: None,
        router_input: RouterInput::Normed,
        weighs_inputs: false,
        latent: None,
        post_norm: None,
    }
}

/// Describes a shared expert, if the keys give it a count or a width.
pub fn shared_expert(file: &ModelFile) -> Result<Option<DenseSpec>> {
    let keys = file.keys;
    let is_there = keys.is_positive("expert_shared_count")?
        || keys.is_positive("expert_shared_feed_forward_length")?;
    Ok(is_there.then(|| plain::dense("_shexp")))
}

/// Whether a layer is one of the leading dense ones.
pub fn is_leading(file: &ModelFile, layer: usize) -> Result<bool> {
    Ok(layer < file.keys.count("leading_dense_block_count")?.unwrap_or(0))
}

/// Whether a layer has experts, in a model that has them in every `interleave_moe_layer_step`th.
pub fn ends_period(file: &ModelFile, layer: usize) -> Result<bool> {
    Ok((layer + 1).is_multiple_of(file.keys.size("interleave_moe_layer_step")?))
}

pub fn has_router(file: &ModelFile, layer: usize) -> bool {
    file.has(layer, "ffn_gate_inp.weight")
}

/// Names the layer's selection bias, if it has one. Some files store it without `.bias`.
pub fn bias(file: &ModelFile, layer: usize) -> Option<&'static str> {
    [ROUTER_BIAS, "exp_probs_b"]
        .into_iter()
        .find(|name| file.has(layer, name))
}

/// Describes a softmax router whose weights are normalized and scaled as the keys say.
pub fn scaled_router(file: &ModelFile) -> Result<RouterSpec> {
    let keys = file.keys;
    Ok(RouterSpec {
        is_normalised: keys.flag("expert_weights_norm")?.unwrap_or(false),
        scale: keys.nonzero("expert_weights_scale")?.unwrap_or(1.0),
        ..router(file)?
    })
}

/// Describes a router that follows all keys, with a sigmoid unless they name another function.
pub fn keyed_router(file: &ModelFile, layer: usize) -> Result<RouterSpec> {
    Ok(RouterSpec {
        gating: stored_gating(file)?.unwrap_or(Gating::Sigmoid),
        bias: bias(file, layer),
        ..scaled_router(file)?
    })
}

pub fn experts_only(file: &ModelFile, layer: usize, router: RouterSpec) -> FeedForwardSpec {
    FeedForwardSpec {
        dense: None,
        experts: Some(experts(file, layer, router)),
    }
}

/// Describes experts, with a shared one if the keys or the tensors show one.
pub fn with_shared_expert(
    file: &ModelFile,
    layer: usize,
    router: RouterSpec,
) -> Result<FeedForwardSpec> {
    let mut ffn = experts_only(file, layer, router);
    if shared_expert(file)?.is_some() || file.has(layer, "ffn_up_shexp.weight") {
        ffn.dense = Some(plain::dense("_shexp"));
    }
    Ok(ffn)
}

/// The first layers are dense, and the others have a [`keyed_router`].
pub fn after_leading_layers(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    if is_leading(file, layer)? {
        return Ok(plain::dense_only());
    }
    with_shared_expert(file, layer, keyed_router(file, layer)?)
}

/// Layers with a router tensor have a [`keyed_router`], and the others are dense.
pub fn wherever_stored(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    if !has_router(file, layer) {
        return Ok(plain::dense_only());
    }
    with_shared_expert(file, layer, keyed_router(file, layer)?)
}
