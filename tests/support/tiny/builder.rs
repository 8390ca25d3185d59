//! The keys and random tensors that descriptions are made of.

use half::{bf16, f16};
use lim_imatrix::gguf::{Metadata, TensorData, Value};
use lim_imatrix::quant::GgmlType;

use super::{Model, Random, Tiny, VOCABULARY_LEN};

pub const HEADS: usize = 4;
pub const KV_HEADS: usize = 2;
/// A head size that is not the width over the heads, for architectures that allow one.
pub const OWN_HEAD: usize = 24;
pub const EXPERT_FFN: usize = 32;
/// Not a multiple of any vector length.
pub const SHARED_FFN: usize = 21;
pub const WINDOW: usize = 9;

pub struct Builder {
    tiny: Tiny,
    architecture: &'static str,
    /// `blk.N.` inside a layer, and empty outside.
    prefix: String,
    model: Model,
    pub width: usize,
    pub layers: usize,
    pub ffn: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head: usize,
    pub experts: usize,
    vocabulary_len: usize,
}

impl Builder {
    pub fn new(tiny: Tiny) -> Self {
        let Tiny { width, layers, .. } = tiny;
        let model = Model {
            metadata: vocabulary(0),
            tensors: vec![],
        };
        let (ffn, head) = (tiny.ffn.unwrap_or(width + 32), width / HEADS);
        Self {
            tiny,
            architecture: "",
            prefix: String::new(),
            model,
            width,
            layers,
            ffn,
            heads: HEADS,
            kv_heads: KV_HEADS,
            head,
            experts: 0,
            vocabulary_len: VOCABULARY_LEN,
        }
    }

    /// Builds another case with this one's choices, to be changed.
    pub fn start_from(&mut self, case: &str) -> &mut Model {
        let description = Tiny::new(case).description;
        self.model = Tiny {
            description,
            ..self.tiny
        }
        .build();
        &mut self.model
    }

    pub fn finish(self) -> Model {
        self.model
    }

    /// Puts `gap` tokens that no text has after each byte's, so that a text's tokens lie all over the vocabulary.
    pub fn spread_vocabulary(&mut self, gap: usize) {
        self.model.metadata = vocabulary(gap);
        self.vocabulary_len = VOCABULARY_LEN + 256 * gap;
    }

    /// The keys and tensors that every architecture has.
    pub fn start(&mut self, architecture: &'static str) {
        self.architecture = architecture;
        self.model
            .metadata
            .set("general.architecture", architecture);
        self.model.metadata.set("general.name", "tiny");
        self.sizes(&[
            ("context_length", 512),
            ("embedding_length", self.width),
            ("block_count", self.layers),
            ("feed_forward_length", self.ffn),
            ("attention.head_count", HEADS),
            ("attention.head_count_kv", KV_HEADS),
        ]);
        self.key("attention.layer_norm_rms_epsilon", 1e-3);
        self.scaled_matrix("token_embd", &[self.width, self.vocabulary_len], 2.0);
        self.norm("output_norm", self.width);
    }

    pub fn key(&mut self, key: &str, value: impl Into<Value>) {
        self.model
            .metadata
            .set(format!("{}.{key}", self.architecture), value);
    }

    /// Sets a key that lacks the architecture's prefix.
    pub fn global_key(&mut self, key: &str, value: impl Into<Value>) {
        self.model.metadata.set(key, value);
    }

    /// Takes back a tensor that most architectures have.
    pub fn remove(&mut self, name: &str) {
        let name = format!("{}{name}", self.prefix);
        self.model.tensors.retain(|tensor| tensor.name != name);
    }

    pub fn sizes(&mut self, sizes: &[(&str, usize)]) {
        sizes
            .iter()
            .for_each(|&(key, size)| self.key(key, size as u32));
    }

    pub fn rename(&mut self, tensor: &str, name: &str) {
        self.model.tensor_mut(tensor).name = name.to_owned();
    }

