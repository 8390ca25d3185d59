//! Architectures with Mamba, short convolutions or KDA. Hybrids have those in even layers.

use lim_imatrix::gguf::Value;

use super::builder::{Builder, EXPERT_FFN, HEADS, KV_HEADS, SHARED_FFN, WINDOW};
use super::{Case, Reference, deepseek};

pub const CASES: &[Case] = &[
    Case::new("lfm2", 2, lfm2),
    Case::new("lfm2moe", 2, lfm2moe),
    Case::new("lfm3", 3, lfm3)
        .not_swept()
        .checked_by(Reference::Library),
    Case::new("mamba", 2, falcon_mamba),
    Case::new("mamba2", 2, mamba2)
        .not_swept()
        .checked_by(Reference::B10572),
    Case::new("jamba", 2, jamba),
    Case::new("granitehybrid", 2, granite_hybrid),
    Case::new("falcon-h1", 2, falcon_h1),
    Case::new("nemotron_h", 3, nemotron_h).not_swept(),
    Case::new("nemotron_h_moe", 3, nemotron_h_moe),
    Case::new("kimi-linear", 2, kimi_linear),
    Case::new("bailingmoe3", 2, bailingmoe3)
        .predicting()
        .checked_by(Reference::B10572),
];

const CONVOLUTION: usize = 4;
const STATE: usize = 16;
const STEP_RANK: usize = 20;
const SCAN_HEAD: usize = 8;
const SCAN_INNER: usize = 6 * SCAN_HEAD;
const GROUPS: usize = 2;
pub const KDA_HEAD: usize = 16;
pub const KDA_INNER: usize = HEADS * KDA_HEAD;

fn lfm2(b: &mut Builder) {
    start_lfm(b, "lfm2");
    b.sizes(&[("attention.sliding_window", WINDOW)]);
    b.each_layer(|b, layer| {
        lfm_mixer(b, layer);
        b.dense_ffn();
    });
}

fn lfm2moe(b: &mut Builder) {
    start_lfm(b, "lfm2moe");
    b.route(4);
    b.sizes(&[("leading_dense_block_count", 1), ("expert_gating_func", 2)]);
    b.each_layer(|b, layer| {
        lfm_mixer(b, layer);
        if layer == 0 {
            return b.dense_ffn();
        }
        b.separate_experts(EXPERT_FFN, 1.0);
        b.selection_bias();
    });
}

/// After the convolution come a layer with a window and one without.
fn lfm3(b: &mut Builder) {
    b.start("lfm3");
    b.own_head_size();
    super::windowed::listed_windows(b);
    let kv_heads = (0..b.layers).map(|layer| (layer.min(1) * KV_HEADS) as u32);
    b.key("attention.head_count_kv", Value::from_iter(kv_heads));
    b.sizes(&[("shortconv.l_cache", 3)]);
    b.uniform("rope_freqs.weight", &[b.head / 2], 1.0, 4.0);
    b.each_layer(|b, layer| {
        lfm_mixer(b, layer.min(1));
        if layer > 0 {
            b.matrix("attn_gate", &[b.width, HEADS]);
        }
        b.norms(&["post_attention_norm", "post_ffw_norm"]);
        b.dense_ffn();
    });
}

fn start_lfm(b: &mut Builder, architecture: &'static str) {
    b.start(architecture);
    b.rename("output_norm.weight", "token_embd_norm.weight");
    attend_in_odd_layers(b, KV_HEADS);
    b.sizes(&[("shortconv.l_cache", 3)]);
    b.output();
}

fn lfm_mixer(b: &mut Builder, layer: usize) {
    if layer.is_multiple_of(2) {
        b.matrix("shortconv.in_proj", &[b.width, 3 * b.width]);
        b.f32_matrix("shortconv.conv", &[3, b.width]);
        b.matrix("shortconv.out_proj", &[b.width, b.width]);
    } else {
        b.attention();
        b.head_norms();
    }
    b.norms(&["ffn_norm"]);
}

