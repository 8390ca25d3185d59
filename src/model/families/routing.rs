//! Mixtures of experts whose routers are described by keys, and the layers that have them.

use anyhow::Result;

use super::file::ModelFile;
use super::plain;
use crate::model::spec::{FeedForwardSpec, Gating, RouterSpec};

/// Whether a layer is one of the dense ones with which a mixture of experts starts.
pub fn is_leading(file: &ModelFile, layer: usize) -> Result<bool> {
    Ok(layer < file.keys.count("leading_dense_block_count")?.unwrap_or(0))
}

/// Whether a layer is the last of its period, where only those have experts.
pub fn ends_period(file: &ModelFile, layer: usize) -> Result<bool> {
    Ok((layer + 1).is_multiple_of(file.keys.size("interleave_moe_layer_step")?))
}

pub fn has_router(file: &ModelFile, layer: usize) -> bool {
    file.has(layer, "ffn_gate_inp.weight")
}

/// Names the bias on the choice of experts, if the layer has one. Some files store it without a suffix.
pub fn bias(file: &ModelFile, layer: usize) -> Option<&'static str> {
    [plain::ROUTER_BIAS, "exp_probs_b"]
        .into_iter()
        .find(|name| file.has(layer, name))
}

/// Describes a router that follows all keys, with a sigmoid unless they name another function.
pub fn keyed_router(file: &ModelFile, layer: usize) -> Result<RouterSpec> {
    let keys = file.keys;
    Ok(RouterSpec {
        gating: plain::stored_gating(file)?.unwrap_or(Gating::Sigmoid),
        bias: bias(file, layer),
        is_normalised: keys.flag("expert_weights_norm")?.unwrap_or(false),
        scale: keys.nonzero("expert_weights_scale")?.unwrap_or(1.0),
        ..plain::router(file)?
    })
}

pub fn experts_only(file: &ModelFile, layer: usize, router: RouterSpec) -> FeedForwardSpec {
    FeedForwardSpec {
        dense: None,
        experts: Some(plain::experts(file, layer, router)),
    }
}

/// Describes experts, with a shared one if the keys or the tensors show one.
pub fn with_shared_expert(
    file: &ModelFile,
    layer: usize,
    router: RouterSpec,
) -> Result<FeedForwardSpec> {
    let mut ffn = experts_only(file, layer, router);
    if plain::shared_expert(file)?.is_some() || file.has(layer, "ffn_up_shexp.weight") {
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

/// A layer is dense unless it has a router's matrix, and then that is a [`keyed_router`].
pub fn wherever_stored(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    if !has_router(file, layer) {
        return Ok(plain::dense_only());
    }
    with_shared_expert(file, layer, keyed_router(file, layer)?)
}
