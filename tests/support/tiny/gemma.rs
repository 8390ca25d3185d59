//! Gemma 3n and 4, with tied embeddings.

use lim_imatrix::gguf::Value;
use lim_imatrix::quant::GgmlType;

use super::VOCABULARY_LEN;
use super::builder::{Builder, HEADS, KV_HEADS, OWN_HEAD, WINDOW};
use super::{Case, Reference};

pub const CASES: &[Case] = &[
    Case::new("gemma4-moe", 2, gemma4_moe),
    Case::new("gemma4-per-layer", 4, gemma4_per_layer),
    Case::new("gemma3n", 2, gemma3n).checked_by(Reference::Library),
    // Only so many layers share keys and values.
    Case::new("gemma3n-deep", 25, gemma3n)
        .checked_by(Reference::Library)
        .not_swept(),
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

/// llama.cpp knows only one size for the per-layer inputs, the low-rank path and the streams.
fn gemma3n(b: &mut Builder) {
    const PER_LAYER: usize = 256;
    const RANK: usize = 64;
    const STREAMS: usize = 4;
    b.start("gemma3n");
    b.embeddings(0.5);
    b.own_head_size();
    b.sizes(&[("attention.sliding_window", WINDOW)]);
    b.key("rope.freq_base", 300.0);
    b.matrix("altup_proj", &[b.width, b.width, STREAMS - 1]);
    b.matrix("altup_unembd_proj", &[b.width, b.width, STREAMS - 1]);
    b.matrix(
        "per_layer_token_embd",
        &[PER_LAYER * b.layers, VOCABULARY_LEN],
    );
    b.matrix("per_layer_model_proj", &[b.width, PER_LAYER * b.layers]);
    b.norm("per_layer_proj_norm", PER_LAYER);
    b.each_layer(|b, _| {
        b.attention();
        b.uniform("attn_q_norm.weight", &[b.head], 0.15, 0.6);
        b.norm("attn_k_norm", b.head);
        b.norms(&["ffn_norm", "altup_router_norm"]);
        // In a deep model, strong sublayers would magnify the rounding in llama.cpp's GELU.
        let gain = (2.0 / b.layers as f32).min(1.0);
        for norm in [
            "post_attention_norm",
            "post_ffw_norm",
            "post_norm",
            "laurel_post_norm",
        ] {
            b.uniform(
                &format!("{norm}.weight"),
                &[b.width],
                0.4 * gain,
                1.2 * gain,
            );
        }
        b.dense_ffn();
        b.scaled_matrix("inp_gate", &[b.width, PER_LAYER], 0.4);
        b.matrix("proj", &[PER_LAYER, b.width]);
        b.matrix("laurel_l", &[b.width, RANK]);
        b.matrix("laurel_r", &[RANK, b.width]);
        b.scaled_matrix("altup_router", &[b.width, STREAMS], b.width as f32);
        b.uniform(
            "altup_predict_coef.weight",
            &[STREAMS, STREAMS * STREAMS],
            -0.2 * gain,
            0.2 * gain,
        );
        b.uniform("altup_correct_coef.weight", &[STREAMS, STREAMS], -0.3, 0.3);
        b.norms(&["altup_correct_scale"]);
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
