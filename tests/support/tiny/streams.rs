//! Architectures with several residual streams, or with saved residuals.

use lim_imatrix::gguf::Value;
use lim_imatrix::quant::GgmlType;

use super::builder::{Builder, EXPERT_FFN, HEADS, OWN_HEAD, WINDOW};
use super::recurrent::{KDA_HEAD, KDA_INNER, kda_mixer, start_kda};
use super::{Case, Reference, VOCABULARY_LEN, deepseek, sparse};

pub const CASES: &[Case] = &[
    Case::new("deepseek4", 2, deepseek4)
        .predicting()
        .checked_by(Reference::B10572),
    Case::new("deepseek4-sparse", 2, deepseek4_sparse).checked_by(Reference::Library),
    Case::new("deepseek41", 7, deepseek41).checked_by(Reference::Library),
    Case::new("kimi-k3", 3, |b| kimi(b, "kimi-k3")).checked_by(Reference::B10572),
    Case::new("kimi-k31", 4, |b| kimi(b, "kimi-k31"))
        .not_swept()
        .checked_by(Reference::Library),
];

pub const STREAMS: usize = 4;
const QUERY_RANK: usize = 40;
const GROUPS: usize = 2;
const GROUP_RANK: usize = 20;
const INDEXER_HEADS: usize = 2;
/// So many that scores of 0, which tie, are rare.
const MANY_INDEXER_HEADS: usize = 16;
/// llama.cpp needs a multiple of 64.
const INDEXER_HEAD: usize = 64;
/// The layers take these in turn. A chunk of 64 tokens fills no long pool, so the usual two layers have none.
const POOL_LENS: [usize; 3] = [0, 4, 128];

fn start_deepseek4(b: &mut Builder, architecture: &'static str) {
    b.start(architecture);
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
}

fn deepseek4(b: &mut Builder) {
    start_deepseek4(b, "deepseek4");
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
    let stored = b.stored_layers();
    let limits = |first: f32| Value::from_iter((0..stored).map(|layer| first + 0.3 * layer as f32));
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

/// Its indexer keeps five of a chunk's sixteen pools.
fn deepseek4_sparse(b: &mut Builder) {
    deepseek4(b);
    b.sizes(&[("attention.indexer.top_k", 5)]);
}

/// The first layer has no pools. The next two have pools of two tokens, which the first of them makes and chooses among.
/// The others have pools of one, which the fourth layer makes; it proposes blocks, among which the sixth chooses again.
fn deepseek41(b: &mut Builder) {
    const ENGRAM_HEAD: usize = 16;
    const ENGRAM_ROWS: [u64; 4] = [53, 59, 61, 67];
    let layers = b.layers;
    let pool_len = |layer: usize| [0, 2, 2].get(layer).copied().unwrap_or(1);
    let [key_sources, choosers, engrams] = [&[1, 3][..], &[1, 3, 5], &[0, 2]]
        .map(|listed| Vec::from_iter(listed.iter().copied().filter(|&layer| layer < layers)));
    let listing = |layers: &[usize]| Value::from_iter(layers.iter().map(|&layer| layer as u32));
    start_deepseek4(b, "deepseek41");
    b.sizes(&[
        ("hash_layer_count", 0),
        ("attention.indexer.head_count", MANY_INDEXER_HEADS),
        ("attention.indexer.top_k", 11),
        ("attention.indexer.candidate_top_k_blocks", 5),
        ("attention.indexer.candidate_block_size", 4),
        ("ple.ngram_size", 3),
        ("ple.heads_per_ngram", 2),
        ("embedding_length_per_layer_input", ENGRAM_HEAD),
        ("engram.pad_token_id", 2),
    ]);
    b.key(
        "attention.indexer.candidate_source_layer",
        if layers > 3 { 3 } else { -1 },
    );
    b.key(
        "attention.compress_ratios",
        listing(&Vec::from_iter((0..layers).map(pool_len))),
    );
    b.key("attention.kv_source_layers", listing(&key_sources));
    b.key("attention.indexer.source_layers", listing(&choosers));
    for key in ["swiglu_clamp_exp", "swiglu_clamp_shexp"] {
        b.key(key, Value::from_iter(vec![0.9; layers]));
    }

    let heads = 0..4 * engrams.len();
    let multipliers = (1..=3 * engrams.len() as u64).map(|index| 3_141_592_653_589_793 * index + 1);
    b.key("ple.layers", listing(&engrams));
    b.key("ple.layer_multipliers", Value::from_iter(multipliers));
    b.key(
        "ple.head_offsets",
        Value::from_iter(heads.clone().map(|head| 67 * head as u64)),
    );
    b.key(
        "ple.head_vocab_sizes",
        Value::from_iter(heads.clone().map(|head| ENGRAM_ROWS[head % 4])),
    );
    b.key(
        "engram.token_map",
        Value::from_iter((0..VOCABULARY_LEN as i32).map(|token| 7 + token / 2)),
    );
    b.scaled_matrix(
        "per_layer_token_embd",
        &[ENGRAM_HEAD, 67 * heads.len()],
        3.0,
    );

    b.output();
    b.each_layer(|b, layer| {
        for prefix in ["hc_attn", "hc_ffn"] {
            hyper_connection(b, prefix, (2 + STREAMS) * STREAMS, 3);
        }
        compressed_attention(b, 0);
        if key_sources.contains(&layer) {
            b.matrix("attn_compressor_kv", &[b.width, OWN_HEAD]);
            b.norm("attn_compressor_norm", OWN_HEAD);
            if pool_len(layer) > 1 {
                b.matrix("attn_compressor_gate", &[b.width, OWN_HEAD]);
            }
            b.matrix("indexer.attn_k", &[OWN_HEAD, INDEXER_HEAD]);
            b.norm("indexer.k_norm", INDEXER_HEAD);
        }
        if choosers.contains(&layer) {
            b.matrix("indexer.proj", &[b.width, MANY_INDEXER_HEADS]);
            b.matrix(
                "indexer.attn_q_b",
                &[QUERY_RANK, MANY_INDEXER_HEADS * INDEXER_HEAD],
            );
        }
        if engrams.contains(&layer) {
            b.matrix("engram_kv", &[4 * ENGRAM_HEAD, (STREAMS + 1) * b.width]);
            b.uniform("engram_gate.weight", &[b.width, STREAMS], 0.4, 1.7);
        }
        b.norms(&["ffn_norm"]);
        b.separate_experts(EXPERT_FFN, 1.0);
        b.shared_expert(EXPERT_FFN);
        b.selection_bias();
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

/// The even layers save the residual and have KDA. The odd ones have gated latent attention, in K3.1 with an indexer.
fn kimi(b: &mut Builder, architecture: &'static str) {
    const SPACE: usize = 40;
    let has_indexer = architecture == "kimi-k31";
    start_kda(b, architecture, QUERY_RANK);
    if has_indexer {
        sparse::indexer_keys(b);
        b.sizes(&[("attention.indexer.top_k", 10)]);
    }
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
            if has_indexer {
                sparse::indexer(b, QUERY_RANK);
            }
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