fn falcon_mamba(b: &mut Builder) {
    start_mamba(b, "mamba");
    b.sizes(&[("attention.head_count", 0), ("attention.head_count_kv", 0)]);
    b.key("ssm.dt_b_c_rms", true);
    b.each_layer(|b, _| mamba_mixer(b));
}

fn jamba(b: &mut Builder) {
    start_mamba(b, "jamba");
    attend_in_odd_layers(b, KV_HEADS);
    b.route(4);
    b.each_layer(|b, layer| {
        b.norms(&["ffn_norm"]);
        if layer.is_multiple_of(2) {
            mamba_mixer(b);
            b.norm("ssm_dt_norm", STEP_RANK);
            b.norm("ssm_b_norm", STATE);
            b.norm("ssm_c_norm", STATE);
            b.dense_ffn();
        } else {
            b.attention();
            b.separate_experts(b.ffn, 1.0);
        }
    });
}

fn start_mamba(b: &mut Builder, architecture: &'static str) {
    b.start(architecture);
    b.sizes(&[
        ("ssm.conv_kernel", CONVOLUTION),
        ("ssm.inner_size", 2 * b.width),
        ("ssm.state_size", STATE),
        ("ssm.time_step_rank", STEP_RANK),
    ]);
    b.output();
}

fn mamba_mixer(b: &mut Builder) {
    let inner = 2 * b.width;
    b.matrix("ssm_in", &[b.width, 2 * inner]);
    b.f32_matrix("ssm_conv1d", &[CONVOLUTION, inner]);
    b.bias("ssm_conv1d", &[inner]);
    b.matrix("ssm_x", &[inner, STEP_RANK + 2 * STATE]);
    b.matrix("ssm_dt", &[STEP_RANK, inner]);
    b.bias("ssm_dt", &[inner]);
    b.uniform("ssm_a", &[STATE, inner], -1.0, -0.05);
    b.uniform("ssm_d", &[inner], 0.4, 1.7);
    b.scaled_matrix("ssm_out", &[inner, b.width], 0.3);
}

fn mamba2(b: &mut Builder) {
    // llama.cpp demands this size.
    let inner = 2 * b.width;
    start_mamba2(b, "mamba2", inner);
    b.sizes(&[("attention.head_count", 0), ("attention.head_count_kv", 0)]);
    b.each_layer(|b, _| mamba2_mixer(b, inner, true));
}

/// As Granite 4 H: no positions, and experts beside a shared one.
fn granite_hybrid(b: &mut Builder) {
    // llama.cpp demands this size.
    let inner = 2 * b.width;
    start_mamba2(b, "granitehybrid", inner);
    attend_in_odd_layers(b, KV_HEADS);
    b.route(4);
    b.sizes(&[("expert_shared_feed_forward_length", SHARED_FFN)]);
    b.key("rope.scaling.finetuned", false);
    b.key("embedding_scale", 1.5);
    b.key("residual_scale", 0.6);
    b.key("attention.scale", 0.4);
    b.key("logit_scale", 1.3);
    b.each_layer(|b, layer| {
        if layer.is_multiple_of(2) {
            mamba2_mixer(b, inner, true);
        } else {
            b.attention();
        }
        b.norms(&["ffn_norm"]);
        b.separate_experts(b.ffn, 1.0);
        b.shared_expert(SHARED_FFN);
    });
}

/// Some published models have no norm after the scan. Here only the first layer has one.
fn falcon_h1(b: &mut Builder) {
    start_mamba2(b, "falcon-h1", SCAN_INNER);
    b.own_head_size();
    b.each_layer(|b, layer| {
        b.attention();
        b.bias("attn_output", &[b.width]);
        mamba2_mixer(b, SCAN_INNER, layer == 0);
        b.uniform("ffn_norm", &[b.width], 0.4, 1.7);
        b.dense_ffn();
    });
}

