//! Gemma: sliding windows in most layers, GELU, and a norm after each sublayer as well as before it.

use anyhow::{Result, ensure};

use super::rope::{DEFAULT_BASE, RopeKeys};
use super::{ModelFile, moe, plain, windows};
use crate::kernels::Activation;
use crate::model::Architecture;
use crate::model::spec::{
    AltUpSpec, AltUpStep, AttentionSpec, DenseSpec, EndsSpec, ExpertsSpec, FeedForwardSpec,
    KvSharing, LayerSpec, OperatorSpec, PerLayerInputSpec, Projections, QkNormSpan, Reads,
    RopeFactors, RouterInput, StreamsEnd, StreamsSpec, SublayerSpec,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("gemma2", gemma2).with_ends(|file| ends(file, 30.0)),
    Architecture::new("gemma3", gemma3).with_ends(|file| ends(file, 0.0)),
    Architecture::new("gemma3n", gemma3n).with_ends(gemma3n_ends),
    Architecture::new("gemma4", gemma4).with_ends(|file| ends(file, 30.0)),
    Architecture::new("gemma", gemma).with_ends(scaled_ends),
];

/// The two sets of shared keys and values: for sliding-window layers, and for the others.
const SHARED_WINDOW_KV: usize = 0;
const SHARED_FULL_KV: usize = 1;

pub fn scaled_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        embedding_scale: (file.width as f32).sqrt(),
        ..plain::ends(file)?
    })
}

fn ends(file: &ModelFile, default_cap: f32) -> Result<EndsSpec> {
    Ok(EndsSpec {
        logit_cap: soft_cap(file, "final_logit_softcapping", default_cap)?,
        ..scaled_ends(file)?
    })
}

/// Reads a soft cap, for which 0 means none.
pub fn soft_cap(file: &ModelFile, key: &str, default: f32) -> Result<Option<f32>> {
    let cap = file.keys.number(key)?.unwrap_or(default);
    Ok((cap > 0.0).then_some(cap))
}

/// The first Gemma has neither sliding windows nor post-norms.
fn gemma(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let ffn = plain::dense_only().with_activation(Activation::Gelu);
    Ok(plain::block(file, plain::attention(file, layer)?, ffn))
}

fn gemma2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 2, 4096)?;
    let mut attention = windows::with_stored_rope(file, layer, window)?;
    attention.score_cap = soft_cap(file, "attn_logit_softcapping", 50.0)?;
    // The 27B model scales its scores differently. No key says so, so it is told by its layer count.
    if file.layers == 46 {
        scale_by_width_per_head(file, &mut attention);
    }
    let ffn = plain::feed_forward(file, layer)?;
    Ok(with_post_norms(file, attention, ffn))
}

fn gemma3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 6, 0)?;
    let mut attention = windows::attention(file, layer, window, DEFAULT_BASE, 1.0)?;
    attention = attention.with_qk_norm(file, QkNormSpan::Head);
    // As in Gemma 2, the 27B model is told by its layer count.
    if file.layers == 62 {
        scale_by_width_per_head(file, &mut attention);
    }
    let ffn = plain::feed_forward(file, layer)?;
    Ok(with_post_norms(file, attention, ffn))
}

fn scale_by_width_per_head(file: &ModelFile, attention: &mut AttentionSpec) {
    attention.score_scale = (attention.heads as f32 / file.width as f32).sqrt();
}

fn with_post_norms(file: &ModelFile, attention: AttentionSpec, ffn: FeedForwardSpec) -> LayerSpec {
    let ffn = ffn.with_activation(Activation::Gelu);
    plain::block(file, attention, ffn).with_post_norms(file)
}

fn gemma3n_ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        streams: Some(StreamsSpec {
            count: AltUpSpec::STREAMS,
            end: StreamsEnd::AltUp,
        }),
        logit_cap: Some(30.0),
        ..scaled_ends(file)?
    })
}

/// llama.cpp reads none of these numbers from the keys, and both published models have the same.
fn gemma3n(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    const LAYERS_WITH_KV: usize = 20;
    const SPARSE_LAYERS: usize = 10;
    /// A normal distribution has 5% of its values above this many standard deviations.
    const GATE_CUTOFF: f32 = 1.644_853_4;
    const PER_LAYER_LEN: usize = 256;

    let window = windows::before_full_layer(file, layer, 5, 0)?;
    let attention = AttentionSpec {
        value_norm_epsilon: Some(file.epsilon),
        score_scale: 1.0,
        kv_sharing: kv_sharing(file, layer, LAYERS_WITH_KV, window.is_some()),
        ..windows::attention(file, layer, window, DEFAULT_BASE, 1.0)?
            .with_qk_norm(file, QkNormSpan::Head)
    };
    let ffn = FeedForwardSpec {
        dense: Some(DenseSpec {
            gate_cutoff: (layer < SPARSE_LAYERS).then_some(GATE_CUTOFF),
            ..plain::dense("")
        }),
        experts: None,
    };
    let mut spec = with_post_norms(file, attention, ffn);
    spec.sublayers.push(per_layer_input(file, PER_LAYER_LEN));
    let steps = [AltUpStep::Predict, AltUpStep::Correct, AltUpStep::Inject];
    for (sublayer, step) in spec.sublayers.iter_mut().zip(steps) {
        sublayer.reads = Reads::AltUp(AltUpSpec {
            step,
            epsilon: file.epsilon,
        });
    }
    Ok(spec)
}