    /// Makes the embeddings again, with another gain than the usual 2.
    pub fn embeddings(&mut self, gain: f32) {
        let tensors = &mut self.model.tensors;
        tensors.retain(|tensor| tensor.name != "token_embd.weight");
        self.scaled_matrix("token_embd", &[self.width, self.vocabulary_len], gain);
    }

    pub fn no_bos(&mut self) {
        self.model
            .metadata
            .set("tokenizer.ggml.add_bos_token", false);
    }

    pub fn own_head_size(&mut self) {
        self.head = OWN_HEAD;
        self.sizes(&[
            ("attention.key_length", OWN_HEAD),
            ("attention.value_length", OWN_HEAD),
        ]);
    }

    pub fn yarn(&mut self, original_context: usize) {
        self.key("rope.scaling.type", "yarn");
        self.key("rope.scaling.factor", 8.0);
        self.sizes(&[("rope.scaling.original_context_length", original_context)]);
    }

    pub fn route(&mut self, experts: usize) {
        self.experts = experts;
        self.sizes(&[("expert_count", experts), ("expert_used_count", 2)]);
        self.sizes(&[("expert_feed_forward_length", EXPERT_FFN)]);
    }

    /// One dense layer, and then a sigmoid router with a scale, and a shared expert.
    pub fn keyed_router(&mut self) {
        self.route(4);
        self.sizes(&[
            ("leading_dense_block_count", 1),
            ("expert_shared_count", 1),
            ("expert_shared_feed_forward_length", EXPERT_FFN),
            ("expert_gating_func", 2),
        ]);
        self.key("expert_weights_norm", true);
        self.key("expert_weights_scale", 1.5);
    }

    /// This counts the layers for next-token prediction too.
    pub fn stored_layers(&self) -> usize {
        self.layers + self.tiny.predictions
    }

    /// Describes each stored layer.
    pub fn each_layer(&mut self, describe: impl Fn(&mut Self, usize)) {
        for layer in 0..self.stored_layers() {
            self.prefix = format!("blk.{layer}.");
            self.norm("attn_norm", self.width);
            describe(self, layer);
            if layer >= self.layers {
                self.prediction_ends();
            }
        }
        self.prefix.clear();
    }

    fn prediction_ends(&mut self) {
        self.sizes(&[
            ("block_count", self.stored_layers()),
            ("nextn_predict_layers", self.tiny.predictions),
        ]);
        self.matrix("nextn.eh_proj", &[2 * self.width, self.width]);
        self.norms(&["nextn.enorm", "nextn.hnorm"]);
        if self.tiny.predictions_have_own_ends {
            self.norms(&["nextn.shared_head_norm"]);
            for table in ["nextn.embed_tokens", "nextn.shared_head_head"] {
                self.matrix(table, &[self.width, self.vocabulary_len]);
            }
        }
    }

    pub fn output(&mut self) {
        self.scaled_matrix("output", &[self.width, self.vocabulary_len], 1.5);
    }

    /// Separate query, key, value and output matrices.
    pub fn attention(&mut self) {
        for (name, heads) in [
            ("attn_q", self.heads),
            ("attn_k", self.kv_heads),
            ("attn_v", self.kv_heads),
        ] {
            self.matrix(name, &[self.width, heads * self.head]);
        }
        self.attention_output();
    }

    /// Strong, since an average over many values is small and attention would otherwise hardly matter.
    pub fn attention_output(&mut self) {
        self.scaled_matrix("attn_output", &[self.heads * self.head, self.width], 2.0);
    }

    pub fn attention_biases(&mut self) {
        for (name, heads) in [
            ("attn_q", self.heads),
            ("attn_k", self.kv_heads),
            ("attn_v", self.kv_heads),
        ] {
            self.bias(name, &[heads * self.head]);
        }
    }

