//! Latent attention: deepseek2 in its three tensor layouts, and its relatives.

use super::Case;
use super::builder::{Builder, EXPERT_FFN, HEADS};

pub const CASES: &[Case] = &[
    Case::new("deepseek2", 2, new_layout),
    Case::new("deepseek2-old", 2, old_layout),
    Case::new("deepseek2-lite", 2, lite),
    Case::new(super::IK_LAYOUT, 2, ik_layout).checked_by(super::Reference::None),
    Case::new(super::PER_HEAD_LAYOUT, 2, per_head_layout),
    Case::new("mistral4", 2, mistral4),
    Case::new("minicpm3", 2, minicpm3),
    Case::new("plm", 2, plm).not_swept(),
];

pub const QUERY_RANK: usize = 40;
pub const LATENT: usize = 32;
pub const UNROTATED: usize = 12;
pub const ROTATED: usize = 8;
pub const VALUE: usize = 10;

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Old,
    New,
    /// The attention of the new layout, with the experts of the old one.
    PerHead,
    Ik,
}

/// As DeepSeek-V3: sigmoid routing with a bias and groups. The experts are fused.
pub fn new_layout(b: &mut Builder) {
    start(b, QUERY_RANK, 8);
    per_head_keys(b, LATENT);
    b.sizes(&[
        ("expert_gating_func", 2),
        ("expert_group_count", 2),
        ("expert_group_used_count", 1),
    ]);
    b.key("rope.scaling.yarn_log_multiplier", 0.1);
    b.key("expert_weights_norm", true);
    b.key("expert_weights_scale", 2.5);
    layers(b, Layout::New, QUERY_RANK);
}

pub fn old_layout(b: &mut Builder) {
    start(b, QUERY_RANK, 4);
    layers(b, Layout::Old, QUERY_RANK);
}

pub fn per_head_layout(b: &mut Builder) {
    start(b, QUERY_RANK, 4);
    per_head_keys(b, LATENT);
    layers(b, Layout::PerHead, QUERY_RANK);
}

pub fn ik_layout(b: &mut Builder) {
    start(b, QUERY_RANK, 4);
    layers(b, Layout::Ik, QUERY_RANK);
}

/// As DeepSeek-V2-Lite: queries come from one matrix.
pub fn lite(b: &mut Builder) {
    start(b, 0, 4);
    layers(b, Layout::Old, 0);
}

/// Has what only large models have. Its 20 heads form two groups, and its latents of 160 values make a chunk's
/// keys and values two groups each. The text's tokens lie in four tiles of the vocabulary, which make two
/// spans. Its rows are long enough for Strassen's scheme.
pub fn wide(b: &mut Builder) {
    const MANY_HEADS: usize = 20;
    const LONG_LATENT: usize = 160;
    b.spread_vocabulary(26);
    start(b, 0, 4);
    per_head_keys(b, LONG_LATENT);
    b.sizes(&[
        ("attention.head_count", MANY_HEADS),
        ("leading_dense_block_count", b.layers),
    ]);
    b.each_layer(|b, _| {
        b.matrix("attn_q", &[b.width, MANY_HEADS * (UNROTATED + ROTATED)]);
        b.matrix("attn_kv_a_mqa", &[b.width, LONG_LATENT + ROTATED]);
        b.norm("attn_kv_a_norm", LONG_LATENT);
        b.matrix("attn_k_b", &[UNROTATED, LONG_LATENT, MANY_HEADS]);
        b.matrix("attn_v_b", &[LONG_LATENT, VALUE, MANY_HEADS]);
        b.scaled_matrix("attn_output", &[MANY_HEADS * VALUE, b.width], 2.0);
        b.norms(&["ffn_norm"]);
        b.dense_ffn();
    });
}

/// Its YaRN grows otherwise than that of deepseek2, and its queries grow with their position.
fn mistral4(b: &mut Builder) {
    start_per_head(b, "mistral4", QUERY_RANK);
    b.yarn(256);
    b.key("rope.scaling.yarn_log_multiplier", 0.03);
    b.key("attention.temperature_scale", 0.4);
    b.sizes(&[("attention.temperature_length", 16)]);
    b.each_layer(|b, layer| {
        per_head_attention(b, QUERY_RANK);
        feed_forward(b, layer);
    });
}

/// Its embeddings are small, since the architecture multiplies them by 12 and the logits by 256 / width.
fn minicpm3(b: &mut Builder) {
    b.start("minicpm3");
    b.embeddings(0.4);
    attention_keys(b, QUERY_RANK);
    b.uniform("rope_factors_long.weight", &[ROTATED / 2], 1.0, 4.0);
    b.uniform("rope_factors_short.weight", &[ROTATED / 2], 1.0, 4.0);
    b.each_layer(|b, _| {
        attention(b, Layout::Old, QUERY_RANK);
        b.norms(&["ffn_norm"]);
        b.dense_ffn();
    });
}

