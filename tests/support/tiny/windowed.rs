//! Mixtures of experts and gated models whose layers differ in their windows and their RoPE.

use lim_imatrix::gguf::Value;

use super::builder::{Builder, EXPERT_FFN, HEADS, KV_HEADS, WINDOW};
use super::{Case, Reference};

pub const CASES: &[Case] = &[
    Case::new("mimo2", 2, mimo2).checked_by(Reference::B10572),
    Case::new("step35", 2, step35)
        .predicting()
        .checked_by(Reference::B10572),
    Case::new("minimax-m3", 2, minimax_m3).checked_by(Reference::B10572),
    Case::new("minimax-m3-sparse", 2, minimax_m3_sparse).checked_by(Reference::Library),
    Case::new("cohere2moe", 3, cohere2moe).checked_by(Reference::B10572),
    Case::new("llama4", 4, llama4),
    Case::new("spark2_5", 2, spark2_5)
        .not_swept()
        .checked_by(Reference::Library),
    Case::new("flint", 3, flint)
        .not_swept()
        .checked_by(Reference::Library),
    Case::new("maple", 2, maple)
        .not_swept()
        .checked_by(Reference::Library),
    Case::new("kolibri1", 2, kolibri1)
        .not_swept()
        .checked_by(Reference::Library),
];

/// Every other layer has a window.
pub fn listed_windows(b: &mut Builder) {
    b.sizes(&[("attention.sliding_window", WINDOW)]);
    let flags = (0..b.stored_layers()).map(|layer| layer % 2 == 1);
    b.key("attention.sliding_window_pattern", Value::from_iter(flags));
    b.key("rope.freq_base_swa", 30.0);
}

fn dense_then_experts(b: &mut Builder, layer: usize) {
    b.norms(&["ffn_norm"]);
    if layer == 0 {
        return b.dense_ffn();
    }
    b.separate_experts(EXPERT_FFN, 1.0);
    b.selection_bias();
    b.shared_expert(EXPERT_FFN);
}

fn mimo2(b: &mut Builder) {
    const VALUE_LEN: usize = 16;
    let kv_heads = |layer: usize| 1 + layer % 2;
    b.start("mimo2");
    b.own_head_size();
    b.route(4);
    listed_windows(b);
    b.sizes(&[
        ("attention.value_length", VALUE_LEN),
        ("rope.dimension_count", 8),
    ]);
    let counts = (0..b.stored_layers()).map(|layer| kv_heads(layer) as u32);
    b.key("attention.head_count_kv", Value::from_iter(counts));
    b.key("attention.value_scale", 0.7);
    b.each_layer(|b, layer| {
        let rows = HEADS * b.head + kv_heads(layer) * (b.head + VALUE_LEN);
        b.matrix("attn_qkv", &[b.width, rows]);
        b.scaled_matrix("attn_output", &[HEADS * VALUE_LEN, b.width], 2.0);
        b.norms(&["ffn_norm"]);
        if layer == 0 || layer >= b.layers {
            return b.dense_ffn();
        }
        b.uniform("attn_sinks.weight", &[HEADS], 0.0, 4.0);
        b.separate_experts(EXPERT_FFN, 1.0);
        b.selection_bias();
    });
    b.output();
}

fn step35(b: &mut Builder) {
    b.start("step35");
    b.own_head_size();
    b.keyed_router();
    listed_windows(b);
    for (key, limit) in [("swiglu_clamp_exp", 0.6_f32), ("swiglu_clamp_shexp", 0.9)] {
        let limits = (0..b.stored_layers()).map(|layer| layer as f32 * limit);
        b.key(key, Value::from_iter(limits));
    }
    b.uniform("rope_freqs.weight", &[b.head / 2], 1.0, 4.0);
    b.each_layer(|b, layer| {
        b.attention();
        b.head_norms();
        b.matrix("attn_gate", &[b.width, HEADS]);
        dense_then_experts(b, layer);
    });
    b.output();
}

