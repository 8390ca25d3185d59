//! Gemma 4, with tied embeddings.

use lim_imatrix::gguf::Value;
use lim_imatrix::quant::GgmlType;

use super::Case;
use super::VOCABULARY_LEN;
use super::builder::{Builder, HEADS, KV_HEADS, OWN_HEAD, WINDOW};

pub const CASES: &[Case] = &[
    Case::new("gemma4-moe", 2, gemma4_moe),
    Case::new("gemma4-per-layer", 4, gemma4_per_layer),
];

const WINDOWED_HEAD: usize = 8;
const PER_LAYER_INPUT: usize = 6;

pub fn gemma4_moe(b: &mut Builder) {
    start_gemma4(b, 0);
    b.route(4);
    b.each_layer(|b, layer| {
        gemma4_layer(b, layer, true);
        b.norms(&["post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"]);
        b.fused_experts();
        b.uniform("ffn_gate_inp.scale", &[b.width], 4.0, 12.0);
        b.uniform("ffn_down_exps.scale", &[b.experts], 0.4, 1.7);
    });
}

/// Per-layer inputs. From four layers up, the last two reuse keys and values, and the last still stores its
/// own unused matrix for keys.
pub fn gemma4_per_layer(b: &mut Builder) {
    start_gemma4(b, PER_LAYER_INPUT);
    let shared = if b.layers >= 4 {
        b.layers - (b.layers - 2) / 2 * 2
    } else {
        0
    };
    b.sizes(&[("attention.shared_kv_layers", shared)]);
    b.scaled_matrix(
        "per_layer_token_embd",
        &[PER_LAYER_INPUT * b.layers, VOCABULARY_LEN],
        2.0,
    );
    b.matrix(
        "per_layer_model_proj",
        &[b.width, PER_LAYER_INPUT * b.layers],
    );
    b.norm("per_layer_proj_norm", PER_LAYER_INPUT);
    b.each_layer(|b, layer| {
        gemma4_layer(b, layer, layer < b.layers - shared || layer == b.layers - 1);
        b.scaled_matrix("inp_gate", &[b.width, PER_LAYER_INPUT], 0.4);
        b.matrix("proj", &[PER_LAYER_INPUT, b.width]);
        b.norms(&["post_norm"]);
    });
}

fn is_windowed(layer: usize) -> bool {
    layer.is_multiple_of(2)
}

fn kv_heads(layer: usize) -> usize {
    if is_windowed(layer) { KV_HEADS } else { 1 }
}

fn start_gemma4(b: &mut Builder, per_layer_input: usize) {
    b.start("gemma4");
    b.own_head_size();
    b.sizes(&[("attention.sliding_window", WINDOW)]);
    b.key("final_logit_softcapping", 4.0);
    b.sizes(&[
        ("attention.key_length_swa", WINDOWED_HEAD),
        ("attention.value_length_swa", WINDOWED_HEAD),
        ("rope.dimension_count_swa", WINDOWED_HEAD),
        ("embedding_length_per_layer_input", per_layer_input),
    ]);
    b.key("rope.freq_base", 1e5);
    b.key("rope.freq_base_swa", 500.0);
    b.key(
        "attention.sliding_window_pattern",
        Value::from_iter((0..b.layers).map(is_windowed)),
    );
    b.key(
        "attention.head_count_kv",
        Value::from_iter((0..b.layers).map(|layer| kv_heads(layer) as i32)),
    );
    let only_two_pairs_turn: Vec<_> = (0..OWN_HEAD / 2)
        .map(|pair| if pair < 2 { 1.0 } else { 1e30 })
        .collect();
    b.push(
        "rope_freqs.weight",
        &[OWN_HEAD / 2],
        GgmlType::F32,
        &only_two_pairs_turn,
    );
}

/// Layers without a window have no value matrix: their values start from the keys.
fn gemma4_layer(b: &mut Builder, layer: usize, stores_keys: bool) {
    b.head = if is_windowed(layer) {
        WINDOWED_HEAD
    } else {
        OWN_HEAD
    };
    b.matrix("attn_q", &[b.width, HEADS * b.head]);
    // Small, since scores are not scaled and a softmax that picks one key magnifies every rounding.
    b.uniform("attn_q_norm.weight", &[b.head], 0.15, 0.6);
    if stores_keys {
        b.matrix("attn_k", &[b.width, kv_heads(layer) * b.head]);
        b.norm("attn_k_norm", b.head);
        if is_windowed(layer) {
            b.matrix("attn_v", &[b.width, kv_heads(layer) * b.head]);
        }
    }
    b.attention_output();
    b.norms(&["post_attention_norm", "ffn_norm", "post_ffw_norm"]);
    b.dense_ffn();
    b.uniform("layer_output_scale.weight", &[1], 0.5, 0.8);
}
