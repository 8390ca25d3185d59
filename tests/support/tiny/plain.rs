//! Architectures that are the plain block with a few changes.

use lim_imatrix::gguf::Value;

use super::Case;
use super::builder::{Builder, EXPERT_FFN, HEADS, KV_HEADS, SHARED_FFN, WINDOW};

pub const CASES: &[Case] = &[
    Case::new("llama", 2, llama),
    Case::new("llama-tied", 2, llama_tied),
    Case::new("mixtral", 2, mixtral),
    Case::new("mistral3", 2, mistral3),
    Case::new("qwen2", 2, qwen2),
    Case::new("qwen2moe", 2, qwen2moe),
    Case::new("qwen3", 2, qwen3),
    Case::new("qwen3moe", 2, qwen3moe),
    Case::new("qwen3vl", 2, qwen3vl),
    Case::new("granite", 2, granite),
    Case::new("granitemoe", 2, granitemoe),
    Case::new("phi3-short", 2, |b| phi3(b, 256)),
    Case::new("phi3-long", 2, |b| phi3(b, 128)),
    Case::new("glm4moe", 2, glm4moe).predicting(),
    Case::new("gpt-oss", 2, gpt_oss),
    Case::new("minimax-m2", 2, minimax_m2),
    Case::new("gpt2", 2, gpt2),
];

fn dense_layers(b: &mut Builder, extras: fn(&mut Builder)) {
    b.each_layer(|b, _| {
        b.attention();
        b.norms(&["ffn_norm"]);
        b.dense_ffn();
        extras(b);
    });
}

fn routed_layers(b: &mut Builder, expert_ffn: usize, extras: fn(&mut Builder)) {
    b.route(4);
    b.each_layer(|b, _| {
        b.attention();
        b.norms(&["ffn_norm"]);
        b.separate_experts(expert_ffn, 1.0);
        extras(b);
    });
}

/// For architectures whose experts have the dense width, whatever the key for experts says.
fn narrow_ffn(b: &mut Builder) -> usize {
    const FFN: usize = 2 * EXPERT_FFN;
    b.sizes(&[("feed_forward_length", FFN)]);
    FFN
}

pub fn llama(b: &mut Builder) {
    b.start("llama");
    b.key("rope.scaling.factor", 2.0);
    b.uniform("rope_freqs.weight", &[b.head / 2], 1.0, 4.0);
    // llama ignores these two.
    b.sizes(&[("attention.sliding_window", WINDOW)]);
    b.key("attention.scale", 0.9);
    dense_layers(b, |_| {});
    b.output();
}

/// Tied embeddings, and every optional bias.
pub fn llama_tied(b: &mut Builder) {
    b.start("llama");
    b.own_head_size();
    b.key("rope.freq_base", 500.0);
    dense_layers(b, |b| {
        b.attention_biases();
        for (name, len) in [
            ("attn_output", b.width),
            ("ffn_gate", b.ffn),
            ("ffn_up", b.ffn),
            ("ffn_down", b.width),
        ] {
            b.bias(name, &[len]);
        }
    });
}

pub fn mixtral(b: &mut Builder) {
    b.start("llama");
    let ffn = narrow_ffn(b);
    routed_layers(b, ffn, |_| {});
    b.output();
}

pub fn mistral3(b: &mut Builder) {
    b.start("mistral3");
    b.yarn(20);
    b.key("rope.scaling.yarn_log_multiplier", 0.7);
    b.key("rope.scaling.yarn_beta_fast", 2.0);
    b.key("rope.scaling.yarn_beta_slow", 0.1);
    b.key("attention.temperature_scale", 0.3);
    dense_layers(b, |_| {});
    b.output();
}

pub fn qwen2(b: &mut Builder) {
    b.start("qwen2");
    b.no_bos();
    b.yarn(256);
    dense_layers(b, Builder::attention_biases);
    b.output();
    b.bias("output", &[super::VOCABULARY_LEN]);
}

pub fn qwen2moe(b: &mut Builder) {
    b.start("qwen2moe");
    routed_layers(b, EXPERT_FFN, |b| {
        b.attention_biases();
        b.gated_shared_expert();
    });
    b.output();
}

pub fn qwen3(b: &mut Builder) {
    b.start("qwen3");
    b.no_bos();
    b.own_head_size();
    dense_layers(b, Builder::head_norms);
    b.output();
}

pub fn qwen3moe(b: &mut Builder) {
    b.start("qwen3moe");
    b.own_head_size();
    routed_layers(b, EXPERT_FFN, Builder::head_norms);
    b.output();
}

pub fn qwen3vl(b: &mut Builder) {
    b.start("qwen3vl");
    b.own_head_size();
    // The last three pairs belong to no axis of text, and stand still.
    b.key(
        "rope.dimension_sections",
        Value::from_iter([3_i32, 3, 3, 3]),
    );
    b.key("rope.freq_base", 20.0);
    dense_layers(b, Builder::head_norms);
    b.output();
}

