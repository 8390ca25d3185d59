//! Architectures with several residual streams, or with saved residuals.

use lim_imatrix::gguf::Value;
use lim_imatrix::quant::GgmlType;

use super::builder::{Builder, EXPERT_FFN, HEADS, OWN_HEAD, WINDOW};
use super::recurrent::{KDA_HEAD, KDA_INNER, kda_mixer, start_kda};
use super::{Case, Reference, VOCABULARY_LEN, deepseek};

pub const CASES: &[Case] = &[
    Case::new("deepseek4", 2, deepseek4)
        .predicting()
        .checked_by(Reference::B10572),
    Case::new("kimi-k3", 3, kimi_k3).checked_by(Reference::B10572),
];

pub const STREAMS: usize = 4;
const QUERY_RANK: usize = 40;
const GROUPS: usize = 2;
const GROUP_RANK: usize = 20;
const INDEXER_HEADS: usize = 2;
/// llama.cpp needs a multiple of 64.
const INDEXER_HEAD: usize = 64;
/// The layers take these in turn. A chunk of 64 tokens fills no long pool, so the usual two layers have none.
const POOL_LENS: [usize; 3] = [0, 4, 128];

fn deepseek4(b: &mut Builder) {
    b.start("deepseek4");
    b.own_head_size();
    b.yarn(64);
    b.route(4);
    b.sizes(&[
        ("attention.head_count_kv", 1),
        ("rope.dimension_count", 8),
        ("attention.q_lora_rank", QUERY_RANK),
        ("attention.sliding_window", WINDOW),
        ("attention.output_group_count", GROUPS),
        ("attention.output_lora_rank", GROUP_RANK),
        ("attention.indexer.head_count", INDEXER_HEADS),
        ("attention.indexer.key_length", INDEXER_HEAD),
        ("attention.indexer.top_k", 100),
        ("hyper_connection.count", STREAMS),
        ("hyper_connection.sinkhorn_iterations", 3),
        ("hash_layer_count", 1),
        ("expert_shared_count", 1),
        ("expert_gating_func", 4),
    ]);
    b.key("hyper_connection.epsilon", 0.03);
    b.key("rope.freq_base", 30.0);
    b.key("attention.compress_rope_freq_base", 200.0);
    b.key("expert_weights_scale", 1.5);
    b.key("expert_weights_norm", true);

    // The prediction layer has no pools.
    let layers = b.layers;
    let pool_len = |layer: usize| {
        if layer < layers {
            POOL_LENS[layer % 3]
        } else {
            0
        }
    };
    let pool_lens = (0..=layers).map(|layer| pool_len(layer) as u32);
    b.key("attention.compress_ratios", Value::from_iter(pool_lens));
    let limits =
        |first: f32| Value::from_iter((0..=layers).map(|layer| first + 0.3 * layer as f32));
    b.key("swiglu_clamp_exp", limits(0.8));
    b.key("swiglu_clamp_shexp", limits(1.3));

    b.output();
    hyper_connection(b, "output_hc", STREAMS, 1);
    b.each_layer(|b, layer| {
        for prefix in ["hc_attn", "hc_ffn"] {
            hyper_connection(b, prefix, (2 + STREAMS) * STREAMS, 3);
        }
        compressed_attention(b, pool_len(layer));
        b.norms(&["ffn_norm"]);
        b.separate_experts(EXPERT_FFN, 1.0);
        b.shared_expert(EXPERT_FFN);
        if layer == 0 {
            expert_table(b);
        } else {
            b.selection_bias();
        }
    });
}

pub fn hyper_connection(b: &mut Builder, prefix: &str, factors: usize, scales: usize) {
    b.matrix(&format!("{prefix}_fn"), &[STREAMS * b.width, factors]);
    b.uniform(&format!("{prefix}_base.weight"), &[factors], -1.5, 1.5);
    b.uniform(&format!("{prefix}_scale.weight"), &[scales], 0.4, 1.6);
}

