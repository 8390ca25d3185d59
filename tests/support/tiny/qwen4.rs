//! Qwen3.8-Flash-Next: low-rank connections between several streams, and embeddings of n-grams.

use lim_imatrix::gguf::Value;

use super::builder::{Builder, EXPERT_FFN};
use super::streams::STREAMS;
use super::{Case, Reference, delta_net};

pub const CASES: &[Case] = &[
    Case::new("qwen4exp", 3, |b| qwen4exp(b, 12)).checked_by(Reference::Transformers),
    Case::new("qwen4exp-sparse", 3, sparse).checked_by(Reference::Library),
];

const RANK: usize = 24;
const INDEXER_HEADS: usize = 2;
const INDEXER_HEAD: usize = 16;
const NGRAM_CONVOLUTION: usize = 4;
/// Two heads take pairs of tokens, and two take triples. `transformers` gives them consecutive primes.
const NGRAM_ROWS: [u64; 4] = [53, 59, 61, 67];
/// The converter pads the table.
const TABLE_ROWS: usize = 256;
/// Their products with tokens need all of 63 bits, as in the published model.
const MULTIPLIERS: [u64; 3] = [
    31_415_926_535_897_933,
    27_182_818_284_590_453,
    16_180_339_887_498_949,
];
/// This is the space, so that a text has many n-grams that are cut short.
const SEPARATOR: usize = 259;

/// Its indexer keeps five of a chunk's sixteen pools.
fn sparse(b: &mut Builder) {
    // llama.cpp needs the heads of the n-grams to be as wide together as the stream.
    qwen4exp(b, b.width / NGRAM_ROWS.len());
    // As in the published model. llama.cpp takes it for the L2 norms too, where `transformers` has this constant.
    b.key("attention.layer_norm_rms_epsilon", 1e-6);
    b.sizes(&[("attention.indexer.top_k", 20)]);
}

fn qwen4exp(b: &mut Builder, ngram_head: usize) {
    delta_net::start(b, "qwen4exp");
    b.route(4);
    b.key("rope.dimension_sections", Value::from_iter([2, 1, 1, 0]));
    b.key("rope.freq_base", 20.0);
    b.sizes(&[
        ("hyper_connection.count", STREAMS),
        ("hyper_connection.low_rank", RANK),
        ("attention.indexer.head_count", INDEXER_HEADS),
        ("attention.indexer.key_length", INDEXER_HEAD),
        ("attention.indexer.top_k", 2048),
    ]);
    let block_lens = (0..b.stored_layers()).map(|layer| layer as u32 % 2 * 4);
    b.key("attention.compress_ratios", Value::from_iter(block_lens));
    // In the first layer the streams are still equal, so the n-grams go into the last with a delta net.
    let ngram_layer = (b.layers - 1) / 2 * 2;
    ngram_table(b, ngram_layer, ngram_head);
    b.remove("output_norm.weight");
    blend(b, "output_hc");
    b.each_layer(|b, layer| {
        if layer == ngram_layer {
            ngram_layer_tensors(b, ngram_head);
        }
        delta_net::mixer(b, layer, delta_net::qwen35_inputs);
        b.remove("attn_norm.weight");
        b.remove("post_attention_norm.weight");
        if layer % 2 == 1 {
            indexer(b);
        }
        for prefix in ["hc_attn", "hc_ffn"] {
            blend(b, prefix);
            b.scaled_matrix(
                &format!("{prefix}_inject"),
                &[STREAMS * b.width, STREAMS],
                4.0,
            );
        }
        b.separate_experts(EXPERT_FFN, 1.0);
        b.gated_shared_expert();
    });
}

/// The gain makes up for the division by the number of streams.
fn blend(b: &mut Builder, prefix: &str) {
    let channels = STREAMS * b.width;
    b.norm(&format!("{prefix}_norm"), channels);
    b.scaled_matrix(&format!("{prefix}_down"), &[channels, RANK], 4.0);
    b.scaled_matrix(&format!("{prefix}_up"), &[RANK, channels], 2.0);
}

fn indexer(b: &mut Builder) {
    b.matrix("indexer.q_proj", &[b.width, INDEXER_HEADS * INDEXER_HEAD]);
    b.matrix("indexer.k_proj", &[b.width, INDEXER_HEAD]);
    b.norm("indexer.q_norm", INDEXER_HEAD);
    b.norm("indexer.k_norm", INDEXER_HEAD);
}

fn ngram_table(b: &mut Builder, layer: usize, ngram_head: usize) {
    b.sizes(&[
        ("ple.ngram_size", MULTIPLIERS.len()),
        ("ple.heads_per_ngram", 2),
        ("ple.conv_kernel", NGRAM_CONVOLUTION),
        ("ple.eos_token_id", SEPARATOR),
        ("embedding_length_per_layer_input", ngram_head),
    ]);
    let offsets = (0..NGRAM_ROWS.len()).map(|head| NGRAM_ROWS[..head].iter().sum::<u64>());
    b.key("ple.layers", Value::from_iter([layer as i32]));
    b.key("ple.layer_multipliers", Value::from_iter(MULTIPLIERS));
    b.key("ple.head_offsets", Value::from_iter(offsets));
    b.key("ple.head_vocab_sizes", Value::from_iter(NGRAM_ROWS));
    b.scaled_matrix("per_layer_token_embd", &[ngram_head, TABLE_ROWS], 3.0);
}

fn ngram_layer_tensors(b: &mut Builder, ngram_head: usize) {
    let channels = STREAMS * b.width;
    let embedding_len = NGRAM_ROWS.len() * ngram_head;
    b.matrix("ple_key", &[embedding_len, channels]);
    b.matrix("ple_value", &[embedding_len, b.width]);
    for norm in ["ple_norm_key", "ple_norm_query", "ple_norm_conv"] {
        b.norm(norm, channels);
    }
    b.f32_matrix("ple_conv1d", &[NGRAM_CONVOLUTION, channels]);
}
