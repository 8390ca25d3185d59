//! Latent attention with an indexer that leaves keys out in the second half of a chunk.

use lim_imatrix::gguf::Value;

use super::builder::{Builder, EXPERT_FFN, HEADS, WINDOW};
use super::deepseek::{self, LATENT, QUERY_RANK, ROTATED, UNROTATED, VALUE};
use super::streams::{STREAMS, hyper_connection};
use super::{Case, Reference};

pub const CASES: &[Case] = &[
    Case::new("glm-dsa", 2, glm_dsa)
        .predicting()
        .checked_by(Reference::B10572),
    Case::new("deepseek32", 2, deepseek32).checked_by(Reference::B10572),
    Case::new("dots3note", 3, dots3note).checked_by(Reference::Library),
    Case::new("hy_v4", 3, hy_v4).checked_by(Reference::Library),
    Case::new("mistral-large4", 5, mistral_large4).checked_by(Reference::Library),
];

const INDEXER_HEADS: usize = 2;
/// llama.cpp needs a multiple of 64.
const INDEXER_HEAD: usize = 64;

pub fn indexer_keys(b: &mut Builder) {
    b.sizes(&[
        ("attention.indexer.head_count", INDEXER_HEADS),
        ("attention.indexer.key_length", INDEXER_HEAD),
        ("attention.indexer.top_k", 30),
    ]);
}

/// `query_width` is that of the input of its queries.
pub fn indexer(b: &mut Builder, query_width: usize) {
    b.matrix("indexer.proj", &[b.width, INDEXER_HEADS]);
    b.matrix("indexer.attn_k", &[b.width, INDEXER_HEAD]);
    b.matrix(
        "indexer.attn_q_b",
        &[query_width, INDEXER_HEADS * INDEXER_HEAD],
    );
    b.norm("indexer.k_norm", INDEXER_HEAD);
    b.bias("indexer.k_norm", &[INDEXER_HEAD]);
}

fn is_even(layer: usize) -> bool {
    layer.is_multiple_of(2)
}

/// Only the even layers run an indexer.
fn start(b: &mut Builder, architecture: &'static str, query_rank: usize) {
    deepseek::start_per_head(b, architecture, query_rank);
    indexer_keys(b);
    b.key(
        "attention.indexer.types",
        Value::from_iter((0..b.layers).map(is_even)),
    );
}

/// As the first files of GLM-5.2: all layers have an indexer's weights.
fn glm_dsa(b: &mut Builder) {
    start(b, "glm-dsa", QUERY_RANK);
    layers_with_indexers(b);
}

fn deepseek32(b: &mut Builder) {
    deepseek::start_per_head(b, "deepseek32", QUERY_RANK);
    indexer_keys(b);
    layers_with_indexers(b);
    b.yarn(256);
    b.key("rope.scaling.yarn_log_multiplier", 0.1);
}

fn layers_with_indexers(b: &mut Builder) {
    b.each_layer(|b, layer| {
        deepseek::per_head_attention(b, QUERY_RANK);
        indexer(b, QUERY_RANK);
        deepseek::feed_forward(b, layer);
    });
}

/// The odd layers have a window, and other sizes.
fn dots3note(b: &mut Builder) {
    const WINDOWED: [usize; 4] = [2, 64, 20, 16];
    let sizes = |layer| {
        if is_even(layer) {
            [HEADS, LATENT, UNROTATED, VALUE]
        } else {
            WINDOWED
        }
    };
    let [_, latent, unrotated, value] = WINDOWED;
    start(b, "dots3note", QUERY_RANK);
    b.sizes(&[
        ("attention.sliding_window", WINDOW),
        ("attention.kv_lora_rank_swa", latent),
        ("attention.key_length_swa", latent + ROTATED),
        ("attention.value_length_swa", latent),
        ("attention.key_length_mla_swa", unrotated + ROTATED),
        ("attention.value_length_mla_swa", value),
    ]);
    let layers = 0..b.layers;
    b.key(
        "attention.head_count",
        Value::from_iter(layers.clone().map(|layer| sizes(layer)[0] as u32)),
    );
    b.key(
        "attention.sliding_window_pattern",
        Value::from_iter(layers.map(|layer| !is_even(layer))),
    );
    b.key("rope.freq_base_swa", 30.0);
    b.each_layer(|b, layer| {
        let [heads, latent, unrotated, value] = sizes(layer);
        b.matrix("attn_q_a", &[b.width, QUERY_RANK]);
        b.norm("attn_q_a_norm", QUERY_RANK);
        b.matrix("attn_q_b", &[QUERY_RANK, heads * (unrotated + ROTATED)]);
        b.matrix("attn_kv_a_mqa", &[b.width, latent + ROTATED]);
        b.norm("attn_kv_a_norm", latent);
        b.norm("attn_k_norm", ROTATED);
        b.matrix("attn_k_b", &[unrotated, latent, heads]);
        b.matrix("attn_v_b", &[latent, value, heads]);
        b.matrix("attn_gate", &[b.width, heads]);
        b.scaled_matrix("attn_output", &[heads * value, b.width], 3.0);
        if is_even(layer) {
            indexer(b, QUERY_RANK);
        }
        deepseek::feed_forward(b, layer);
    });
}