fn per_layer_input(file: &ModelFile, len: usize) -> SublayerSpec {
    SublayerSpec {
        reads: Reads::Latest,
        norm: None,
        operator: OperatorSpec::PerLayerInput(PerLayerInputSpec {
            len,
            norm: file.norm("per_layer_proj_norm"),
        }),
        post_norm: Some(file.norm("post_norm")),
        residual_scale: 1.0,
    }
}

fn gemma4(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    const OUTPUT_SCALE: &str = "layer_output_scale.weight";
    let mut spec = with_post_norms(
        file,
        gemma4_attention(file, layer)?,
        gemma4_feed_forward(file, layer)?,
    );
    if let Some(len @ 1..) = file.keys.count("embedding_length_per_layer_input")? {
        spec.sublayers.push(per_layer_input(file, len));
    }
    if file.has(layer, OUTPUT_SCALE) {
        spec.output_scale = Some(OUTPUT_SCALE);
    }
    Ok(spec)
}

/// Sliding-window layers have smaller heads, and only the other layers have RoPE frequency factors.
fn gemma4_attention(file: &ModelFile, layer: usize) -> Result<AttentionSpec> {
    let keys = file.keys;
    let window = windows::before_full_layer(file, layer, 6, 0)?;
    let mut attention = plain::attention_without_positions(file, layer)?;
    let mut rope;
    if window.is_some() {
        attention.head_dim = keys.size("attention.key_length_swa")?;
        rope = windows::rope(file, DEFAULT_BASE, 1.0, attention.head_dim)?;
        rope.rotary_dim = keys
            .count("rope.dimension_count_swa")?
            .unwrap_or(rope.rotary_dim);
    } else {
        rope = plain::rope(file, &RopeKeys::read(file)?, attention.head_dim)?;
        rope.factors = RopeFactors::Required;
    }
    if attention.projections == Projections::Separate && !file.has(layer, "attn_v.weight") {
        attention.projections = Projections::KeysAsValues;
    }
    Ok(AttentionSpec {
        value_norm_epsilon: Some(file.epsilon),
        rope: Some(rope),
        score_scale: 1.0,
        window,
        kv_sharing: kv_sharing(file, layer, layers_with_kv(file)?, window.is_some()),
        ..attention.with_qk_norm(file, QkNormSpan::Head)
    })
}

fn layers_with_kv(file: &ModelFile) -> Result<usize> {
    const KEY: &str = "attention.shared_kv_layers";
    let reusing = file.keys.count(KEY)?.unwrap_or(0);
    ensure!(
        reusing == 0 || reusing + 2 <= file.layers,
        "key {} leaves too few layers to share from",
        file.keys.full(KEY)
    );
    Ok(file.layers - reusing)
}

/// The layers after the first `with_kv` reuse the keys and values of the last two of those.
fn kv_sharing(file: &ModelFile, layer: usize, with_kv: usize, has_window: bool) -> KvSharing {
    if with_kv >= file.layers {
        return KvSharing::None;
    }
    match layer.checked_sub(with_kv - 2) {
        None => KvSharing::None,
        Some(0) => KvSharing::Stores(SHARED_WINDOW_KV),
        Some(1) => KvSharing::Stores(SHARED_FULL_KV),
        Some(_) if has_window => KvSharing::Reuses(SHARED_WINDOW_KV),
        Some(_) => KvSharing::Reuses(SHARED_FULL_KV),
    }
}

/// A layer with a router runs its dense FFN too, and each of the two branches has its own norms.
fn gemma4_feed_forward(file: &ModelFile, layer: usize) -> Result<FeedForwardSpec> {
    if !moe::has_router(file, layer) {
        return Ok(plain::dense_only());
    }
    let dense = DenseSpec {
        post_norm: Some(file.norm("post_ffw_norm_1")),
        ..plain::dense("")
    };
    let experts = ExpertsSpec {
        norm: Some(file.norm("pre_ffw_norm_2")),
        router_input: RouterInput::OwnNorm {
            epsilon: file.epsilon,
        },
        post_norm: Some(file.norm("post_ffw_norm_2")),
        ..moe::experts(file, layer, moe::router(file)?)
    };
    Ok(FeedForwardSpec {
        dense: Some(dense),
        experts: Some(experts),
    })
}
