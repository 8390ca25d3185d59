//! The parts of a standard transformer, and the usual changes to them. Every family starts from these.

use anyhow::Result;

use super::rope::RopeKeys;
use super::{ModelFile, moe};
use crate::kernels::Activation;
use crate::model::spec::{
    AttentionSpec, DenseSpec, EndsSpec, FeedForwardSpec, Gate, KvSharing, LayerSpec, MixerSpec,
    MlpSpec, NormSpec, NormTensors, OperatorSpec, PredictionSpec, Projections, QkNormSpan,
    QkNormSpec, Reads, RopeSpec, RopeType, Sections, StreamsEnd, StreamsSpec, SublayerSpec,
};

/// Biases that llama.cpp loads for some architectures, and then does not add.
pub const QKV_BIASES: &[&str] = &["attn_q.bias", "attn_k.bias", "attn_v.bias"];

/// The same biases, and the dense FFN that llama.cpp accepts in a layer with experts.
pub const QKV_BIASES_AND_DENSE_FFN: &[&str] = &[
    "attn_q.bias",
    "attn_k.bias",
    "attn_v.bias",
    "ffn_gate.weight",
    "ffn_up.weight",
    "ffn_down.weight",
];

pub fn ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_scale: 1.0,
        has_learned_positions: false,
        embedding_norm: None,
        streams: None,
        output_norm: file.norm("output_norm"),
        logit_scale: 1.0,
        logit_cap: None,
    })
}

pub fn ends_with_streams(file: &ModelFile, end: StreamsEnd) -> Result<EndsSpec> {
    let count = file.keys.size("hyper_connection.count")?;
    Ok(EndsSpec {
        streams: Some(StreamsSpec { count, end }),
        ..ends(file)?
    })
}

/// Describes a mixer behind `attn_norm`, and then an FFN behind `ffn_norm`.
pub fn layer(
    file: &ModelFile,
    mixer: MixerSpec,
    ffn_norm: &'static str,
    ffn: FeedForwardSpec,
) -> LayerSpec {
    LayerSpec::new(vec![
        sublayer(file, "attn_norm", OperatorSpec::Mixer(mixer)),
        sublayer(file, ffn_norm, OperatorSpec::FeedForward(ffn)),
    ])
}

/// Describes attention and an FFN, behind norms of the usual names.
pub fn block(file: &ModelFile, attention: AttentionSpec, ffn: FeedForwardSpec) -> LayerSpec {
    layer(file, MixerSpec::Attention(attention), "ffn_norm", ffn)
}

/// Describes the layer of Qwen2 without experts: NeoX RoPE and a dense SwiGLU.
pub fn dense_block(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    Ok(block(file, attention(file, layer)?, dense_only()))
}

/// Describes x ← x + operator(norm(x)).
pub fn sublayer(file: &ModelFile, norm: &'static str, operator: OperatorSpec) -> SublayerSpec {
    SublayerSpec {
        reads: Reads::Latest,
        norm: Some(file.norm(norm)),
        operator,
        post_norm: None,
        residual_scale: 1.0,
    }
}

/// Describes grouped-query attention with NeoX RoPE.
pub fn attention(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let mut attention = attention_without_positions(file, layer)?;
    attention.rope = Some(rope(file, &RopeKeys::read(file)?, attention.head_dim)?);
    Ok(attention)
}

pub fn attention_without_positions(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let keys = file.keys;
    let heads = keys.size_in_layer("attention.head_count", layer, None)?;
    let kv_heads = keys.size_in_layer("attention.head_count_kv", layer, Some(heads))?;
    let head_dim = keys.size_or("attention.key_length", file.width / heads)?;
    let is_fused = file.has(layer, "attn_qkv.weight");
    Ok(AttentionSpec {
        heads,
        kv_heads,
        head_dim,
        projections: if is_fused {
            Projections::Fused
        } else {
            Projections::Separate
        },
        value_len: None,
        clamp: None,
        gate: None,
        qk_norm: None,
        value_norm_epsilon: None,
        rope: None,
        temperature: None,
        temperature_offset: 0,
        alibi_max_bias: None,
        score_scale: (head_dim as f32).sqrt().recip(),
        score_cap: None,
        is_causal: file.is_causal,
        window: None,
        chunk_size: None,
        indexer: None,
        has_sinks: false,
        kv_sharing: KvSharing::None,
    })
}

/// Describes NeoX RoPE over the whole head, unless a key gives fewer channels.
pub fn rope(file: &ModelFile, rope: &RopeKeys, head_dim: usize) -> Result<RopeSpec> {
    let rotary_dim = file.keys.count("rope.dimension_count")?.unwrap_or(head_dim);
    rope.spec(rotary_dim, RopeType::Neox)
}

/// Describes a dense FFN with SwiGLU, or experts if the keys count some.
pub fn feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    if !moe::has_experts(file)? {
        return Ok(dense_only());
    }
    Ok(moe::experts_only(file, layer, moe::router(file)?))
}

pub fn dense_only() -> FeedForwardSpec {
    FeedForwardSpec {
        dense: Some(dense("")),
        experts: None,
    }
}

/// Describes a dense FFN that has only `ffn_up` and `ffn_down`.
pub fn ungated(activation: Activation) -> FeedForwardSpec {
    dense_only()
        .with_dense_gate(Gate::None)
        .with_activation(activation)
}

/// Describes an MLP with SwiGLU whose tensors' names end in `suffix`.
pub fn dense(suffix: &'static str) -> DenseSpec {
    DenseSpec {
        mlp: MlpSpec {
            suffix,
            gate: Gate::Separate,
            activation: Activation::Silu,
        },
        output_gate: None,
        gate_cutoff: None,
        post_norm: None,
    }
}

