//! LFM2 and LFM3: short convolutions, with attention in a few layers.

use anyhow::{Result, ensure};

use super::moe::ROUTER_BIAS;
use super::rope::DEFAULT_BASE;
use super::{ModelFile, moe, plain, windows};
use crate::model::Architecture;
use crate::model::spec::{
    AttentionGate, AttentionSpec, EndsSpec, Gating, LayerSpec, MixerSpec, QkNormSpan, RopeFactors,
    RouterSpec, ShortConvSpec,
};

pub const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("lfm2", lfm2).with_ends(ends),
    Architecture::new("lfm2moe", lfm2moe).with_ends(ends),
    Architecture::new("lfm3", lfm3),
];

fn ends(file: &ModelFile) -> Result<EndsSpec> {
    Ok(EndsSpec {
        // Despite its name, this norm follows the last layer.
        output_norm: file.norm("token_embd_norm"),
        ..plain::ends(file)?
    })
}

fn lfm2(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = file.keys.tokens("attention.sliding_window")?;
    let mixer = mixer(file, layer, window.filter(|&len| len > 0))?;
    Ok(plain::layer(file, mixer, "ffn_norm", plain::dense_only()))
}

fn lfm2moe(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mixer = mixer(file, layer, None)?;
    if moe::is_leading(file, layer)? {
        return Ok(plain::layer(file, mixer, "ffn_norm", plain::dense_only()));
    }
    let router = RouterSpec {
        gating: moe::stored_gating(file)?.unwrap_or(Gating::Sigmoid),
        bias: Some(ROUTER_BIAS),
        ..moe::router(file)?
    };
    let ffn = moe::experts_only(file, layer, router);
    Ok(plain::layer(file, mixer, "ffn_norm", ffn))
}

/// Its attention is gated, and has frequency factors where it has no window.
fn lfm3(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let mut mixer = mixer(file, layer, None)?;
    if let MixerSpec::Attention(attention) = &mut mixer {
        let window = windows::listed(file, layer)?;
        *attention = windows::attention(file, layer, window, DEFAULT_BASE, 1.0)?
            .with_qk_norm(file, QkNormSpan::Head);
        attention.gate = Some(AttentionGate::Sigmoid);
        if let (Some(rope), None) = (&mut attention.rope, window) {
            rope.factors = RopeFactors::Required;
        }
    }
    let spec = plain::layer(file, mixer, "ffn_norm", plain::dense_only());
    Ok(match file.has(layer, "post_attention_norm.weight") {
        true => spec.with_post_norms(file),
        false => spec,
    })
}

fn mixer(file: &ModelFile, layer: usize, window: Option<usize>) -> Result<MixerSpec> {
    let keys = file.keys;
    if !file.is_recurrent(layer)? {
        return Ok(MixerSpec::Attention(AttentionSpec {
            window,
            ..plain::attention(file, layer)?.with_qk_norm(file, QkNormSpan::Head)
        }));
    }
    ensure!(
        file.is_causal,
        "key {} is false, and convolutions that see later tokens are not supported",
        keys.full("attention.causal")
    );
    Ok(MixerSpec::ShortConv(ShortConvSpec {
        conv_kernel: keys.size("shortconv.l_cache")?,
    }))
}