fn nemotron_h(b: &mut Builder) {
    start_mamba2(b, "nemotron_h", SCAN_INNER);
    b.own_head_size();
    nemotron_layer_kinds(b, b.ffn);
    b.key("attention.layer_norm_epsilon", 1e-3);
    b.each_layer(|b, layer| match layer % 3 {
        0 => mamba2_mixer(b, SCAN_INNER, true),
        1 => {
            b.matrix("ffn_up", &[b.width, b.ffn]);
            b.matrix("ffn_down", &[b.ffn, b.width]);
        }
        _ => b.attention(),
    });
}

/// Layers have Mamba-2, an FFN and attention in turn. A prediction layer has the last two.
fn nemotron_layer_kinds(b: &mut Builder, ffn: usize) {
    let in_every_third = |place: usize, size: usize| {
        let has_it = |layer: usize| layer % 3 == place || layer >= b.layers;
        let sizes = (0..b.stored_layers()).map(|layer| u32::from(has_it(layer)) * size as u32);
        Value::from_iter(sizes)
    };
    let ffn_lens = in_every_third(1, ffn);
    let kv_heads = in_every_third(2, KV_HEADS);
    b.key("feed_forward_length", ffn_lens);
    b.key("attention.head_count_kv", kv_heads);
}

/// As Nemotron 3 Super: layers of Mamba-2, of experts in a narrower space, and of attention.
fn nemotron_h_moe(b: &mut Builder) {
    // llama.cpp cannot run a prediction layer whose experts have a narrower space.
    let space = if b.stored_layers() > b.layers {
        b.width
    } else {
        40
    };
    start_mamba2(b, "nemotron_h_moe", SCAN_INNER);
    b.own_head_size();
    b.route(4);
    nemotron_layer_kinds(b, EXPERT_FFN);
    b.sizes(&[
        ("moe_latent_size", space),
        ("expert_shared_feed_forward_length", SHARED_FFN),
        ("expert_shared_count", 1),
        ("expert_group_count", 1),
    ]);
    b.key("attention.layer_norm_epsilon", 1e-3);
    b.key("expert_weights_norm", true);
    b.key("expert_weights_scale", 1.5);
    b.each_layer(|b, layer| match layer % 3 {
        // A prediction layer has two halves.
        _ if layer >= b.layers => {
            b.attention();
            b.norms(&["post_attention_norm", "nextn.shared_head_norm"]);
            nemotron_experts(b, b.width);
        }
        0 => mamba2_mixer(b, SCAN_INNER, true),
        1 => {
            b.matrix("ffn_latent_down", &[b.width, space]);
            nemotron_experts(b, space);
            b.matrix("ffn_latent_up", &[space, b.width]);
        }
        _ => b.attention(),
    });
}

fn nemotron_experts(b: &mut Builder, space: usize) {
    b.f32_matrix("ffn_gate_inp", &[b.width, b.experts]);
    b.selection_bias();
    b.matrix("ffn_up_exps", &[space, EXPERT_FFN, b.experts]);
    b.scaled_matrix("ffn_down_exps", &[EXPERT_FFN, space, b.experts], 0.5);
    b.matrix("ffn_up_shexp", &[b.width, SHARED_FFN]);
    b.scaled_matrix("ffn_down_shexp", &[SHARED_FFN, b.width], 0.5);
}

fn start_mamba2(b: &mut Builder, architecture: &'static str, inner: usize) {
    b.start(architecture);
    b.sizes(&[
        ("ssm.conv_kernel", CONVOLUTION),
        ("ssm.inner_size", inner),
        ("ssm.state_size", STATE),
        ("ssm.time_step_rank", inner / SCAN_HEAD),
        ("ssm.group_count", GROUPS),
    ]);
    b.output();
}

fn mamba2_mixer(b: &mut Builder, inner: usize, has_norm: bool) {
    let heads = inner / SCAN_HEAD;
    let convolved = inner + 2 * GROUPS * STATE;
    b.matrix("ssm_in", &[b.width, inner + convolved + heads]);
    b.f32_matrix("ssm_conv1d", &[CONVOLUTION, convolved]);
    b.bias("ssm_conv1d", &[convolved]);
    b.bias("ssm_dt", &[heads]);
    // A slow decay, so that the state matters over many tokens.
    b.uniform("ssm_a", &[1, heads], -0.5, -0.02);
    b.uniform("ssm_d", &[1, heads], 0.4, 1.7);
    if has_norm {
        b.uniform("ssm_norm.weight", &[inner / GROUPS, GROUPS], 0.4, 1.7);
    }
    let gain = if has_norm { 1.0 } else { 0.3 };
    b.scaled_matrix("ssm_out", &[inner, b.width], gain);
}

