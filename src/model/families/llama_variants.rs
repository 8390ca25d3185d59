//! Models whose layer is Llama's with a change or two.

use anyhow::{Context, Result, ensure};

use super::file::Keys;
use super::rope::DEFAULT_BASE;
use super::{ModelFile, llama, moe, plain, windows};
use crate::gguf::Value;
use crate::kernels::{Activation, math};
use crate::model::Architecture;
use crate::model::spec::{
    Gate, LayerSpec, MixerSpec, NormSpec, NormTensors, OperatorSpec, QkNormSpan, Reads, RouterSpec,
    SublayerSpec,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("internlm2", llama::dense),
    Architecture::new("xverse", llama::dense),
    Architecture::new("pangu-embedded", plain::dense_block).ignoring(&["rope_freqs.weight"]),
    Architecture::new("seed_oss", seed_oss),
    Architecture::new("deci", deci),
    Architecture::new("smollm3", smollm3),
    Architecture::new("maincoder", maincoder),
    Architecture::new("openelm", openelm),
    Architecture::new("arcee", arcee),
    Architecture::new("apertus", apertus).ignoring(&["attn_q_norm.bias", "attn_k_norm.bias"]),
    Architecture::new("arctic", arctic),
    Architecture::new("olmo", olmo).with_layer_norm(NormTensors::None),
    Architecture::new("olmo2", olmo2).ignoring(plain::QKV_BIASES),
    Architecture::new("olmoe", olmoe).ignoring(plain::QKV_BIASES),
    Architecture::new("phi3", phi3),
    Architecture::new("phi2", phi2).with_layer_norm(NormTensors::WeightAndBias),
    Architecture {
        norm_tensors: NormTensors::WeightAndBias,
        ..Architecture::new("phimoe", phi3)
    },
    Architecture::new("plamo", plamo),
    Architecture::new("plamo3", plamo3),
];

fn seed_oss(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = MixerSpec::Attention(plain::attention(file, layer)?);
    Ok(plain::layer(
        file,
        mixer,
        "post_attention_norm",
        plain::dense_only(),
    ))
}

/// Neural architecture search gave each layer its own sizes, and removed attention from some.
fn deci(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let lacks =
        |key| -> Result<bool> { Ok(file.keys.element(key, layer, Value::as_usize)? == Some(0)) };
    ensure!(
        !lacks("feed_forward_length")?,
        "layer {layer} has no FFN, which is not supported"
    );
    if lacks("attention.head_count")? {
        let ffn = OperatorSpec::FeedForward(plain::dense_only());
        return Ok(LayerSpec::new(vec![plain::sublayer(file, "ffn_norm", ffn)]));
    }
    ensure!(
        !lacks("attention.head_count_kv")?,
        "layer {layer} has a single matrix in place of attention, which is not supported"
    );
    llama::dense(file, layer)
}

fn smollm3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let has_rope = !(layer + 1).is_multiple_of(4);
    let attention = llama::usual_attention(file, layer)?.with_rope_only_if(has_rope);
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn maincoder(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention =
        llama::usual_attention(file, layer)?.with_qk_norm(file, QkNormSpan::HeadAfterRope);
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn openelm(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn arcee(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    let ffn = plain::ungated(Activation::ReluSquared);
    Ok(plain::block(file, attention, ffn))
}

fn apertus(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?
        .with_qk_norm(file, QkNormSpan::Head)
        .with_factors(file)?;
    let ffn = plain::ungated(xielu(file, layer)?);
    Ok(plain::block(file, attention, ffn))
}

/// Each layer has its own xIELU parameters. The two alphas are stored before their softplus.
fn xielu(file: &ModelFile, layer: usize) -> Result<Activation> {
    let keys = Keys {
        prefix: "xielu",
        ..file.keys
    };
    let read = |key| {
        keys.number_in_layer(key, layer)?
            .with_context(|| keys.missing(key))
    };
    let beta = read("beta")?;
    Ok(Activation::Xielu {
        alpha_p: math::softplus(read("alpha_p")?),
        alpha_n: beta + math::softplus(read("alpha_n")?),
        beta,
        epsilon: read("eps")?,
    })
}

/// The experts run in parallel with a whole dense layer.
fn arctic(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut spec = llama::dense(file, layer)?;
    let experts = moe::experts_only(file, layer, moe::router(file)?);
    spec.sublayers.push(SublayerSpec {
        reads: Reads::LayerStart,
        ..plain::sublayer(file, "ffn_norm_exps", OperatorSpec::FeedForward(experts))
    });
    Ok(spec)
}

/// Its norms have no weights.
fn olmo(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut attention = llama::usual_attention(file, layer)?;
    attention.clamp = file.keys.positive("attention.clamp_kqv")?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

/// Olmo 3 has this architecture too, and adds sliding windows.
fn olmo2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 4, 0)?;
    let attention =
        windows::with_unscaled_rope(file, layer, window)?.with_qk_norm(file, QkNormSpan::AllHeads);
    Ok(plain::block(file, attention, plain::dense_only()).with_post_norms_only(file))
}

fn olmoe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::AllHeads);
    let router = RouterSpec {
        is_normalised: false,
        ..moe::router(file)?
    };
    let ffn = moe::experts_only(file, layer, router);
    Ok(plain::block(file, attention, ffn))
}

/// It has a fused FFN and LongRoPE's factors.
fn phi3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_factors(file)?;
    let ffn = plain::feed_forward(file, layer)?.with_dense_gate(Gate::Fused("ffn_up"));
    Ok(plain::block(file, attention, ffn))
}

fn phi2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = MixerSpec::Attention(plain::attention(file, layer)?);
    Ok(plain::layer(file, mixer, "attn_norm", plain::ungated(Activation::Gelu)).in_parallel())
}

fn plamo(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    // llama.cpp rotates the whole head, whatever this key says.
    file.keys
        .check_agrees("rope.dimension_count", attention.head_dim)?;
    let mixer = MixerSpec::Attention(attention);
    Ok(plain::layer(file, mixer, "attn_norm", plain::dense_only()).in_parallel())
}

fn plamo3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = windows::before_full_layer(file, layer, 8, 0)?;
    let attention = windows::attention(file, layer, window, DEFAULT_BASE, 1.0)?
        .with_qk_norm(file, QkNormSpan::Head);
    let ffn = plain::dense_only().with_dense_gate(Gate::Fused("ffn_up"));
    let post_norm = NormSpec {
        tensors: NormTensors::WeightWithoutSuffix,
        ..file.norm("")
    };
    Ok(plain::block(file, attention, ffn).with_post_norms_like(post_norm))
}
