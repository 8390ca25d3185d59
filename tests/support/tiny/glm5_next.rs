//! GLM-5.3-Flash: KDA in the even layers, latent attention without positions in the odd ones, and mHC.

use lim_imatrix::gguf::Value;

use super::builder::{Builder, HEADS};
use super::deepseek::{self, QUERY_RANK};
use super::recurrent::{KDA_HEAD, KDA_INNER, kda_mixer, start_kda};
use super::streams::{STREAMS, hyper_connection};
use super::{Case, Reference};

pub const CASES: &[Case] = &[
    Case::new("glm5-next", 2, glm5_next).checked_by(Reference::Transformers),
    Case::new("glm5-next-sparse", 2, sparse).checked_by(Reference::Library),
];

const LATENT: usize = 32;
const KEY: usize = 12;
const INDEXER_HEADS: usize = 2;
const INDEXER_HEAD: usize = 16;
const POOL: usize = 4;

/// Its indexer keeps five of a chunk's sixteen pools.
fn sparse(b: &mut Builder) {
    glm5_next(b);
    b.sizes(&[("attention.indexer.top_k", 20)]);
}

fn glm5_next(b: &mut Builder) {
    start_kda(b, "glm5-next", QUERY_RANK);
    b.sizes(&[
        ("rope.dimension_count", 0),
        ("attention.kv_lora_rank", LATENT),
        ("attention.key_length", LATENT),
        ("attention.key_length_mla", KEY),
        ("attention.indexer.head_count", INDEXER_HEADS),
        ("attention.indexer.key_length", INDEXER_HEAD),
        ("attention.indexer.top_k", 2048),
        ("attention.indexer.kpool", POOL),
        ("hyper_connection.count", STREAMS),
        ("hyper_connection.sinkhorn_iterations", 3),
    ]);
    b.key("hyper_connection.epsilon", 0.03);
    b.key("kda.gate_lower_bound", -0.7);
    b.key("expert_weights_norm", true);
    for key in ["swiglu_clamp_exp", "swiglu_clamp_shexp"] {
        b.key(key, Value::from_iter(vec![0.8; b.stored_layers()]));
    }
    let types = vec![true; b.layers];
    b.key("attention.indexer.types", Value::from_iter(types));
    b.each_layer(|b, layer| {
        for prefix in ["hc_attn", "hc_ffn"] {
            hyper_connection(b, prefix, (2 + STREAMS) * STREAMS, 3);
        }
        if layer.is_multiple_of(2) {
            kda(b);
        } else {
            attention(b);
            indexer(b);
        }
        deepseek::feed_forward(b, layer);
    });
}

fn kda(b: &mut Builder) {
    kda_mixer(b);
    for pair in ["ssm_f", "ssm_g"] {
        b.matrix(&format!("{pair}_a"), &[b.width, KDA_HEAD]);
        b.matrix(&format!("{pair}_b"), &[KDA_HEAD, KDA_INNER]);
    }
    b.uniform("ssm_a", &[HEADS], -3.0, -0.5);
}

fn attention(b: &mut Builder) {
    b.matrix("attn_q_a", &[b.width, QUERY_RANK]);
    b.norm("attn_q_a_norm", QUERY_RANK);
    b.matrix("attn_q_b", &[QUERY_RANK, HEADS * KEY]);
    b.matrix("attn_kv_a_mqa", &[b.width, LATENT]);
    b.norm("attn_kv_a_norm", LATENT);
    b.matrix("attn_k_b", &[KEY, LATENT, HEADS]);
    b.matrix("attn_v_b", &[LATENT, b.head, HEADS]);
    b.attention_output();
}

fn indexer(b: &mut Builder) {
    b.matrix("indexer.proj", &[b.width, INDEXER_HEADS]);
    b.matrix("indexer.attn_k", &[b.width, INDEXER_HEAD]);
    b.matrix(
        "indexer.attn_q_b",
        &[QUERY_RANK, INDEXER_HEADS * INDEXER_HEAD],
    );
    b.norm("indexer.k_norm", INDEXER_HEAD);
    b.bias("indexer.k_norm", &[INDEXER_HEAD]);
    b.matrix("indexer_compressor_gate", &[b.width, INDEXER_HEAD]);
    b.uniform(
        "indexer_compressor_ape.weight",
        &[INDEXER_HEAD, POOL],
        -1.5,
        1.5,
    );
}