/// Its embeddings are tied, and its FFN has no gate.
fn plm(b: &mut Builder) {
    b.start("plm");
    attention_keys(b, 0);
    b.each_layer(|b, _| {
        attention(b, Layout::Old, 0);
        b.norms(&["ffn_norm"]);
        b.matrix("ffn_up", &[b.width, b.ffn]);
        b.matrix("ffn_down", &[b.ffn, b.width]);
    });
}

/// Writes the keys for [`per_head_attention`] and [`feed_forward`].
pub fn start_per_head(b: &mut Builder, architecture: &'static str, query_rank: usize) {
    b.start(architecture);
    attention_keys(b, query_rank);
    per_head_keys(b, LATENT);
    b.route(8);
    b.sizes(&[
        ("leading_dense_block_count", 1),
        ("expert_shared_count", 1),
        ("expert_gating_func", 2),
    ]);
    b.key("expert_weights_scale", 1.5);
    b.output();
}

pub fn per_head_attention(b: &mut Builder, query_rank: usize) {
    attention(b, Layout::PerHead, query_rank);
}

/// The first layer is dense, and the others have experts.
pub fn feed_forward(b: &mut Builder, layer: usize) {
    b.norms(&["ffn_norm"]);
    if layer == 0 {
        return b.dense_ffn();
    }
    b.separate_experts(EXPERT_FFN, 1.0);
    b.selection_bias();
    b.shared_expert(EXPERT_FFN);
}

fn start(b: &mut Builder, query_rank: usize, experts: usize) {
    b.start("deepseek2");
    b.route(experts);
    b.yarn(256);
    b.key("rope.scaling.yarn_log_multiplier", 0.0707);
    attention_keys(b, query_rank);
    b.sizes(&[("leading_dense_block_count", 1), ("expert_shared_count", 2)]);
    b.output();
}

fn attention_keys(b: &mut Builder, query_rank: usize) {
    b.head = VALUE;
    b.sizes(&[
        ("attention.head_count_kv", HEADS),
        ("attention.key_length", UNROTATED + ROTATED),
        ("attention.value_length", VALUE),
        ("attention.q_lora_rank", query_rank),
        ("attention.kv_lora_rank", LATENT),
        ("rope.dimension_count", ROTATED),
    ]);
}

fn per_head_keys(b: &mut Builder, latent: usize) {
    b.sizes(&[
        ("attention.head_count_kv", 1),
        ("attention.kv_lora_rank", latent),
        ("attention.key_length", latent + ROTATED),
        ("attention.value_length", latent),
        ("attention.key_length_mla", UNROTATED + ROTATED),
        ("attention.value_length_mla", VALUE),
    ]);
}

fn layers(b: &mut Builder, layout: Layout, query_rank: usize) {
    b.each_layer(|b, layer| {
        attention(b, layout, query_rank);
        b.norms(&["ffn_norm"]);
        if layer == 0 {
            return b.dense_ffn();
        }
        if layout == Layout::New {
            b.fused_experts();
            b.selection_bias();
        } else {
            b.separate_experts(EXPERT_FFN, 1.0);
        }
        b.shared_expert(2 * EXPERT_FFN);
    });
}

fn attention(b: &mut Builder, layout: Layout, query_rank: usize) {
    let queries = HEADS * (UNROTATED + ROTATED);
    if query_rank == 0 {
        b.matrix("attn_q", &[b.width, queries]);
    } else {
        b.matrix("attn_q_a", &[b.width, query_rank]);
        b.norm("attn_q_a_norm", query_rank);
        b.matrix("attn_q_b", &[query_rank, queries]);
    }
    b.matrix("attn_kv_a_mqa", &[b.width, LATENT + ROTATED]);
    b.norm("attn_kv_a_norm", LATENT);
    expansion(b, layout);
    b.attention_output();
}

/// The matrices from the latent to keys and values. Every layout holds the same numbers.
fn expansion(b: &mut Builder, layout: Layout) {
    let shape = [LATENT, HEADS * (UNROTATED + VALUE)];
    let joined = b.matrix_values("attn_kv_b", &shape, 1.0);
    let (mut keys, mut values) = (vec![], vec![]);
    for head in joined.chunks(LATENT * (UNROTATED + VALUE)) {
        let (key_rows, value_rows) = head.split_at(LATENT * UNROTATED);
        keys.extend((0..LATENT).flat_map(|column| key_rows[column..].iter().step_by(LATENT)));
        values.extend(value_rows);
    }
    if matches!(layout, Layout::New | Layout::PerHead) {
        b.matrix_of("attn_k_b", &[UNROTATED, LATENT, HEADS], &keys);
        b.matrix_of("attn_v_b", &[LATENT, VALUE, HEADS], &values);
    } else {
        b.matrix_of("attn_kv_b", &shape, &joined);
    }
    if layout == Layout::Ik {
        b.matrix_of("attn_k_b", &[UNROTATED, HEADS * LATENT], &keys);
        b.matrix_of("attn_v_b", &[LATENT, HEADS * VALUE], &values);
    }
}
