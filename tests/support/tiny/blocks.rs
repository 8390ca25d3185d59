//! Layers with other norms, activations or positions than the plain block, or with their halves side by side.

use lim_imatrix::gguf::Value;

use super::Case;
use super::builder::{Builder, EXPERT_FFN, HEADS, KV_HEADS, SHARED_FFN, WINDOW};

pub const CASES: &[Case] = &[
    Case::new("bloom", 2, bloom),
    Case::new("stablelm", 2, stablelm),
    Case::new("olmo2", 2, olmo2),
    Case::new("apertus", 2, apertus),
    Case::new("hunyuan-dense", 2, hunyuan_dense),
    Case::new("ernie4_5-moe", 2, ernie_moe),
    Case::new("dbrx", 2, dbrx),
];

fn layer_norms(b: &mut Builder) {
    b.key("attention.layer_norm_epsilon", 1e-2);
    b.bias("output_norm", &[b.width]);
}

fn bloom(b: &mut Builder) {
    b.start("bloom");
    layer_norms(b);
    b.sizes(&[("attention.head_count_kv", HEADS)]);
    b.norms(&["token_embd_norm"]);
    b.bias("token_embd_norm", &[b.width]);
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

/// Its halves run side by side, and each head has its own weights in the norms.
fn stablelm(b: &mut Builder) {
    b.start("stablelm");
    layer_norms(b);
    b.sizes(&[("rope.dimension_count", 8)]);
    b.each_layer(|b, _| {
        b.bias("attn_norm", &[b.width]);
        b.attention();
        b.uniform("attn_q_norm.weight", &[b.head, HEADS], 0.4, 1.7);
        b.uniform("attn_k_norm.weight", &[b.head, KV_HEADS], 0.4, 1.7);
        b.dense_ffn();
    });
    b.output();
}

fn olmo2(b: &mut Builder) {
    b.start("olmo2");
    b.yarn(256);
    b.sizes(&[
        ("attention.sliding_window", WINDOW),
        ("attention.sliding_window_pattern", 2),
    ]);
    b.each_layer(|b, _| {
        b.remove("attn_norm.weight");
        b.attention();
        b.norm("attn_q_norm", HEADS * b.head);
        b.norm("attn_k_norm", KV_HEADS * b.head);
        b.norms(&["post_attention_norm", "post_ffw_norm"]);
        b.dense_ffn();
    });
    b.output();
}

fn apertus(b: &mut Builder) {
    b.start("apertus");
    for (key, first) in [
        ("alpha_p", -0.5_f32),
        ("alpha_n", 0.4),
        ("beta", 0.3),
        ("eps", -0.2),
    ] {
        let numbers = (0..b.layers).map(|layer| first + 0.05 * layer as f32);
        b.global_key(&format!("xielu.{key}"), Value::from_iter(numbers));
    }
    b.each_layer(|b, _| {
        b.attention();
        b.head_norms();
        b.norms(&["ffn_norm"]);
        b.matrix("ffn_up", &[b.width, b.ffn]);
        b.matrix("ffn_down", &[b.ffn, b.width]);
    });
    b.output();
}

fn hunyuan_dense(b: &mut Builder) {
    b.start("hunyuan-dense");
    b.own_head_size();
    b.key("rope.scaling.alpha", 50.0);
    b.each_layer(|b, _| {
        b.attention();
        b.head_norms();
        b.norms(&["ffn_norm"]);
        b.dense_ffn();
    });
    b.output();
}

fn ernie_moe(b: &mut Builder) {
    b.start("ernie4_5-moe");
    b.route(4);
    b.sizes(&[
        ("interleave_moe_layer_step", 1),
        ("leading_dense_block_count", 1),
        ("expert_shared_feed_forward_length", SHARED_FFN),
    ]);
    b.each_layer(|b, layer| {
        b.attention();
        // llama.cpp loads this bias and does not apply it.
        b.bias("attn_output", &[b.width]);
        b.norms(&["ffn_norm"]);
        if layer == 0 {
            return b.dense_ffn();
        }
        b.separate_experts(EXPERT_FFN, 1.0);
        b.selection_bias();
        b.shared_expert(SHARED_FFN);
    });
    b.output();
}

fn dbrx(b: &mut Builder) {
    b.start("dbrx");
    b.route(4);
    b.sizes(&[("feed_forward_length", EXPERT_FFN)]);
    b.key("attention.layer_norm_epsilon", 1e-2);
    b.key("attention.clamp_kqv", 1.2);
    b.each_layer(|b, _| {
        b.matrix("attn_qkv", &[b.width, (HEADS + 2 * KV_HEADS) * b.head]);
        b.attention_output();
        b.norms(&["attn_output_norm"]);
        b.separate_experts(EXPERT_FFN, 1.0);
    });
    b.output();
}
