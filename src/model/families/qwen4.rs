//! Qwen3.8-Flash-Next: the layers of qwen35moe on several residual streams, with n-gram embeddings.

use anyhow::{Context, Result, ensure};

use super::{ModelFile, plain, qwen};
use crate::model::Architecture;
use crate::model::spec::{
    BlockIndexerSpec, EndsSpec, L2Norm, LayerSpec, LowRankSpec, MixerSpec, NgramHashSpec,
    NgramHeadSpec, NgramSpec, NormKind, NormTensors, OperatorSpec, Reads, StreamsEnd, SublayerSpec,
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
                delta_net.l2_norm = L2Norm::FLA;
                delta_net.has_sigmoid_gate = true;
                "hc_attn"
            }
            OperatorSpec::Mixer(MixerSpec::Attention(attention)) => {
                attention.indexer = Some(indexer(file)?);
                "hc_attn"
            }
            _ => "hc_ffn",
        };
        sublayer.reads = Reads::LowRank(low_rank(file, prefix)?);
        sublayer.norm = None;
    }
    if ngram_layer(file)? == Some(layer) {
        let ngram = SublayerSpec {
            norm: None,
            ..plain::sublayer(file, "", OperatorSpec::Ngram(ngram(file)?))
        };
        spec.sublayers.insert(0, ngram);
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

/// Here `top_k` counts tokens and not blocks, so a block is one token.
fn indexer(file: &ModelFile) -> Result<BlockIndexerSpec> {
    let keys = file.keys;
    Ok(BlockIndexerSpec {
        heads: keys.size("attention.indexer.head_count")?,
        head_dim: keys.size("attention.indexer.key_length")?,
        block_len: 1,
        top_k: keys.size("attention.indexer.top_k")?,
        tolerated_context: 0,
    })
}

/// A file has one table and one hash, so at most one layer can have n-grams.
fn ngram_layer(file: &ModelFile) -> Result<Option<usize>> {
    const KEY: &str = "ple.layers";
    let layers = file.keys.integers(KEY)?.unwrap_or_default();
    ensure!(
        layers.len() <= 1 && layers.iter().all(|&layer| layer < file.layers as u64),
        "key {} must name at most one of the {} layers",
        file.keys.full(KEY),
        file.layers
    );
    Ok(layers.first().map(|&layer| layer as usize))
}

fn ngram(file: &ModelFile) -> Result<NgramSpec> {
    Ok(NgramSpec {
        hash: hash(file)?,
        head_dim: file.keys.size("embedding_length_per_layer_input")?,
        conv_kernel: file.keys.size("ple.conv_kernel")?,
        epsilon: file.epsilon,
    })
}

/// Each n-gram size from 2 to `ngram_size` has `heads_per_ngram` consecutive heads.
fn hash(file: &ModelFile) -> Result<NgramHashSpec> {
    const LONGEST: &str = "ple.ngram_size";
    const SEPARATOR: &str = "ple.eos_token_id";
    const ROWS: &str = "ple.head_vocab_sizes";
    let keys = file.keys;
    let longest = keys.size(LONGEST)?;
    keys.check(LONGEST, longest >= 2, "is less than 2")?;
    let heads_per_ngram = keys.size("ple.heads_per_ngram")?;
    let head_count = (longest - 1) * heads_per_ngram;
    let first_rows = first_integers(file, "ple.head_offsets", head_count)?;
    let rows = first_integers(file, ROWS, head_count)?;
    keys.check(ROWS, !rows.contains(&0), "holds a 0")?;
    let head = |index: usize| NgramHeadSpec {
        tokens: 2 + index / heads_per_ngram,
        first_row: first_rows[index],
        rows: rows[index],
    };
    let separator = keys.tokens(SEPARATOR)?;
    Ok(NgramHashSpec {
        multipliers: first_integers(file, "ple.layer_multipliers", longest)?,
        separator: separator.with_context(|| keys.missing(SEPARATOR))? as u64,
        heads: (0..head_count).map(head).collect(),
    })
}

fn first_integers(file: &ModelFile, key: &str, count: usize) -> Result<Vec<u64>> {
    let keys = file.keys;
    let mut integers = keys.integers(key)?.with_context(|| keys.missing(key))?;
    ensure!(
        integers.len() >= count,
        "key {} has {} values, but the model's other keys imply {count}",
        keys.full(key),
        integers.len()
    );
    integers.truncate(count);
    Ok(integers)
}
