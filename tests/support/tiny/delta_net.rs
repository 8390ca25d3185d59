//! Hybrids of the gated delta net, in even layers, and gated attention.

use lim_imatrix::gguf::Value;

use super::Case;
use super::builder::{Builder, EXPERT_FFN, HEADS, KV_HEADS};

pub const CASES: &[Case] = &[
    Case::new("qwen3next", 2, qwen3next),
    Case::new("qwen3next-old", 2, qwen3next_old),
    Case::new("qwen35", 2, qwen35).predicting(),
    Case::new("qwen35moe", 2, qwen35moe),
];

const STATE: usize = 8;
const KEY_HEADS: usize = 2;
const VALUE_HEADS: usize = 4;
const CONVOLUTION: usize = 4;
const VALUES: usize = STATE * VALUE_HEADS;
const MIXED: usize = 2 * STATE * KEY_HEADS + VALUES;

pub fn qwen3next(b: &mut Builder) {
    qwen3next_with(b, split_input);
}

/// One matrix, `ssm_in`, for the input and the gate.
pub fn qwen3next_old(b: &mut Builder) {
    qwen3next_with(b, |b| b.matrix("ssm_in", &[b.width, MIXED + VALUES]));
}

fn qwen3next_with(b: &mut Builder, input: fn(&mut Builder)) {
    start(b, "qwen3next");
    b.route(4);
    b.each_layer(|b, layer| {
        mixer(b, layer, |b| {
            input(b);
            b.matrix("ssm_ba", &[b.width, 2 * VALUE_HEADS]);
        });
        b.separate_experts(EXPERT_FFN, 1.0);
        b.gated_shared_expert();
    });
}

pub fn qwen35(b: &mut Builder) {
    start(b, "qwen35");
    b.key("rope.dimension_sections", Value::from_iter([2, 1, 1, 0]));
    b.each_layer(|b, layer| {
        mixer(b, layer, qwen35_inputs);
        b.dense_ffn();
    });
}

pub fn qwen35moe(b: &mut Builder) {
    start(b, "qwen35moe");
    b.route(4);
    // The fourth pair falls to the section that never turns.
    b.key("rope.dimension_sections", Value::from_iter([1, 2, 1, 0]));
    b.key("rope.freq_base", 20.0);
    b.each_layer(|b, layer| {
        mixer(b, layer, qwen35_inputs);
        b.fused_experts();
        b.gated_shared_expert();
    });
}

pub fn start(b: &mut Builder, architecture: &'static str) {
    b.start(architecture);
    b.own_head_size();
    b.sizes(&[
        ("rope.dimension_count", 8),
        ("full_attention_interval", 2),
        ("ssm.conv_kernel", CONVOLUTION),
        ("ssm.state_size", STATE),
        ("ssm.group_count", KEY_HEADS),
        ("ssm.time_step_rank", VALUE_HEADS),
        ("ssm.inner_size", VALUES),
    ]);
    b.output();
}

fn split_input(b: &mut Builder) {
    b.matrix("attn_qkv", &[b.width, MIXED]);
    b.matrix("attn_gate", &[b.width, VALUES]);
}

pub fn qwen35_inputs(b: &mut Builder) {
    split_input(b);
    b.matrix("ssm_beta", &[b.width, VALUE_HEADS]);
    b.matrix("ssm_alpha", &[b.width, VALUE_HEADS]);
}

pub fn mixer(b: &mut Builder, layer: usize, delta_inputs: impl Fn(&mut Builder)) {
    if layer.is_multiple_of(2) && layer < b.layers {
        delta_inputs(b);
        b.f32_matrix("ssm_conv1d", &[CONVOLUTION, MIXED]);
        // A slow decay, so that the state matters over many tokens.
        b.uniform("ssm_a", &[VALUE_HEADS], -0.5, -0.02);
        b.bias("ssm_dt", &[VALUE_HEADS]);
        b.norm("ssm_norm", STATE);
        b.matrix("ssm_out", &[VALUES, b.width]);
    } else {
        for (name, heads) in [
            ("attn_q", 2 * HEADS),
            ("attn_k", KV_HEADS),
            ("attn_v", KV_HEADS),
        ] {
            b.matrix(name, &[b.width, heads * b.head]);
        }
        b.head_norms();
        b.attention_output();
    }
    b.norms(&["post_attention_norm"]);
}
