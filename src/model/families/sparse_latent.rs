//! Latent attention with an indexer (DSA): DeepSeek-V3.2, GLM-5, dots3-note, Hy4 and Mistral Large 4.

use anyhow::{Context, Result};

use super::deepseek::{self, with_experts, yarn_attention};
use super::rope::RopeKeys;
use super::{ModelFile, deepseek4, gemma, plain, windows};
use crate::model::Architecture;
use crate::model::spec::{
    Choice, CompressorSpec, EndsSpec, Gating, HyperMixing, IndexerKeys, IndexerQuery, IndexerSpec,
    KvSharing, LatentGate, LayerSpec, MixerSpec, MlaSpec, NormKind, NormSpec, NormTensors,
    RopeFactors, RopeSpec, RopeType, StreamsEnd,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("deepseek32", deepseek32).predicting(plain::mtp_after_norm),
    Architecture::new("glm-dsa", glm_dsa).predicting(plain::mtp_after_norm),
    Architecture::new("dots3note", dots3note).with_prediction_layers(),
    Architecture::new("hy_v4", hy_v4)
        .with_ends(hy_v4_ends)
        .with_prediction_layers(),
    Architecture::new("mistral-large4", mistral_large4).with_ends(mistral_large4_ends),
];

const TOP_K: &str = "attention.indexer.top_k";
/// The key that says for each layer whether it runs its own indexer.
const TYPES: &str = "attention.indexer.types";
/// The epsilon of the norm on an indexer's keys, where no key holds it.
pub const KEY_NORM_EPSILON: f32 = 1e-6;

fn deepseek32(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut rope = RopeKeys::read(file)?;
    let multiplier = deepseek::yarn_multiplier(file)?;
    rope.divide_mscale(multiplier);
    let mut attention = yarn_attention(file, layer, &rope, multiplier)?;
    attention.indexer = Some(IndexerSpec {
        rope: Some(rope.spec(attention.rope_dim, RopeType::Neox)?),
        is_reused: false,
        ..indexer(file, layer, KEY_NORM_EPSILON)?
    });
    with_experts(file, layer, attention, Gating::Sigmoid)
}

fn glm_dsa(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = yarn_attention(file, layer, &RopeKeys::read(file)?, 0.0)?;
    attention.indexer = Some(IndexerSpec {
        rope: attention.rope.clone(),
        is_reused: !runs_own_indexer(file, layer)?,
        ..indexer(file, layer, KEY_NORM_EPSILON)?
    });
    with_experts(file, layer, attention, Gating::Sigmoid)
}

/// Its sliding-window layers have sizes and a RoPE base of their own, and no indexer.
fn dots3note(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut rope = RopeKeys::read(file)?;
    let window = windows::listed(file, layer)?;
    let end = if window.is_some() { "_swa" } else { "" };
    let mut attention = MlaSpec {
        window,
        gate: Some(LatentGate::PerHead),
        rope_key_norm: Some(file.norm("attn_k_norm")),
        ..deepseek::attention_sized_by(file, layer, end)?
    };
    if window.is_some() {
        rope.base = file.keys.required_number("rope.freq_base_swa")?;
    } else {
        attention.indexer = Some(IndexerSpec {
            rope: Some(rope.spec(attention.rope_dim, RopeType::Neox)?),
            ..indexer(file, layer, KEY_NORM_EPSILON)?
        });
    }
    attention.rope = Some(rope.spec(attention.rope_dim, RopeType::Normal)?);
    with_experts(file, layer, attention, Gating::Sigmoid)
}

fn hy_v4_ends(file: &ModelFile) -> Result<EndsSpec> {
    let hyper = deepseek4::hyper_connection(file, "output_hc", independent_streams(file)?)?;
    plain::ends_with_streams(file, StreamsEnd::Hyper(hyper))
}

fn independent_streams(file: &ModelFile) -> Result<HyperMixing> {
    let magnitude = file.keys.required_number("hyper_connection.magnitude")?;
    Ok(HyperMixing::None { magnitude })
}

fn hy_v4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = MlaSpec {
        gate: Some(LatentGate::PerChannel),
        has_sinks: true,
        ..deepseek::attention(file, layer, &RopeKeys::read(file)?)?
    };
    if file.keys.is_positive(TOP_K)? {
        attention.indexer = Some(IndexerSpec {
            rope: attention.rope.clone().map(|rope| RopeSpec {
                is_at_end: true,
                ..rope
            }),
            ..indexer(file, layer, file.epsilon)?
        });
    }
    let mut ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?;
    // Only the routed experts are clamped.
    if let Some(experts) = &mut ffn.experts {
        experts.mlp.activation =
            deepseek4::activation(file.keys.number_in_layer("swiglu_clamp_exp", layer)?);
    }
    let spec = plain::layer(file, MixerSpec::Latent(attention), "ffn_norm", ffn);
    deepseek4::with_hyper_connections(file, spec, independent_streams(file)?, false)
}

fn mistral_large4_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        logit_cap: gemma::soft_cap(file, "final_logit_softcapping", 0.0)?,
        ..plain::ends(file)?
    })
}