/// Its indexer chooses all keys in chunks of up to 256 tokens.
fn minimax_m3(b: &mut Builder) {
    const INDEXER_LEN: usize = 16;
    b.start("minimax-m3");
    b.own_head_size();
    b.keyed_router();
    b.sizes(&[
        ("rope.dimension_count", 12),
        ("attention.indexer.head_count", KV_HEADS),
        ("attention.indexer.key_length", INDEXER_LEN),
        ("attention.indexer.top_k", 16),
        ("attention.indexer.block_size", 16),
        ("attention.indexer.local_blocks", 1),
    ]);
    b.each_layer(|b, layer| {
        b.attention();
        b.head_norms();
        dense_then_experts(b, layer);
        if layer > 0 {
            b.matrix("indexer.q_proj", &[b.width, KV_HEADS * INDEXER_LEN]);
            b.matrix("indexer.k_proj", &[b.width, INDEXER_LEN]);
            b.norm("indexer.q_norm", INDEXER_LEN);
            b.norm("indexer.k_norm", INDEXER_LEN);
        }
    });
    b.output();
}

/// Its indexer keeps four of a chunk's eleven blocks.
fn minimax_m3_sparse(b: &mut Builder) {
    minimax_m3(b);
    b.sizes(&[
        ("attention.indexer.top_k", 4),
        ("attention.indexer.block_size", 6),
        ("attention.indexer.local_blocks", 2),
    ]);
}

/// Of its layers without a window, only the dense one has RoPE.
fn cohere2moe(b: &mut Builder) {
    b.start("cohere2moe");
    b.own_head_size();
    b.keyed_router();
    // As in the converter's files, the list has no flag for a prediction layer.
    let flags = (0..b.layers).map(|layer| layer % 2 == 1);
    b.key("attention.sliding_window_pattern", Value::from_iter(flags));
    b.sizes(&[("attention.sliding_window", WINDOW)]);
    b.key("logit_scale", 0.1);
    b.each_layer(|b, layer| {
        b.attention();
        if layer == 0 {
            return b.dense_ffn();
        }
        b.separate_experts(EXPERT_FFN, 1.0);
        b.shared_expert(EXPERT_FFN);
    });
}

fn llama4(b: &mut Builder) {
    b.start("llama4");
    b.route(4);
    b.sizes(&[("interleave_moe_layer_step", 2)]);
    b.uniform("rope_freqs.weight", &[b.head / 2], 1.0, 4.0);
    b.each_layer(|b, layer| {
        b.attention();
        b.norms(&["ffn_norm"]);
        if layer % 2 == 0 {
            return b.dense_ffn();
        }
        b.separate_experts(EXPERT_FFN, 1.0);
        b.shared_expert(EXPERT_FFN);
    });
    b.output();
}

fn start_listed(b: &mut Builder, architecture: &'static str) {
    b.start(architecture);
    b.own_head_size();
    b.yarn(32);
    listed_windows(b);
    b.output();
}

fn spark2_5(b: &mut Builder) {
    start_listed(b, "spark2_5");
    b.sizes(&[
        ("rope.dimension_count", 8),
        ("rope.dimension_count_swa", 16),
    ]);
    b.each_layer(|b, _| {
        b.attention();
        b.matrix("attn_gate", &[b.width, HEADS]);
        b.norms(&["ffn_norm"]);
        b.dense_ffn();
    });
}

/// It overlooks the windows' own base.
fn flint(b: &mut Builder) {
    start_listed(b, "flint");
    b.keyed_router();
    b.key(
        "attention.rope_pattern",
        Value::from_iter((0..b.layers).map(|layer| layer != 2)),
    );
    b.each_layer(|b, layer| {
        b.attention();
        b.head_norms();
        b.uniform("attn_sinks.weight", &[HEADS], 0.0, 4.0);
        dense_then_experts(b, layer);
    });
}

fn maple(b: &mut Builder) {
    start_listed(b, "maple");
    b.route(4);
    b.sizes(&[("rope.dimension_count", 8)]);
    b.key("swiglu_clamp_exp", Value::from_iter(vec![0.7; b.layers]));
    b.each_layer(|b, _| {
        b.attention();
        b.head_norms();
        b.norms(&["ffn_norm"]);
        b.separate_experts(EXPERT_FFN, 1.0);
    });
}

fn kolibri1(b: &mut Builder) {
    start_listed(b, "kolibri1");
    b.keyed_router();
    b.key("rope.freq_base", 30.0);
    b.each_layer(|b, _| {
        b.attention();
        b.head_norms();
        b.norms(&["post_attention_norm", "ffn_norm", "post_ffw_norm"]);
        b.separate_experts(EXPERT_FFN, 1.0);
        b.selection_bias();
        b.shared_expert(EXPERT_FFN);
    });
}