    pub fn head_norms(&mut self) {
        self.norm("attn_q_norm", self.head);
        self.norm("attn_k_norm", self.head);
    }

    pub fn dense_ffn(&mut self) {
        self.gated_ffn("", self.ffn);
    }

    pub fn shared_expert(&mut self, ffn: usize) {
        self.gated_ffn("_shexp", ffn);
    }

    pub fn gated_shared_expert(&mut self) {
        self.sizes(&[("expert_shared_feed_forward_length", SHARED_FFN)]);
        self.shared_expert(SHARED_FFN);
        self.f32_matrix("ffn_gate_inp_shexp", &[self.width]);
    }

    pub fn gated_ffn(&mut self, suffix: &str, ffn: usize) {
        self.matrix(&format!("ffn_gate{suffix}"), &[self.width, ffn]);
        self.matrix(&format!("ffn_up{suffix}"), &[self.width, ffn]);
        self.matrix(&format!("ffn_down{suffix}"), &[ffn, self.width]);
    }

    /// `gain` is the size of the values that enter the activation.
    pub fn separate_experts(&mut self, ffn: usize, gain: f32) {
        self.scaled_matrix("ffn_gate_exps", &[self.width, ffn, self.experts], gain);
        self.scaled_matrix("ffn_up_exps", &[self.width, ffn, self.experts], gain);
        self.router_and_down(ffn, 1.0 / (gain * gain));
    }

    pub fn fused_experts(&mut self) {
        self.matrix(
            "ffn_gate_up_exps",
            &[self.width, 2 * EXPERT_FFN, self.experts],
        );
        self.router_and_down(EXPERT_FFN, 1.0);
    }

    fn router_and_down(&mut self, ffn: usize, gain: f32) {
        self.f32_matrix("ffn_gate_inp", &[self.width, self.experts]);
        self.scaled_matrix("ffn_down_exps", &[ffn, self.width, self.experts], gain);
    }

    pub fn selection_bias(&mut self) {
        self.uniform("exp_probs_b.bias", &[self.experts], -0.15, 0.15);
    }

    /// Norms over the residual stream.
    pub fn norms(&mut self, names: &[&str]) {
        names.iter().for_each(|name| self.norm(name, self.width));
    }

    pub fn norm(&mut self, name: &str, len: usize) {
        self.uniform(&format!("{name}.weight"), &[len], 0.4, 1.7);
    }

    pub fn bias(&mut self, name: &str, shape: &[usize]) {
        self.uniform(&format!("{name}.bias"), shape, -0.5, 0.5);
    }

    /// The bias of a norm or a matrix that is already there.
    pub fn bias_of(&mut self, name: &str) {
        let weight = format!("{}{name}.weight", self.prefix);
        match &self.model.tensor_mut(&weight).shape.clone()[..] {
            [len] => self.bias(name, &[*len]),
            shape => self.bias(name, &shape[1..]),
        }
    }

    /// An F32 tensor. `name` includes its suffix.
    pub fn uniform(&mut self, name: &str, shape: &[usize], low: f32, high: f32) {
        let mut random = self.random(name);
        let values: Vec<_> = (0..shape.iter().product())
            .map(|_| random.between(low, high))
            .collect();
        self.push(name, shape, GgmlType::F32, &values);
    }

    pub fn matrix(&mut self, name: &str, shape: &[usize]) {
        self.scaled_matrix(name, shape, 1.0);
    }

    /// A matrix whose outputs are `gain` times as large as its inputs.
    pub fn scaled_matrix(&mut self, name: &str, shape: &[usize], gain: f32) {
        self.matrix_of(name, shape, &self.matrix_values(name, shape, gain));
    }

    pub fn f32_matrix(&mut self, name: &str, shape: &[usize]) {
        self.push(
            &format!("{name}.weight"),
            shape,
            GgmlType::F32,
            &self.matrix_values(name, shape, 1.0),
        );
    }