/// Its RoPE frequencies are learned, some layers have no positions, and some reuse an earlier one's latent vectors.
fn mistral_large4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let mut attention = MlaSpec {
        has_ssmax: true,
        kv_sharing: kv_sharing(file, layer)?,
        ..deepseek::attention_without_positions(file, layer)?
    };
    if keys
        .flag_or_flags("attention.rope_pattern", layer)?
        .unwrap_or(true)
    {
        let mut rope = RopeKeys::read(file)?;
        if let Some(multiplier) = keys.number("rope.scaling.yarn_log_multiplier")? {
            rope.divide_mscale(multiplier.into());
        }
        attention.rope = Some(RopeSpec {
            factors: RopeFactors::Required,
            ..rope.spec(attention.rope_dim, RopeType::Normal)?
        });
    } else {
        attention.nope_dim = attention.key_len();
        attention.cache_padding = std::mem::take(&mut attention.rope_dim);
    }
    let epsilon = keys.required_number("attention.layer_norm_epsilon")?;
    attention.indexer = Some(IndexerSpec {
        query: IndexerQuery::Renormed(layer_norm("indexer.q_norm", epsilon)),
        has_ssmax: true,
        rope: attention.rope.clone(),
        ..indexer(file, layer, epsilon)?
    });
    with_experts(file, layer, attention, Gating::Softmax)
}

/// A key names each layer's source. A set of shared vectors is used again once its last reader is past.
fn kv_sharing(file: &ModelFile, layer: usize) -> Result<KvSharing> {
    const KEY: &str = "attention.kv_source_map";
    let Some(sources) = file.keys.integers(KEY)? else {
        return Ok(KvSharing::None);
    };
    let is_source = |&source: &u64| source <= layer as u64 && sources[source as usize] == source;
    let source = *sources
        .get(layer)
        .filter(|source| is_source(source))
        .with_context(|| {
            format!(
                "key {} names no earlier layer with keys for layer {layer}",
                file.keys.full(KEY)
            )
        })? as usize;
    let last_reader = |source: usize| sources.iter().rposition(|&read| read == source as u64);
    // The last reader of each set so far.
    let mut sets: Vec<usize> = vec![];
    for earlier in 0..=source {
        let Some(last) = last_reader(earlier).filter(|&last| last > earlier) else {
            continue;
        };
        let set = sets
            .iter()
            .position(|&last| last < earlier)
            .unwrap_or(sets.len());
        sets.resize(sets.len().max(set + 1), 0);
        sets[set] = last;
        if earlier == source {
            return Ok(if source == layer {
                KvSharing::Stores(set)
            } else {
                KvSharing::Reuses(set)
            });
        }
    }
    Ok(KvSharing::None)
}

/// Describes an indexer without RoPE that scores single tokens, with this epsilon in the norm on its keys.
pub fn indexer(file: &ModelFile, layer: usize, epsilon: f32) -> Result<IndexerSpec> {
    let keys = CompressorSpec {
        token_norm: Some(layer_norm("indexer.k_norm", epsilon)),
        ..CompressorSpec::mean("indexer.attn_k", 1)
    };
    let mut spec = indexer_with(file, IndexerKeys::Own(keys))?;
    if layer < file.layers {
        spec.is_reused = file.keys.flag_or_flags(TYPES, layer)? == Some(false);
    } else {
        // As in llama.cpp, prediction layers attend to all keys.
        spec.top_k = file.options.context;
    }
    Ok(spec)
}

/// Reads the keys that all indexers have.
pub fn indexer_with(file: &ModelFile, keys: IndexerKeys) -> Result<IndexerSpec> {
    Ok(IndexerSpec {
        heads: file.keys.size("attention.indexer.head_count")?,
        head_dim: file.keys.size("attention.indexer.key_length")?,
        is_reused: false,
        query: IndexerQuery::Latent,
        has_ssmax: false,
        keys,
        rope: None,
        top_k: file.keys.size(TOP_K)?,
        choice: Choice::Keys,
    })
}

fn layer_norm(tensor: &'static str, epsilon: f32) -> NormSpec {
    NormSpec {
        tensor,
        kind: NormKind::Layer,
        tensors: NormTensors::WeightAndBias,
        epsilon,
    }
}

/// From GLM-5.2 on, most layers reuse the top-k keys of an earlier layer's indexer.
fn runs_own_indexer(file: &ModelFile, layer: usize) -> Result<bool> {
    let keys = file.keys;
    // The key does not cover prediction layers.
    if layer >= file.layers {
        return Ok(file.has(layer, "indexer.proj.weight"));
    }
    if let Some(is_own) = keys.flag_or_flags(TYPES, layer)? {
        return Ok(is_own);
    }
    // The first files of GLM-5.2 lack the key. llama.cpp knows them by their long context.
    let has_long_context = keys.tokens("context_length")?.unwrap_or(0) >= 1 << 20;
    Ok(!has_long_context || layer < 3 || layer % 4 == 2)
}
