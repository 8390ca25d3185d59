//! GLM: dense models with a fused FFN, from 4.5 on DeepSeek's experts, and in 5.3-Flash KDA and hyper-connections.

use anyhow::{Result, ensure};

use super::{ModelFile, deepseek, deepseek4, kimi, llama, moe, plain, rope, sparse_latent};
use crate::model::Architecture;
use crate::model::spec::{
    EndsSpec, FLA_EPSILON, FeedForwardSpec, Gate, Gating, IndexerKeys, IndexerSpec, KdaSpec,
    LayerSpec, MixerSpec, MlaSpec, QkNormSpan, StreamsEnd,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("glm4moe", glm4moe).predicting(plain::mtp_after_norm),
    Architecture::new("glm4", glm4).with_prediction_layers(),
    Architecture::new("chatglm", chatglm),
    // Two converters chose two names for the same keys and tensors.
    glm5_next_as("glm5-next"),
    glm5_next_as("glm5next"),
];

fn glm4moe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention =
        plain::attention(file, layer)?.with_sections(rope::contiguous_sections(file));
    if file.has(layer, "attn_q_norm.weight") {
        attention = attention.with_qk_norm(file, QkNormSpan::Head);
    }
    let mut ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?;
    if let Some(experts) = &mut ffn.experts {
        // The bias is not optional here.
        experts.router.bias = Some(moe::ROUTER_BIAS);
    }
    let mixer = MixerSpec::Attention(attention);
    Ok(plain::layer(file, mixer, "post_attention_norm", ffn))
}

fn glm4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    // The converter permutes the channels for NeoX RoPE only in the vision models.
    let attention = match rope::contiguous_sections(file) {
        None => llama::usual_attention(file, layer)?,
        sections => plain::attention(file, layer)?.with_sections(sections),
    };
    Ok(plain::block(file, attention, fused_ffn()).with_post_norms(file))
}

fn chatglm(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    Ok(plain::block(file, attention, fused_ffn()))
}

fn fused_ffn() -> FeedForwardSpec {
    plain::dense_only().with_dense_gate(Gate::Fused("ffn_up"))
}

const fn glm5_next_as(name: &'static str) -> Architecture {
    Architecture::new(name, glm5_next)
        .with_ends(glm5_next_ends)
        .with_prediction_layers()
        .ignoring(plain::QKV_BIASES)
}

fn glm5_next_ends(file: &ModelFile) -> Result<EndsSpec> {
    plain::ends_with_streams(file, StreamsEnd::Mean)
}

fn glm5_next(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = if file.is_recurrent(layer)? {
        MixerSpec::Kda(KdaSpec {
            l2_epsilon: FLA_EPSILON,
            log_decay_bound: kimi::log_decay_bound(file)?,
            ..kimi::kda(file, layer)?
        })
    } else {
        file.keys.check_agrees("rope.dimension_count", 0)?;
        MixerSpec::Latent(MlaSpec {
            indexer: Some(glm5_next_indexer(file, layer)?),
            ..deepseek::attention_without_positions(file, layer)?
        })
    };
    let ffn = deepseek::feed_forward(file, layer, Gating::Sigmoid)?;
    let ffn = deepseek4::with_clamps_before_silu(file, layer, ffn)?;
    deepseek4::with_hyper_connections(
        file,
        plain::layer(file, mixer, "ffn_norm", ffn),
        deepseek4::sinkhorn(file)?,
        false,
    )
}

/// It scores pools, and its key counts tokens.
fn glm5_next_indexer(file: &ModelFile, layer: usize) -> Result<IndexerSpec> {
    const TAIL: &str = "attention.indexer.kpool_select_tail";
    let keys = file.keys;
    ensure!(
        keys.flag(TAIL)? != Some(false),
        "key {} is false, but an indexer that hides the tokens of an unfinished pool is not supported",
        keys.full(TAIL)
    );
    let mut spec = sparse_latent::indexer(file, layer, sparse_latent::KEY_NORM_EPSILON)?;
    if let IndexerKeys::Own(pools) = &mut spec.keys {
        pools.ratio = keys.size("attention.indexer.kpool")?;
        pools.gates = Some("indexer_compressor_gate");
        pools.ape = Some("indexer_compressor_ape");
    }
    spec.top_k = (spec.top_k / spec.ratio()).max(1);
    Ok(spec)
}
