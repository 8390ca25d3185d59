//! Qwen3.8-Flash-Next: the layers of qwen35moe on several residual streams, with n-gram embeddings.

use anyhow::{Context, Result};

use super::{ModelFile, deepseek4, ngram, plain, qwen, sparse_latent};
use crate::model::Architecture;
use crate::model::spec::{
    AttentionSpec, CompressorSpec, EndsSpec, FLA_EPSILON, IndexerKeys, IndexerQuery, IndexerSpec,
    LayerSpec, LowRankSpec, MixerSpec, NgramSpec, NormKind, NormTensors, OperatorSpec, Reads,
    StreamsEnd,
};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("qwen4exp", qwen4exp)
    .with_ends(ends)
    .with_prediction_layers()];

fn ends(file: &ModelFile) -> Result<EndsSpec> {
    let mut ends =
        plain::ends_with_streams(file, StreamsEnd::LowRank(low_rank(file, "output_hc")?))?;
    ends.output_norm.kind = NormKind::Identity;
    ends.output_norm.tensors = NormTensors::None;
    Ok(ends)
}

fn qwen4exp(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut spec = qwen::qwen35(file, layer)?;
    for sublayer in &mut spec.sublayers {
        let prefix = match &mut sublayer.operator {
            OperatorSpec::Mixer(MixerSpec::DeltaNet(delta_net)) => {
                delta_net.l2_epsilon = FLA_EPSILON;
                delta_net.has_sigmoid_gate = true;
                "hc_attn"
            }
            OperatorSpec::Mixer(MixerSpec::Attention(attention)) => {
                attention.indexer = Some(indexer(file, layer, attention)?);
                "hc_attn"
            }
            _ => "hc_ffn",
        };
        sublayer.reads = Reads::LowRank(low_rank(file, prefix)?);
        sublayer.norm = None;
    }
    // llama.cpp has the state of a convolution for one layer only.
    let ngram_layers = ngram::layers(file)?;
    file.keys.check(
        ngram::LAYERS,
        ngram_layers.len() <= 1,
        "must name at most one layer",
    )?;
    if ngram_layers == [layer as u64] {
        spec = ngram::before(spec, file, ngrams(file)?);
    }
    Ok(spec)
}

fn low_rank(file: &ModelFile, prefix: &'static str) -> Result<LowRankSpec> {
    Ok(LowRankSpec {
        prefix,
        rank: file.keys.size("hyper_connection.low_rank")?,
        epsilon: file.epsilon,
    })
}

/// It scores the means of pools, and its key counts tokens. A ratio of 0 stands for full attention.
fn indexer(file: &ModelFile, layer: usize, attention: &AttentionSpec) -> Result<IndexerSpec> {
    let ratio = deepseek4::ratio(file, layer)?;
    let keys = CompressorSpec {
        pool_norm: Some(file.norm("indexer.k_norm")),
        ..CompressorSpec::mean("indexer.k_proj", ratio.max(1))
    };
    let spec = sparse_latent::indexer_with(file, IndexerKeys::Own(keys))?;
    Ok(IndexerSpec {
        query: IndexerQuery::NormedHeads(file.norm("indexer.q_norm")),
        rope: attention.rope.clone(),
        top_k: spec
            .top_k
            .checked_div(ratio)
            .map_or(file.options.context, |pools| pools.max(1)),
        ..spec
    })
}

fn ngrams(file: &ModelFile) -> Result<NgramSpec> {
    const SEPARATOR: &str = "ple.eos_token_id";
    let keys = file.keys;
    let separator = keys
        .tokens(SEPARATOR)?
        .with_context(|| keys.missing(SEPARATOR))?;
    Ok(NgramSpec {
        conv_kernel: Some(keys.size("ple.conv_kernel")?),
        ..ngram::spec(file, 0, separator as u64)?
    })
}
