//! GLM-5.3-Flash: KDA between layers of latent attention without positions, on several residual streams.

use anyhow::{Result, ensure};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{deepseek, deepseek4, kimi, plain, streams};
use crate::model::spec::{
    EndsSpec, Gating, IndexerSpec, KdaSpec, LatentSpec, LayerSpec, LengthGuard, MixerSpec,
    StreamsEnd,
};

/// Two converters chose two names for the same keys and tensors.
pub const ARCHITECTURES: &[Architecture] = &[named("glm5-next"), named("glm5next")];

const fn named(name: &'static str) -> Architecture {
    Architecture::new(name, glm5_next)
        .with_ends(ends)
        .with_prediction_layers()
        .ignoring(kimi::KDA_BIASES)
}

fn ends(file: &ModelFile) -> Result<EndsSpec> {
    streams::ends(file, StreamsEnd::Mean)
}

fn glm5_next(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = if kimi::has_kda(file, layer)? {
        MixerSpec::Kda(KdaSpec {
            length_guard: LengthGuard::AS_TRAINED,
            log_decay_bound: kimi::log_decay_bound(file)?,
            ..kimi::kda(file, layer)?
        })
    } else {
        file.keys.check_agrees("rope.dimension_count", 0)?;
        MixerSpec::Latent(LatentSpec {
            indexer: Some(indexer(file, layer)?),
            ..deepseek::attention_without_positions(file, layer)?
        })
    };
    let ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?;
    let ffn = deepseek4::with_clamps_before_silu(file, layer, ffn)?;
    streams::with_hyper_connections(file, plain::layer(file, mixer, "ffn_norm", ffn))
}

fn indexer(file: &ModelFile, layer: usize) -> Result<IndexerSpec> {
    const TAIL: &str = "attention.indexer.kpool_select_tail";
    let keys = file.keys;
    ensure!(
        keys.flag(TAIL)? != Some(false),
        "key {} is false, but an indexer that hides the tokens of an unfinished pool is not supported",
        keys.full(TAIL)
    );
    let kept = keys.size("attention.indexer.top_k")?;
    let context = file.options.context;
    ensure!(
        context <= kept,
        "in chunks of {context} tokens its indexer would choose {kept} keys for each query, which is \
         not supported; use -c {kept} or less"
    );
    let own = deepseek::indexer(file, Some(keys.size("attention.indexer.kpool")?))?;
    match deepseek::stored_indexer_type(file, layer)? {
        Some(false) => Ok(IndexerSpec::Reused),
        _ => Ok(own),
    }
}
