//! The keys of models with several residual streams.

use anyhow::{Context, Result, ensure};

use super::file::ModelFile;
use super::plain;
use crate::model::spec::{
    EndsSpec, HyperSpec, LayerSpec, OperatorSpec, Reads, StreamsEnd, StreamsSpec,
};

/// Published models have 20. The limit keeps a damaged key from stalling a run.
const MOST_SINKHORN_ITERATIONS: usize = 1000;

pub fn ends(file: &ModelFile, end: StreamsEnd) -> Result<EndsSpec> {
    let count = file.keys.size("hyper_connection.count")?;
    Ok(EndsSpec {
        streams: Some(StreamsSpec { count, end }),
        ..plain::ends(file)?
    })
}

pub fn hyper_connection(file: &ModelFile, prefix: &'static str) -> Result<HyperSpec> {
    const EPSILON: &str = "hyper_connection.epsilon";
    const ITERATIONS: &str = "hyper_connection.sinkhorn_iterations";
    let keys = file.keys;
    let sinkhorn_iterations = keys.size(ITERATIONS)?;
    ensure!(
        sinkhorn_iterations <= MOST_SINKHORN_ITERATIONS,
        "key {} is {sinkhorn_iterations}, more than {MOST_SINKHORN_ITERATIONS}",
        keys.full(ITERATIONS)
    );
    Ok(HyperSpec {
        prefix,
        norm_epsilon: file.epsilon,
        epsilon: keys
            .number(EPSILON)?
            .with_context(|| keys.missing(EPSILON))?,
        sinkhorn_iterations,
    })
}

/// Connects a layer's mixer through `hc_attn`, and its FFN through `hc_ffn`.
pub fn with_hyper_connections(file: &ModelFile, mut layer: LayerSpec) -> Result<LayerSpec> {
    for sublayer in &mut layer.sublayers {
        let prefix = match sublayer.operator {
            OperatorSpec::Mixer(_) => "hc_attn",
            _ => "hc_ffn",
        };
        sublayer.reads = Reads::Hyper(hyper_connection(file, prefix)?);
    }
    Ok(layer)
}
