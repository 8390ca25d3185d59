//! What each word of `table.txt` adds to a model.

use super::builder::{Builder, EXPERT_FFN, SHARED_FFN};

/// Besides the words that are spelled out below, there are three forms:
///
/// - a name with `_norm` is a norm of the residual stream;
/// - `NAME.bias` is the bias of `NAME.weight`, which must have come before;
/// - `-NAME` takes `NAME.weight` back.
pub fn add(b: &mut Builder, word: &str) {
    let (width, ffn) = (b.width, b.ffn);
    let (queries, keys) = (b.heads * b.head, b.kv_heads * b.head);
    match word {
        // Keys
        "no_bos" => b.no_bos(),
        "own_head" => b.own_head_size(),
        "yarn" => b.yarn(256),
        "layer_norm" => b.key("attention.layer_norm_epsilon", 1e-2),
        "router" => b.route(4),
        "keyed_router" => b.keyed_router(),

        // Tensors outside the layers
        "rope_freqs" => b.uniform("rope_freqs.weight", &[b.head / 2], 1.0, 4.0),
        "rope_factors" => {
            b.uniform("rope_factors_short.weight", &[4], 1.0, 2.0);
            b.uniform("rope_factors_long.weight", &[4], 3.0, 8.0);
        }
        "position_embd" => b.f32_matrix(word, &[width, 512]),
        "output" => b.output(),
        // The embeddings serve as the output matrix.
        "tied" => {}

        // Attention
        "attention" => b.attention(),
        "fused_attention" => {
            add(b, "attn_qkv");
            b.attention_output();
        }
        "attn_qkv" => b.matrix(word, &[width, queries + 2 * keys]),
        "attn_output" => b.matrix(word, &[queries, width]),
        "qkv_biases" => b.attention_biases(),
        "head_norms" => b.head_norms(),
        "norms_over_all_heads" => {
            b.norm("attn_q_norm", queries);
            b.norm("attn_k_norm", keys);
        }
        "norms_for_each_head" => {
            b.uniform("attn_q_norm.weight", &[b.head, b.heads], 0.4, 1.7);
            b.uniform("attn_k_norm.weight", &[b.head, b.kv_heads], 0.4, 1.7);
        }
        "attn_gate" => b.matrix(word, &[width, queries]),
        "gate_for_each_head" => b.matrix("attn_gate", &[width, b.heads]),
        "attn_sinks" => b.uniform("attn_sinks.weight", &[b.heads], 0.0, 4.0),

        // Dense FFNs
        "dense" => b.dense_ffn(),
        "half_dense" => b.gated_ffn("", ffn / 2),
        "fused_dense" => {
            b.matrix("ffn_up", &[width, 2 * ffn]);
            b.matrix("ffn_down", &[ffn, width]);
        }
        "ffn_up" => b.matrix(word, &[width, ffn]),
        "ffn_down" => b.matrix(word, &[ffn, width]),

        // Experts
        "experts" => b.separate_experts(EXPERT_FFN, 1.0),
        // These have the dense width, whatever the key for experts says.
        "wide_experts" => b.separate_experts(ffn, 1.0),
        // Their values reach gpt-oss's clamp at 7.
        "strong_experts" => b.separate_experts(EXPERT_FFN, 4.0),
        "selection_bias" => b.selection_bias(),
        "selection_bias_without_suffix" => b.uniform("exp_probs_b", &[b.experts], -0.15, 0.15),
        "shared_expert" => b.shared_expert(EXPERT_FFN),
        "narrow_shared_expert" => b.shared_expert(SHARED_FFN),
        "gated_shared_expert" => b.gated_shared_expert(),
        "fused_shared_expert" => {
            b.matrix("ffn_up_shexp", &[width, 2 * SHARED_FFN]);
            b.matrix("ffn_down_shexp", &[SHARED_FFN, width]);
        }

        "post_norms_without_suffix" => {
            b.uniform("post_attention_norm", &[width], 0.4, 1.7);
            b.uniform("post_ffw_norm", &[width], 0.4, 1.7);
        }
        _ => add_by_form(b, word),
    }
}

fn add_by_form(b: &mut Builder, word: &str) {
    if let Some(name) = word.strip_prefix('-') {
        b.remove(&format!("{name}.weight"));
    } else if let Some(name) = word.strip_suffix(".bias") {
        b.bias_of(name);
    } else if word.contains("_norm") {
        b.norms(&[word]);
    } else {
        panic!("there is no part named {word}");
    }
}