fn compressed_attention(b: &mut Builder, pool_len: usize) {
    b.matrix("attn_q_a", &[b.width, QUERY_RANK]);
    b.norm("attn_q_a_norm", QUERY_RANK);
    b.scaled_matrix("attn_q_b", &[QUERY_RANK, HEADS * OWN_HEAD], 0.5);
    b.matrix("attn_kv", &[b.width, OWN_HEAD]);
    b.norm("attn_kv_a_norm", OWN_HEAD);
    b.uniform("attn_sinks.weight", &[HEADS], -1.0, 2.0);
    // The converter leaves out the third axis, and a test of its own covers that.
    b.matrix(
        "attn_output_a",
        &[HEADS / GROUPS * OWN_HEAD, GROUP_RANK, GROUPS],
    );
    b.scaled_matrix("attn_output_b", &[GROUPS * GROUP_RANK, b.width], 2.0);
    if pool_len > 0 {
        compressor(b, "attn_compressor", OWN_HEAD, pool_len);
    }
    if pool_len == 4 {
        b.matrix("indexer.proj", &[b.width, INDEXER_HEADS]);
        b.matrix(
            "indexer.attn_q_b",
            &[QUERY_RANK, INDEXER_HEADS * INDEXER_HEAD],
        );
        compressor(b, "indexer_compressor", INDEXER_HEAD, pool_len);
    }
}

fn compressor(b: &mut Builder, prefix: &str, head_len: usize, pool_len: usize) {
    let channels = if pool_len == 4 {
        2 * head_len
    } else {
        head_len
    };
    b.matrix(&format!("{prefix}_kv"), &[b.width, channels]);
    b.matrix(&format!("{prefix}_gate"), &[b.width, channels]);
    b.uniform(
        &format!("{prefix}_ape.weight"),
        &[channels, pool_len],
        -1.5,
        1.5,
    );
    b.norm(&format!("{prefix}_norm"), head_len);
}

/// Gives each token two different experts of the four.
fn expert_table(b: &mut Builder) {
    let of_token = |token: usize| [token % 4, (token + 1 + token / 4 % 3) % 4];
    let experts: Vec<_> = (0..VOCABULARY_LEN)
        .flat_map(of_token)
        .map(|expert| expert as f32)
        .collect();
    b.push(
        "ffn_gate_tid2eid.weight",
        &[2, VOCABULARY_LEN],
        GgmlType::I32,
        &experts,
    );
}

/// The even layers save the residual and have KDA. The odd ones have gated latent attention.
fn kimi_k3(b: &mut Builder) {
    const SPACE: usize = 40;
    start_kda(b, "kimi-k3", QUERY_RANK);
    b.sizes(&[("attn_res.block_size", 2), ("expert_latent_length", SPACE)]);
    b.key("expert_weights_norm", true);
    b.key("kda.gate_lower_bound", -0.7);
    b.key("activation.situ_beta", 1.2);
    b.key("activation.situ_linear_beta", 1.9);
    residual_scores(b, "output");
    b.each_layer(|b, layer| {
        residual_scores(b, "attn");
        residual_scores(b, "ffn");
        if layer.is_multiple_of(2) {
            kda_mixer(b);
            b.matrix("ssm_f_a", &[b.width, KDA_HEAD]);
            b.matrix("ssm_f_b", &[KDA_HEAD, KDA_INNER]);
            b.matrix("ssm_g", &[b.width, KDA_INNER]);
            b.uniform("ssm_a", &[HEADS], -3.0, -0.5);
        } else {
            deepseek::per_head_attention(b, QUERY_RANK);
            b.matrix("attn_gate", &[b.width, HEADS * b.head]);
        }
        b.norms(&["ffn_norm"]);
        if layer == 0 {
            return b.dense_ffn();
        }
        b.f32_matrix("ffn_gate_inp", &[b.width, b.experts]);
        b.selection_bias();
        b.matrix("ffn_routed_down", &[b.width, SPACE]);
        b.matrix("ffn_gate_exps", &[SPACE, EXPERT_FFN, b.experts]);
        b.matrix("ffn_up_exps", &[SPACE, EXPERT_FFN, b.experts]);
        b.matrix("ffn_down_exps", &[EXPERT_FFN, SPACE, b.experts]);
        b.norm("ffn_routed_norm", SPACE);
        b.scaled_matrix("ffn_routed_up", &[SPACE, b.width], 0.5);
        b.shared_expert(EXPERT_FFN);
    });
}

fn residual_scores(b: &mut Builder, reader: &str) {
    b.f32_matrix(&format!("{reader}_res_score"), &[b.width]);
}
