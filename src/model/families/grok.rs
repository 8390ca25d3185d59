//! Grok: soft-capped attention, GELU experts and post-norms. The defaults are Grok-1's, whose files lack the keys.

use anyhow::Result;

use super::rope::RopeKeys;
use super::{ModelFile, RopeOverrides, moe, plain};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{EndsSpec, LayerSpec};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("grok", grok).with_ends(ends)];

fn ends(file: &ModelFile) -> Result<EndsSpec> {
    let keys = file.keys;
    Ok(EndsSpec {
        embedding_scale: keys.nonzero("embedding_scale")?.unwrap_or(6144_f32.sqrt()),
        logit_scale: keys.number("logit_scale")?.unwrap_or(3_f32.sqrt().recip()),
        logit_cap: keys.positive("final_logit_softcapping")?,
        ..plain::ends(file)?
    })
}

fn grok(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let mut attention = plain::attention_without_positions(file, layer)?;
    attention.rope = Some(plain::rope(file, &rope_keys(file)?, attention.head_dim)?);
    attention.score_scale = keys
        .number("attention.output_scale")?
        .unwrap_or(128_f32.sqrt().recip());
    attention.score_cap = Some(keys.positive("attn_logit_softcapping")?.unwrap_or(30.0));

    let mut ffn = moe::experts_only(file, layer, moe::router(file)?);
    let mut ffn_post_norm = if file.has(layer, "layer_output_norm.weight") {
        file.norm("layer_output_norm")
    } else {
        file.norm("post_ffw_norm")
    };
    if file.has(layer, "ffn_up.weight") {
        ffn.dense = Some(plain::dense(""));
        // The sum of both branches is divided by √2 before its norm, which equals doubling the norm's epsilon.
        ffn_post_norm.epsilon *= 2.0;
    }
    let mut spec = plain::block(file, attention, ffn.with_activation(Activation::Gelu));
    spec.sublayers[0].post_norm = Some(file.norm("attn_output_norm"));
    spec.sublayers[1].post_norm = Some(ffn_post_norm);
    Ok(spec)
}

/// Grok's files store YaRN settings that other models take only from flags.
fn rope_keys(file: &ModelFile) -> Result<RopeKeys> {
    let user = file.options.rope;
    let stored = |name| file.keys.number(&format!("rope.scaling.yarn_{name}"));
    let extrapolation = stored("ext_factor")?.filter(|&factor| factor >= 0.0);
    let overrides = RopeOverrides {
        extrapolation: user.extrapolation.or(extrapolation),
        magnitude: user.magnitude.or(stored("attn_factor")?),
        beta_fast: user.beta_fast.or(stored("beta_fast")?).or(Some(8.0)),
        beta_slow: user.beta_slow.or(stored("beta_slow")?),
        ..user
    };
    RopeKeys::read_with(file, overrides)
}
