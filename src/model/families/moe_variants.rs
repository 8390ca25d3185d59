//! Mixtures of experts with grouped-query attention that need no file of their own.

use anyhow::{Context, Result};

use super::rope::DEFAULT_BASE;
use super::{ModelFile, llama, moe, plain, sparse_latent, windows};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    Blocks, Choice, CompressorSpec, ExpertsSpec, FeedForwardSpec, Gating, IndexerKeys,
    IndexerQuery, IndexerSpec, LayerSpec, MixerSpec, QkNormSpan, RouterInput, RouterSpec,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("deepseek", deepseek),
    Architecture::new("bailingmoe", bailingmoe),
    Architecture::new("bailingmoe2", with_normed_heads).with_prediction_layers(),
    Architecture::new("dots1", with_normed_heads),
    Architecture::new("ernie4_5", llama::dense).ignoring(&["attn_output.bias"]),
    Architecture::new("ernie4_5-moe", ernie_moe).ignoring(&["attn_output.bias"]),
    Architecture::new("minimax-m2", minimax_m2),
    Architecture::new("minimax-m3", minimax_m3),
    Architecture::new("mimo2", mimo2)
        .predicting(plain::mtp_before_norm)
        .ignoring(plain::QKV_BIASES_AND_DENSE_FFN),
    Architecture::new("gpt-oss", gpt_oss),
    Architecture::new("smallthinker", smallthinker),
];

fn deepseek(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    if moe::is_leading(file, layer)? {
        return Ok(plain::block(file, attention, plain::dense_only()));
    }
    let router = RouterSpec {
        gating: Gating::Softmax,
        is_normalised: false,
        ..moe::keyed_router(file, layer)?
    };
    let ffn = moe::with_shared_expert(file, layer, router)?;
    Ok(plain::block(file, attention, ffn))
}

fn bailingmoe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    // llama.cpp sizes the heads by this key.
    file.keys
        .check_agrees("rope.dimension_count", attention.head_dim)?;
    let router = RouterSpec {
        gating: Gating::Softmax,
        ..moe::keyed_router(file, layer)?
    };
    let ffn = moe::with_shared_expert(file, layer, router)?;
    Ok(plain::block(file, attention, ffn))
}

fn with_normed_heads(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    let ffn = moe::after_leading_layers(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

fn ernie_moe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    if moe::is_leading(file, layer)? || !moe::ends_period(file, layer)? {
        return llama::dense(file, layer);
    }
    let router = RouterSpec {
        bias: moe::bias(file, layer),
        ..moe::router(file)?
    };
    let ffn = moe::with_shared_expert(file, layer, router)?;
    let attention = llama::usual_attention(file, layer)?;
    Ok(plain::block(file, attention, ffn))
}

fn minimax_m2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::AllHeads);
    let mut ffn = plain::feed_forward(file, layer)?;
    if let Some(experts) = &mut ffn.experts {
        let gating = moe::stored_gating(file)?;
        experts.router.gating = gating.with_context(|| file.keys.missing("expert_gating_func"))?;
        experts.router.bias = Some(moe::ROUTER_BIAS);
    }
    Ok(plain::block(file, attention, ffn))
}

/// It has gpt-oss's activation, and an indexer in the layers with experts.
fn minimax_m3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let mut attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    if !moe::is_leading(file, layer)? {
        let of_tokens = CompressorSpec {
            token_norm: Some(file.norm("indexer.k_norm")),
            ..CompressorSpec::mean("indexer.k_proj", 1)
        };
        attention.indexer = Some(IndexerSpec {
            query: IndexerQuery::NormedHeads(file.norm("indexer.q_norm")),
            rope: attention.rope.clone(),
            choice: Choice::BlocksPerHead(Blocks {
                len: keys.size("attention.indexer.block_size")?,
                pinned: keys.count("attention.indexer.local_blocks")?.unwrap_or(0),
            }),
            ..sparse_latent::indexer_with(file, IndexerKeys::Own(of_tokens))?
        });
    }
    let ffn = moe::after_leading_layers(file, layer)?.with_activation(Activation::ClampedSwish);
    Ok(plain::block(file, attention, ffn))
}

/// It has short sliding windows with sinks, and value heads that are shorter than its key heads.
fn mimo2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let window = windows::listed(file, layer)?;
    let mut attention = windows::attention(file, layer, window, DEFAULT_BASE, 1.0)?;
    let value_len = keys.size_or("attention.value_length", file.width / attention.heads)?;
    keys.check_agrees("attention.value_length_swa", value_len)?;
    attention.value_len = Some(value_len);
    attention.has_sinks = file.has(layer, "attn_sinks.weight");

    let mut ffn = plain::dense_only();
    if moe::has_router(file, layer) {
        let router = RouterSpec {
            gating: Gating::Sigmoid,
            bias: moe::bias(file, layer),
            ..moe::router(file)?
        };
        ffn = moe::experts_only(file, layer, router);
    }
    let mut spec = plain::block(file, attention, ffn);
    // llama.cpp applies the value scale after `attn_output`, so that tensor's input is recorded without it.
    spec.sublayers[0].residual_scale = keys.nonzero("attention.value_scale")?.unwrap_or(1.0);
    Ok(spec)
}

/// It has attention sinks, a sliding window in every other layer, and experts with biases and a clamp.
fn gpt_oss(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 2, 0)?;
    let mut attention = windows::with_stored_rope(file, layer, window)?;
    attention.has_sinks = true;

    let mixer = MixerSpec::Attention(attention);
    let mut ffn = plain::feed_forward(file, layer)?.with_activation(Activation::ClampedSwish);
    if let Some(experts) = &mut ffn.experts {
        experts.router.gating = Gating::SoftmaxOfChosen;
        experts.router.is_normalised = false;
    }
    Ok(LayerSpec {
        required_biases: &[
            "attn_output",
            "ffn_gate_inp",
            "ffn_gate_exps",
            "ffn_up_exps",
            "ffn_down_exps",
        ],
        ..plain::layer(file, mixer, "post_attention_norm", ffn)
    })
}

/// Its router reads the input of the layer, before attention, and its experts are gated by ReLU.
fn smallthinker(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    // llama.cpp gives every window this length, whatever the key says.
    const WINDOW: usize = 4096;
    const PERIOD: usize = 4;
    let keys = file.keys;
    let has_windows = keys
        .tokens("attention.sliding_window")?
        .is_some_and(|len| len > 0);
    let window = windows::after_full_layer(file, layer, PERIOD)?.map(|_| WINDOW);
    // With sliding windows, the first layer of each period has no RoPE, unless the model has only one period.
    let has_rope = !has_windows || !layer.is_multiple_of(PERIOD) || file.layers == PERIOD;
    let attention = windows::with_stored_rope(file, layer, window)?.with_rope_only_if(has_rope);

    let router = RouterSpec {
        gating: moe::stored_gating(file)?.with_context(|| keys.missing("expert_gating_func"))?,
        ..moe::router(file)?
    };
    let ffn = FeedForwardSpec {
        dense: None,
        experts: Some(ExpertsSpec {
            router_input: RouterInput::LayerStart,
            ..moe::experts(file, layer, router)
        }),
    };
    let ffn = ffn.with_activation(Activation::Relu);
    Ok(plain::block(file, attention, ffn))
}