impl AttentionSpec {
    pub(super) fn with_qk_norm(self, file: &ModelFile, span: QkNormSpan) -> Self {
        self.with_qk_norm_of(file, span, file.norm_tensors)
    }

    /// Adds QK norms of the model's usual kind, but with these learned `tensors`.
    pub(super) fn with_qk_norm_of(
        mut self,
        file: &ModelFile,
        span: QkNormSpan,
        tensors: NormTensors,
    ) -> Self {
        let norm = |name| NormSpec {
            tensors,
            ..file.norm(name)
        };
        self.qk_norm = Some(QkNormSpec {
            query: norm("attn_q_norm"),
            key: norm("attn_k_norm"),
            span,
        });
        self
    }

    pub(super) fn with_rope_type(mut self, rope_type: RopeType) -> Self {
        if let Some(rope) = &mut self.rope {
            rope.rope_type = rope_type;
        }
        self
    }

    pub(super) fn with_sections(mut self, sections: Option<Sections>) -> Self {
        if let Some(rope) = &mut self.rope {
            rope.sections = sections;
        }
        self
    }

    /// Uses the file's RoPE frequency factors, if it has any.
    pub(super) fn with_factors(mut self, file: &ModelFile) -> Result<Self> {
        if let Some(rope) = &mut self.rope {
            rope.factors = RopeKeys::read(file)?.factors_if_present(file);
        }
        Ok(self)
    }

    pub(super) fn with_rope_only_if(mut self, has_rope: bool) -> Self {
        if !has_rope {
            self.rope = None;
        }
        self
    }
}

impl LayerSpec {
    pub(super) fn new(sublayers: Vec<SublayerSpec>) -> Self {
        Self {
            sublayers,
            output_scale: None,
            output_attn_res: None,
            required_biases: &[],
        }
    }

    /// Makes all sublayers read the layer's input: a parallel residual.
    pub(super) fn in_parallel(mut self) -> Self {
        for sublayer in &mut self.sublayers {
            sublayer.reads = Reads::LayerStart;
        }
        self
    }

    /// Adds `post_attention_norm` and `post_ffw_norm`.
    pub(super) fn with_post_norms(self, file: &ModelFile) -> Self {
        self.with_post_norms_like(file.norm(""))
    }

    /// Adds the same two post-norms, with the other settings of `norm`.
    pub(super) fn with_post_norms_like(mut self, norm: NormSpec) -> Self {
        let tensors = ["post_attention_norm", "post_ffw_norm"];
        for (sublayer, tensor) in self.sublayers.iter_mut().zip(tensors) {
            sublayer.post_norm = Some(NormSpec { tensor, ..norm });
        }
        self
    }

    /// Replaces the pre-norms by post-norms, as in OLMo 2.
    pub(super) fn with_post_norms_only(mut self, file: &ModelFile) -> Self {
        for sublayer in &mut self.sublayers {
            sublayer.norm = None;
        }
        self.with_post_norms(file)
    }

    pub(super) fn with_residual_scale(mut self, scale: f32) -> Self {
        for sublayer in &mut self.sublayers {
            sublayer.residual_scale = scale;
        }
        self
    }
}

impl FeedForwardSpec {
    pub(super) fn with_activation(mut self, activation: Activation) -> Self {
        if let Some(dense) = &mut self.dense {
            dense.mlp.activation = activation;
        }
        if let Some(experts) = &mut self.experts {
            experts.mlp.activation = activation;
        }
        self
    }

    /// Clamps SwiGLU by the layer's limits, of which 0 means none. That of the shared expert also holds for a dense
    /// FFN.
    pub(super) fn with_clamps(mut self, file: &ModelFile, layer: usize) -> Result<Self> {
        let activation = |key| -> Result<Activation> {
            Ok(match file.keys.number_in_layer(key, layer)? {
                Some(limit) if limit > 1e-6 => Activation::ClampedSilu { limit },
                _ => Activation::Silu,
            })
        };
        if let Some(dense) = &mut self.dense {
            dense.mlp.activation = activation("swiglu_clamp_shexp")?;
        }
        if let Some(experts) = &mut self.experts {
            experts.mlp.activation = activation("swiglu_clamp_exp")?;
        }
        Ok(self)
    }

    /// Sets the gate of the dense branch only.
    pub(super) fn with_dense_gate(mut self, gate: Gate) -> Self {
        if let Some(dense) = &mut self.dense {
            dense.mlp.gate = gate;
        }
        self
    }
}

/// Describes an MTP layer that reads the previous stage's hidden state after that stage's final norm.
pub fn mtp_after_norm(file: &ModelFile, layer: usize, spec: LayerSpec) -> PredictionSpec {
    let output_norm = ["nextn.shared_head_norm", "layer_output_norm"]
        .into_iter()
        .find(|norm| file.has(layer, &format!("{norm}.weight")));
    PredictionSpec {
        embedding_norm: file.norm("nextn.enorm"),
        hidden_norm: file.norm("nextn.hnorm"),
        reads_normed: true,
        layer: spec,
        output_norm: output_norm.map(|norm| file.norm(norm)),
    }
}

/// Describes an MTP layer that reads the previous stage's hidden state before any norm.
pub fn mtp_before_norm(file: &ModelFile, layer: usize, spec: LayerSpec) -> PredictionSpec {
    PredictionSpec {
        reads_normed: false,
        ..mtp_after_norm(file, layer, spec)
    }
}
