//! Models that are Llama's layer with a change or two, and have no family of their own.

use anyhow::{Context, Result, ensure};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::keys::Keys;
use super::{llama, plain, routing};
use crate::gguf::Value;
use crate::kernels::{Activation, math};
use crate::model::spec::{LayerSpec, MixerSpec, OperatorSpec, QkNormSpan, Reads, SublayerSpec};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("internlm2", dense),
    Architecture::new("xverse", dense),
    Architecture::new("pangu-embedded", pangu).ignoring(&["rope_freqs.weight"]),
    Architecture::new("seed_oss", seed_oss),
    Architecture::new("deci", deci),
    Architecture::new("smollm3", smollm3),
    Architecture::new("maincoder", maincoder),
    Architecture::new("openelm", openelm),
    Architecture::new("arcee", arcee),
    Architecture::new("apertus", apertus).ignoring(&["attn_q_norm.bias", "attn_k_norm.bias"]),
    Architecture::new("arctic", arctic),
];

fn dense(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn pangu(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?;
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn seed_oss(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = MixerSpec::Attention(plain::attention(file, layer)?);
    Ok(plain::layer(
        file,
        mixer,
        "post_attention_norm",
        plain::dense_only(),
    ))
}

/// A search has given each layer sizes of its own, and has taken attention out of some.
fn deci(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let lacks =
        |key| -> Result<bool> { Ok(file.keys.element(key, layer, Value::as_usize)? == Some(0)) };
    ensure!(
        !lacks("feed_forward_length")?,
        "layer {layer} has no FFN, which is not supported"
    );
    if lacks("attention.head_count")? {
        let ffn = OperatorSpec::FeedForward(plain::dense_only());
        return Ok(LayerSpec {
            sublayers: vec![plain::sublayer(file, "ffn_norm", ffn)],
            output_scale: None,
            output_blend: None,
            required_biases: &[],
        });
    }
    ensure!(
        !lacks("attention.head_count_kv")?,
        "layer {layer} has a single matrix in place of attention, which is not supported"
    );
    dense(file, layer)
}

fn smollm3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let has_rope = !(layer + 1).is_multiple_of(4);
    let attention = llama::usual_attention(file, layer)?.with_rope_only_if(has_rope);
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn maincoder(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?.with_qk_norm(file, QkNormSpan::TurnedHead);
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn openelm(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head);
    Ok(plain::block(file, attention, plain::dense_only()))
}

fn arcee(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = llama::usual_attention(file, layer)?;
    Ok(plain::block(
        file,
        attention,
        plain::ungated(Activation::ReluSquared),
    ))
}

fn apertus(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let attention = plain::attention(file, layer)?
        .with_qk_norm(file, QkNormSpan::Head)
        .with_factors(file)?;
    Ok(plain::block(
        file,
        attention,
        plain::ungated(xielu(file, layer)?),
    ))
}

/// Each layer has learned its own numbers, and the two alphas are stored before their softplus.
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

/// The experts run beside the whole of a dense layer.
fn arctic(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut spec = dense(file, layer)?;
    let experts = routing::experts_only(file, layer, plain::router(file)?);
    spec.sublayers.push(SublayerSpec {
        reads: Reads::LayerStart,
        ..plain::sublayer(file, "ffn_norm_exps", OperatorSpec::FeedForward(experts))
    });
    Ok(spec)
}
