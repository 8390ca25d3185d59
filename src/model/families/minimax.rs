//! MiniMax: normed queries and keys, and a bias on the choice of experts.

use anyhow::{Context, Result};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{plain, routing};
use crate::kernels::Activation;
use crate::model::spec::{BlockIndexerSpec, LayerSpec, MixerSpec, QkNormSpan};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("minimax-m2", minimax_m2),
    Architecture::new("minimax-m3", minimax_m3),
];

fn minimax_m2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::AllHeads);
    let mut ffn = plain::feed_forward(file, layer)?;
    if let Some(experts) = &mut ffn.experts {
        let gating = plain::stored_gating(file)?;
        experts.router.gating = gating.with_context(|| file.keys.missing("expert_gating_func"))?;
        experts.router.bias = Some(plain::ROUTER_BIAS);
    }
    Ok(plain::layer(
        file,
        MixerSpec::Attention(attention),
        "ffn_norm",
        ffn,
    ))
}

/// It has gpt-oss's activation, and an indexer in the layers with experts.
fn minimax_m3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let mut attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    if !routing::is_leading(file, layer)? {
        attention.indexer = Some(BlockIndexerSpec {
            heads: keys.size("attention.indexer.head_count")?,
            head_len: keys.size("attention.indexer.key_length")?,
            block_len: keys.size("attention.indexer.block_size")?,
            chosen_blocks: keys.size("attention.indexer.top_k")?,
            // Published models choose this many keys, and llama.cpp runs any without flash attention.
            tolerated_context: 2048,
        });
    }
    let ffn = routing::after_leading_layers(file, layer)?.with_activation(Activation::ClampedSwish);
    Ok(plain::block(file, attention, ffn))
}