fn kimi_linear(b: &mut Builder) {
    start_kda(b, "kimi-linear", 0);
    b.each_layer(|b, layer| {
        if layer.is_multiple_of(2) {
            kda_mixer(b);
            for pair in ["ssm_f", "ssm_g"] {
                b.matrix(&format!("{pair}_a"), &[b.width, KDA_HEAD]);
                b.matrix(&format!("{pair}_b"), &[KDA_HEAD, KDA_INNER]);
            }
            b.uniform("ssm_a", &[1, HEADS], -0.5, -0.02);
        } else {
            deepseek::per_head_attention(b, 0);
        }
        deepseek::feed_forward(b, layer);
    });
}

/// As Ling 3: bounded decays, gated attention with RoPE, clamps, and a prediction layer.
fn bailingmoe3(b: &mut Builder) {
    start_kda(b, "bailingmoe3", deepseek::QUERY_RANK);
    let stored_layers = 0..b.stored_layers();
    let has_attention = |layer: usize| u32::from(layer % 2 == 1 || layer == b.layers);
    let kv_heads = Value::from_iter(stored_layers.clone().map(has_attention));
    b.key("attention.head_count_kv", kv_heads);
    for (key, step) in [("swiglu_clamp_exp", 0.5), ("swiglu_clamp_shexp", 0.8)] {
        let limits = stored_layers.clone().map(|layer| step * (layer + 1) as f32);
        b.key(key, Value::from_iter(limits));
    }
    b.sizes(&[("expert_group_count", 2), ("expert_group_used_count", 1)]);
    b.key("expert_weights_norm", true);
    b.key("kda.gate_lower_bound", -0.7);
    b.each_layer(|b, layer| {
        if layer.is_multiple_of(2) && layer < b.layers {
            kda_mixer(b);
            b.matrix("ssm_f_a", &[b.width, KDA_INNER]);
            b.matrix("ssm_g_a", &[b.width, KDA_INNER]);
            b.uniform("ssm_a", &[1, HEADS], 0.5, 3.0);
        } else {
            deepseek::per_head_attention(b, deepseek::QUERY_RANK);
            b.matrix("attn_gate", &[b.width, HEADS]);
        }
        deepseek::feed_forward(b, layer);
        if layer == b.layers {
            b.norms(&["layer_output_norm"]);
        }
    });
}

pub fn start_kda(b: &mut Builder, architecture: &'static str, query_rank: usize) {
    deepseek::start_per_head(b, architecture, query_rank);
    attend_in_odd_layers(b, 1);
    b.sizes(&[("ssm.conv_kernel", CONVOLUTION), ("kda.head_dim", KDA_HEAD)]);
}

/// Leaves out the tensors of the decay and the gate, which differ between models.
pub fn kda_mixer(b: &mut Builder) {
    for letter in ["q", "k", "v"] {
        b.matrix(&format!("attn_{letter}"), &[b.width, KDA_INNER]);
        let convolution = format!("ssm_conv1d_{letter}");
        b.f32_matrix(&convolution, &[CONVOLUTION, 1, KDA_INNER]);
    }
    b.matrix("ssm_beta", &[b.width, HEADS]);
    b.bias("ssm_dt", &[KDA_INNER]);
    b.norm("ssm_norm", KDA_HEAD);
    b.scaled_matrix("attn_output", &[KDA_INNER, b.width], 2.0);
}

fn attend_in_odd_layers(b: &mut Builder, kv_heads: usize) {
    let counts = (0..b.layers).map(|layer| (layer % 2 * kv_heads) as u32);
    b.key("attention.head_count_kv", Value::from_iter(counts));
}