fn granite_scales(b: &mut Builder) {
    b.key("embedding_scale", 3.0);
    b.key("residual_scale", 0.6);
    b.key("attention.scale", 0.4);
    b.key("logit_scale", 2.0);
}

pub fn granite(b: &mut Builder) {
    b.start("granite");
    granite_scales(b);
    dense_layers(b, |_| {});
    b.output();
}

pub fn granitemoe(b: &mut Builder) {
    b.start("granitemoe");
    granite_scales(b);
    b.sizes(&[("expert_shared_feed_forward_length", SHARED_FFN)]);
    let ffn = narrow_ffn(b);
    routed_layers(b, ffn, |b| b.shared_expert(SHARED_FFN));
}

/// Short chunks count as 256 tokens, so the long factors apply if `original_context` is less.
pub fn phi3(b: &mut Builder, original_context: usize) {
    b.start("phi3");
    b.sizes(&[
        ("rope.dimension_count", 8),
        ("rope.scaling.original_context_length", original_context),
    ]);
    b.sizes(&[("attention.sliding_window", WINDOW)]);
    b.key("rope.scaling.attn_factor", 1.2);
    b.uniform("rope_factors_short.weight", &[4], 1.0, 2.0);
    b.uniform("rope_factors_long.weight", &[4], 3.0, 8.0);
    b.each_layer(|b, _| {
        b.matrix("attn_qkv", &[b.width, (HEADS + 2 * KV_HEADS) * b.head]);
        b.attention_output();
        b.norms(&["ffn_norm"]);
        b.matrix("ffn_up", &[b.width, 2 * b.ffn]);
        b.matrix("ffn_down", &[b.ffn, b.width]);
    });
    b.output();
}

pub fn glm4moe(b: &mut Builder) {
    b.start("glm4moe");
    b.own_head_size();
    b.route(4);
    b.sizes(&[
        ("rope.dimension_count", 8),
        ("expert_shared_count", 1),
        ("leading_dense_block_count", 1),
    ]);
    b.key("expert_weights_norm", true);
    b.key("expert_weights_scale", 2.5);
    b.each_layer(|b, layer| {
        b.attention();
        b.attention_biases();
        b.head_norms();
        b.norms(&["post_attention_norm"]);
        if layer == 0 {
            b.dense_ffn();
        } else {
            b.separate_experts(EXPERT_FFN, 1.0);
            b.selection_bias();
            b.shared_expert(EXPERT_FFN);
        }
    });
    b.output();
}

pub fn gpt_oss(b: &mut Builder) {
    b.start("gpt-oss");
    b.own_head_size();
    b.route(4);
    b.yarn(256);
    b.sizes(&[("attention.sliding_window", WINDOW)]);
    b.each_layer(|b, _| {
        b.attention();
        b.attention_biases();
        b.bias("attn_output", &[b.width]);
        b.uniform("attn_sinks.weight", &[HEADS], 0.0, 4.0);
        b.norms(&["post_attention_norm"]);
        // Large enough to reach the clamp at 7.
        b.separate_experts(EXPERT_FFN, 4.0);
        b.bias("ffn_gate_inp", &[b.experts]);
        b.bias("ffn_gate_exps", &[EXPERT_FFN, b.experts]);
        b.bias("ffn_up_exps", &[EXPERT_FFN, b.experts]);
        b.bias("ffn_down_exps", &[b.width, b.experts]);
    });
    b.output();
}

pub fn minimax_m2(b: &mut Builder) {
    b.start("minimax-m2");
    b.own_head_size();
    b.sizes(&[("rope.dimension_count", 8), ("expert_gating_func", 2)]);
    let ffn = narrow_ffn(b);
    routed_layers(b, ffn, |b| {
        b.norm("attn_q_norm", HEADS * b.head);
        b.norm("attn_k_norm", KV_HEADS * b.head);
        b.selection_bias();
    });
    b.output();
}

pub fn gpt2(b: &mut Builder) {
    b.start("gpt2");
    b.no_bos();
    b.sizes(&[("attention.head_count_kv", HEADS)]);
    b.key("attention.layer_norm_epsilon", 1e-2);
    b.f32_matrix("position_embd", &[b.width, 512]);
    b.bias("output_norm", &[b.width]);
    b.each_layer(|b, _| {
        b.norms(&["ffn_norm"]);
        b.bias("attn_norm", &[b.width]);
        b.bias("ffn_norm", &[b.width]);
        for (name, shape) in [
            ("attn_qkv", [b.width, 3 * b.width]),
            ("attn_output", [b.width, b.width]),
            ("ffn_up", [b.width, b.ffn]),
            ("ffn_down", [b.ffn, b.width]),
        ] {
            b.matrix(name, &shape);
            b.bias(name, &shape[1..]);
        }
    });
    b.output();
}
