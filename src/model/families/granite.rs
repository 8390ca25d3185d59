//! Granite: llama with factors on the embeddings, the scores, each sublayer's result and the logits.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::rope::RopeKeys;
use super::{llama, plain};
use crate::model::spec::{AttentionSpec, EndsSpec, LayerSpec, MixerSpec};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("granite", granite).with_ends(ends),
    Architecture::new("granitemoe", granite).with_ends(ends),
];

pub fn ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_scale: file.keys.nonzero("embedding_scale")?.unwrap_or(1.0),
        // The key holds a divisor.
        logit_scale: file.keys.nonzero("logit_scale")?.unwrap_or(1.0).recip(),
        ..plain::ends(file)?
    })
}

fn granite(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = attention(file, layer)?;
    layer_with(file, layer, MixerSpec::Attention(attention))
}

pub fn attention(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let keys = file.keys;
    let mut attention = llama::attention(file, layer, &RopeKeys::read(file)?)?;
    if let Some(scale) = keys.nonzero("attention.scale")? {
        attention.score_scale = scale;
    }
    // The converter uses this key to say whether the model has positions at all.
    if keys.flag("rope.scaling.finetuned")? == Some(false) {
        attention.rope = None;
    }
    Ok(attention)
}

pub fn layer_with(file: &ModelFile, layer: usize, mixer: MixerSpec) -> Result<LayerSpec> {
    let mut ffn = plain::feed_forward(file, layer)?;
    if ffn.experts.is_some() {
        ffn.dense = plain::shared_expert(file)?;
    }
    let mut spec = plain::layer(file, mixer, "ffn_norm", ffn);
    for sublayer in &mut spec.sublayers {
        sublayer.join.scale = file.keys.nonzero("residual_scale")?.unwrap_or(1.0);
    }
    Ok(spec)
}
