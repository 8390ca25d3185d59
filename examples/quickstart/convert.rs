//! Turns SmolLM2's safetensors and tokenizer into a BF16 GGUF file.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lim_imatrix::atomic;
use lim_imatrix::gguf::{self, Mapping, Metadata, TensorData, Value};
use lim_imatrix::quant::{Decoder, GgmlType, StoredRows};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub const SOURCES: [&str; 4] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
];

const FILE_TYPE_BF16: u32 = 32;
const NORMAL_TOKEN: i32 = 1;
const CONTROL_TOKEN: i32 = 3;
const USER_DEFINED_TOKEN: i32 = 4;

/// Each weight of a block: its name in GGUF and in the safetensors file.
const BLOCK_WEIGHTS: [(&str, &str); 9] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

#[derive(Deserialize)]
struct Config {
    num_hidden_layers: u32,
    max_position_embeddings: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_attention_heads: u32,
    num_key_value_heads: u32,
    rope_theta: f32,
    rms_norm_eps: f32,
    vocab_size: u32,
    bos_token_id: u32,
    eos_token_id: u32,
}

#[derive(Deserialize)]
struct Tokenizer {
    added_tokens: Vec<AddedToken>,
    model: BytePairs,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
struct BytePairs {
    vocab: HashMap<String, usize>,
    merges: Vec<String>,
}

#[derive(Deserialize)]
struct TokenizerConfig {
    chat_template: String,
}

/// `sources` are the paths of [`SOURCES`].
pub fn convert(name: &str, sources: &[PathBuf; 4], output: &Path) -> Result<()> {
    let [config, tokenizer, tokenizer_config, weights] = sources;
    let config: Config = read_json(config)?;
    let mut metadata = Metadata::default();
    metadata.set("general.name", name);
    metadata.set(
        "tokenizer.chat_template",
        read_json::<TokenizerConfig>(tokenizer_config)?.chat_template,
    );
    describe_model(&config, &mut metadata);
    describe_tokenizer(&config, read_json(tokenizer)?, &mut metadata)?;

    let unreadable = || format!("cannot read {}", weights.display());
    let mapping = Mapping::open(weights).with_context(unreadable)?;
    let weights = SafeTensors::deserialize(mapping.bytes()).with_context(unreadable)?;
    let tensors = convert_weights(&config, &weights)?;
    atomic::replace(output, |out| gguf::write(out, &metadata, &tensors))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

impl Config {
    fn head_len(&self) -> u32 {
        self.hidden_size / self.num_attention_heads
    }
}

fn describe_model(config: &Config, metadata: &mut Metadata) {
    metadata.set("general.architecture", "llama");
    metadata.set("general.file_type", FILE_TYPE_BF16);
    metadata.set("llama.block_count", config.num_hidden_layers);
    metadata.set("llama.context_length", config.max_position_embeddings);
    metadata.set("llama.embedding_length", config.hidden_size);
    metadata.set("llama.feed_forward_length", config.intermediate_size);
    metadata.set("llama.attention.head_count", config.num_attention_heads);
    metadata.set("llama.attention.head_count_kv", config.num_key_value_heads);
    metadata.set(
        "llama.attention.layer_norm_rms_epsilon",
        config.rms_norm_eps,
    );
    metadata.set("llama.rope.freq_base", config.rope_theta);
    metadata.set("llama.rope.dimension_count", config.head_len());
    metadata.set("llama.vocab_size", config.vocab_size);
}

fn describe_tokenizer(
    config: &Config,
    tokenizer: Tokenizer,
    metadata: &mut Metadata,
) -> Result<()> {
    let Tokenizer {
        added_tokens,
        model: BytePairs { vocab, merges },
    } = tokenizer;
    let mut by_id: HashMap<_, _> = vocab
        .into_iter()
        .map(|(text, id)| (id, (text, NORMAL_TOKEN)))
        .collect();
    for AddedToken {
        id,
        content,
        special,
    } in added_tokens
    {
        by_id.insert(
            id,
            (
                content,
                if special {
                    CONTROL_TOKEN
                } else {
                    USER_DEFINED_TOKEN
                },
            ),
        );
    }
    let tokens = (0..config.vocab_size as usize).map(|id| by_id.remove(&id));
    let (texts, types): (Vec<_>, Vec<_>) = tokens
        .collect::<Option<_>>()
        .context("the vocabulary has gaps")?;
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "smollm");
    metadata.set("tokenizer.ggml.tokens", Value::from_iter(texts));
    metadata.set("tokenizer.ggml.token_type", Value::from_iter(types));
    metadata.set("tokenizer.ggml.merges", Value::from_iter(merges));
    metadata.set("tokenizer.ggml.bos_token_id", config.bos_token_id);
    metadata.set("tokenizer.ggml.eos_token_id", config.eos_token_id);
    metadata.set("tokenizer.ggml.add_bos_token", false);
    Ok(())
}

fn convert_weights<'a>(config: &Config, weights: &SafeTensors<'a>) -> Result<Vec<TensorData<'a>>> {
    let blocks = (0..config.num_hidden_layers).flat_map(|layer| {
        BLOCK_WEIGHTS.map(|(ours, theirs)| {
            (
                format!("blk.{layer}.{ours}"),
                format!("layers.{layer}.{theirs}"),
            )
        })
    });
    // The embedding is also the output weight.
    let others = [("token_embd", "embed_tokens"), ("output_norm", "norm")];
    let mut tensors = vec![];
    for (ours, theirs) in others
        .map(|(ours, theirs)| (ours.into(), theirs.into()))
        .into_iter()
        .chain(blocks)
    {
        let source = weights.tensor(&format!("model.{theirs}.weight"))?;
        tensors.push(convert_weight(
            format!("{ours}.weight"),
            &source,
            config.head_len() as usize,
        )?);
    }
    ensure!(
        tensors.len() == weights.len(),
        "the model has weights that this converter does not know"
    );
    Ok(tensors)
}

fn convert_weight<'a>(
    name: String,
    source: &TensorView<'a>,
    head_len: usize,
) -> Result<TensorData<'a>> {
    ensure!(source.dtype() == Dtype::BF16, "{name} is not in BF16");
    let shape: Vec<usize> = source.shape().iter().rev().copied().collect();
    // llama.cpp takes norms in F32 only.
    if let [len] = shape[..] {
        let mut values = vec![0.0; len];
        let stored = StoredRows::new(Decoder::new(GgmlType::BF16)?, source.data(), len);
        stored.decode(0..1, 0..len, &mut values);
        return Ok(TensorData::from_f32(name, &shape, values));
    }
    let bytes = if name.contains(".attn_q.") || name.contains(".attn_k.") {
        Cow::Owned(pair_rotary_rows(source.data(), 2 * shape[0], head_len))
    } else {
        Cow::Borrowed(source.data())
    };
    Ok(TensorData {
        name,
        shape,
        ty: GgmlType::BF16,
        bytes,
    })
}

/// Transformers rotates row `i` of a head with row `i + head_len / 2`; GGUF's llama rotates neighbours.
fn pair_rotary_rows(bytes: &[u8], row_bytes: usize, head_len: usize) -> Vec<u8> {
    let mut paired = Vec::with_capacity(bytes.len());
    for head in bytes.chunks(head_len * row_bytes) {
        let (first, second) = head.split_at(head.len() / 2);
        for (first, second) in first.chunks(row_bytes).zip(second.chunks(row_bytes)) {
            paired.extend_from_slice(first);
            paired.extend_from_slice(second);
        }
    }
    paired
}