fn hy_v4(b: &mut Builder) {
    start(b, "hy_v4", QUERY_RANK);
    b.sizes(&[("hyper_connection.count", STREAMS)]);
    b.key("hyper_connection.epsilon", 0.03);
    b.key("hyper_connection.magnitude", 1.4);
    b.key("swiglu_clamp_exp", Value::from_iter(vec![0.8; b.layers]));
    hyper_connection(b, "output_hc", STREAMS, 1);
    b.each_layer(|b, layer| {
        for prefix in ["hc_attn", "hc_ffn"] {
            hyper_connection(b, prefix, 2 * STREAMS, 2);
        }
        deepseek::per_head_attention(b, QUERY_RANK);
        b.matrix("attn_gate", &[b.width, HEADS * VALUE]);
        b.uniform("attn_sinks.weight", &[HEADS], 0.0, 3.0);
        if is_even(layer) {
            indexer(b, QUERY_RANK);
        }
        deepseek::feed_forward(b, layer);
    });
}

/// Of each five layers, the third and the fifth have no RoPE. The fifth takes the third's latent vectors, and the fourth
/// the second's.
fn mistral_large4(b: &mut Builder) {
    let has_rope = |layer: usize| !matches!(layer % 5, 2 | 4);
    let source = |layer: usize| if layer % 5 > 2 { layer - 2 } else { layer };
    start(b, "mistral-large4", 0);
    b.yarn(256);
    b.key("rope.scaling.yarn_log_multiplier", 0.7);
    b.key("attention.layer_norm_epsilon", 1e-2);
    b.key("final_logit_softcapping", 4.0);
    b.key(
        "attention.rope_pattern",
        Value::from_iter((0..b.layers).map(has_rope)),
    );
    b.key(
        "attention.kv_source_map",
        Value::from_iter((0..b.layers).map(|layer| source(layer) as u32)),
    );
    b.uniform("rope_freqs.weight", &[ROTATED / 2], 0.5, 3.0);
    let ssmax = |b: &mut Builder, kind: &str, heads| {
        b.uniform(&format!("{kind}.weight"), &[heads], 0.05, 0.3);
        b.uniform(&format!("{kind}.bias"), &[heads], 0.2, 0.9);
    };
    b.each_layer(|b, layer| {
        let rotated = if has_rope(layer) { ROTATED } else { 0 };
        b.matrix("attn_q", &[b.width, HEADS * (UNROTATED + ROTATED)]);
        if source(layer) == layer {
            b.matrix("attn_kv_a_mqa", &[b.width, LATENT + rotated]);
            b.norm("attn_kv_a_norm", LATENT);
        }
        b.scaled_matrix(
            "attn_k_b",
            &[UNROTATED + ROTATED - rotated, LATENT, HEADS],
            0.7,
        );
        b.matrix("attn_v_b", &[LATENT, VALUE, HEADS]);
        b.attention_output();
        ssmax(b, "attn_ssmax", HEADS);
        if is_even(layer) {
            indexer(b, b.width);
            b.norms(&["indexer.q_norm"]);
            b.bias_of("indexer.q_norm");
            ssmax(b, "indexer.ssmax", INDEXER_HEADS);
        }
        b.norms(&["ffn_norm"]);
        if layer == 0 {
            return b.dense_ffn();
        }
        b.separate_experts(EXPERT_FFN, 1.0);
        b.shared_expert(EXPERT_FFN);
    });
}