    pub fn matrix_values(&self, name: &str, shape: &[usize], gain: f32) -> Vec<f32> {
        let (mut random, scale) = (self.random(name), gain / (shape[0] as f32).sqrt());
        (0..shape.iter().product())
            .map(|_| scale * random.bell())
            .collect()
    }

    pub fn matrix_of(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        let fits = self.tiny.weights.row_bytes(shape[0]).is_some();
        let ty = if fits {
            self.tiny.weights
        } else {
            GgmlType::F16
        };
        self.push(&format!("{name}.weight"), shape, ty, values);
    }

    pub fn push(&mut self, name: &str, shape: &[usize], ty: GgmlType, values: &[f32]) {
        let (name, bytes) = (format!("{}{name}", self.prefix), encode(ty, values).into());
        self.model.tensors.push(TensorData {
            name,
            shape: shape.to_vec(),
            ty,
            bytes,
        });
    }

    fn random(&self, name: &str) -> Random {
        Random::new(self.tiny.seed, &format!("{}{name}", self.prefix))
    }
}

pub fn encode(ty: GgmlType, values: &[f32]) -> Vec<u8> {
    match ty {
        GgmlType::F32 => values
            .iter()
            .flat_map(|value| value.to_le_bytes())
            .collect(),
        GgmlType::F16 => values
            .iter()
            .flat_map(|&value| f16::from_f32(value).to_le_bytes())
            .collect(),
        GgmlType::BF16 => values
            .iter()
            .flat_map(|&value| bf16::from_f32(value).to_le_bytes())
            .collect(),
        GgmlType::I32 => values
            .iter()
            .flat_map(|&value| (value as i32).to_le_bytes())
            .collect(),
        GgmlType::Q8_0 => values.chunks(32).flat_map(q8_0_block).collect(),
        GgmlType::Q4_0 => values.chunks(32).flat_map(q4_0_block).collect(),
        other => panic!("tiny models are not written in {other}"),
    }
}

fn q8_0_block(values: &[f32]) -> impl Iterator<Item = u8> {
    let step = values
        .iter()
        .fold(0.0, |largest, value| value.abs().max(largest))
        / 127.0;
    let levels = values
        .iter()
        .map(move |value| (value / step).round() as i8 as u8);
    f16::from_f32(step).to_le_bytes().into_iter().chain(levels)
}

fn q4_0_block(values: &[f32]) -> impl Iterator<Item = u8> {
    let largest = values.iter().max_by(|a, b| a.abs().total_cmp(&b.abs()));
    let step = largest.unwrap() / -8.0;
    let code = move |value: f32| ((value / step).round() + 8.0).min(15.0) as u8;
    let pairs = (0..16).map(move |index| code(values[index]) | (code(values[index + 16]) << 4));
    f16::from_f32(step).to_le_bytes().into_iter().chain(pairs)
}

fn vocabulary(gap: usize) -> Metadata {
    let named = |(text, kind): (&str, i32)| (text.to_owned(), kind);
    let mut tokens = [("<unk>", 2), ("<s>", 3), ("</s>", 3)].map(named).to_vec();
    for byte in 0..256 {
        tokens.push((format!("<0x{byte:02X}>"), 6));
        tokens.extend((0..gap).map(|index| (format!("<unused {byte} {index}>"), 5)));
    }
    tokens.extend([("\u{2581}", 1), ("<|im_start|>", 3)].map(named));
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.add_bos_token", true);
    metadata.set("tokenizer.ggml.add_space_prefix", false);
    metadata.set(
        "tokenizer.ggml.scores",
        Value::from_iter(vec![0f32; tokens.len()]),
    );
    metadata.set(
        "tokenizer.ggml.token_type",
        Value::from_iter(tokens.iter().map(|&(_, kind)| kind)),
    );
    metadata.set(
        "tokenizer.ggml.tokens",
        Value::from_iter(tokens.into_iter().map(|(text, _)| text)),
    );
    metadata
}
