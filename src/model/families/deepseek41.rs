//! DeepSeek-V4.1: V4 with compressed keys that layers share, lagging hyper-connections, and Engram's n-gram embeddings.

use std::cmp::Ordering;

use anyhow::{Context, Result, ensure};

use super::{ModelFile, deepseek4, ngram, plain, sparse_latent};
use crate::model::Architecture;
use crate::model::spec::{
    Blocks, CandidateRole, Choice, CompressorSpec, IndexerKeys, IndexerSpec, LayerSpec, MixerSpec,
    NgramSpec, PoolsSpec, RopeSpec, StreamsEnd,
};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("deepseek41", deepseek41)
    .with_ends(|file| plain::ends_with_streams(file, StreamsEnd::Lagged))
    .ignoring(deepseek4::IMAGE_BIAS)
    .with_prediction_layers_if_stored()];

fn deepseek41(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = deepseek4::attention(file, layer)?;
    attention.head_norm_epsilon = None;
    attention.pools = pools(file, layer, &attention.rope)?;
    let mut ffn = deepseek4::feed_forward(file, layer)?;
    if let Some(experts) = &mut ffn.experts {
        experts.router.is_normalised &= experts.router.used > 1;
    }
    let spec = plain::layer(file, MixerSpec::Compressed(attention), "ffn_norm", ffn);
    let spec = deepseek4::with_hyper_connections(file, spec, deepseek4::sinkhorn(file)?, true)?;
    match ngram::layers(file)?
        .iter()
        .position(|&own| own == layer as u64)
    {
        Some(module) => Ok(ngram::before(spec, file, engram(file, module)?)),
        None => Ok(spec),
    }
}

/// A layer takes the keys, and the indexer's choice, of the latest source of each at or before it.
fn pools(file: &ModelFile, layer: usize, rope: &RopeSpec) -> Result<Option<PoolsSpec>> {
    let ratio = deepseek4::ratio(file, layer)?;
    if ratio == 0 {
        return Ok(None);
    }
    file.keys
        .check(deepseek4::RATIOS, ratio <= 2, "holds a number above 2")?;
    let key_source = source(file, "attention.kv_source_layers", layer)?;
    let choice_source = source(file, "attention.indexer.source_layers", layer)?;
    ensure!(
        choice_source >= key_source,
        "layer {layer} would reuse a choice among other keys than its own"
    );
    let compressor = CompressorSpec {
        gates: (ratio > 1).then_some("attn_compressor_gate"),
        pool_norm: Some(file.norm("attn_compressor_norm")),
        ..CompressorSpec::mean("attn_compressor_kv", ratio)
    };
    Ok(Some(PoolsSpec {
        ratio,
        compressor: (key_source == layer).then_some(compressor),
        shared_key_norm: Some(file.norm("indexer.k_norm")),
        indexer: Some(IndexerSpec {
            is_reused: choice_source != layer,
            rope: Some(rope.clone()),
            choice: choice(file, layer)?,
            ..sparse_latent::indexer_with(file, IndexerKeys::Given { ratio })?
        }),
    }))
}

/// Finds the latest of the layers that `key` lists, which must have pools like this one's.
fn source(file: &ModelFile, key: &str, layer: usize) -> Result<usize> {
    let listed = file
        .keys
        .integers(key)?
        .with_context(|| file.keys.missing(key))?;
    let latest = listed
        .into_iter()
        .filter(|&source| source <= layer as u64)
        .max();
    let source = latest.map_or(Ok(None), |source| {
        let is_alike = deepseek4::ratio(file, source as usize)? == deepseek4::ratio(file, layer)?;
        anyhow::Ok(is_alike.then_some(source as usize))
    })?;
    source.with_context(|| {
        format!(
            "key {} names no source with the pools of layer {layer}",
            file.keys.full(key)
        )
    })
}

fn choice(file: &ModelFile, layer: usize) -> Result<Choice> {
    const PROPOSER: &str = "attention.indexer.candidate_source_layer";
    let keys = file.keys;
    let stored = keys.metadata.get(&keys.full(PROPOSER));
    // A negative number means none.
    let Some(proposer) = stored.and_then(|value| value.as_usize()) else {
        return Ok(Choice::Keys);
    };
    let role = match layer.cmp(&proposer) {
        Ordering::Less => CandidateRole::None,
        Ordering::Equal => CandidateRole::Proposes,
        Ordering::Greater => CandidateRole::Obeys,
    };
    if role != CandidateRole::None {
        let is_alike = deepseek4::ratio(file, proposer)? == deepseek4::ratio(file, layer)?;
        let has_indexer =
            is_alike && source(file, "attention.indexer.source_layers", proposer)? == proposer;
        keys.check(
            PROPOSER,
            has_indexer,
            "names no layer with an indexer for the pools after it",
        )?;
    }
    Ok(Choice::Candidates {
        blocks: Blocks {
            len: keys.size("attention.indexer.candidate_block_size")?,
            pinned: 1,
        },
        top_k: keys.size("attention.indexer.candidate_top_k_blocks")?,
        role,
    })
}

fn engram(file: &ModelFile, module: usize) -> Result<NgramSpec> {
    const MAP: &str = "engram.token_map";
    const PADDING: &str = "engram.pad_token_id";
    let keys = file.keys;
    let token_map = keys.integers(MAP)?.with_context(|| keys.missing(MAP))?;
    let padding = keys
        .tokens(PADDING)?
        .and_then(|token| token_map.get(token).copied());
    let padding = padding.with_context(|| format!("key {} names no token", keys.full(PADDING)))?;
    let mut spec = ngram::spec(file, module, padding)?;
    spec.hash.token_map = Some(token_map);
    Ok(spec)
}
