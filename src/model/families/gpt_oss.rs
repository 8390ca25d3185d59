//! gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamp.

use anyhow::Result;

use super::architecture::Architecture;
use super::file::ModelFile;
use super::plain;
use super::rope::RopeKeys;
use crate::kernels::Activation;
use crate::model::spec::{Gating, LayerSpec, MixerSpec};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("gpt-oss", gpt_oss)];

fn gpt_oss(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let window = plain::window(file, layer, 2, 0)?;
    let RopeKeys {
        stored_base,
        stored_stretch,
        ..
    } = RopeKeys::read(file)?;
    let mut attention =
        plain::windowed_attention(file, layer, window, stored_base, stored_stretch)?;
    attention.has_sinks = true;

    let mut ffn = plain::feed_forward(file, layer)?.with_activation(Activation::ClampedSwish);
    if let Some(experts) = &mut ffn.experts {
        experts.router.gating = Gating::SoftmaxOfChosen;
        experts.router.is_normalised = false;
    }
    Ok(LayerSpec {
        required_biases: &[
            "attn_output",
            "ffn_gate_inp",
            "ffn_gate_exps",
            "ffn_up_exps",
            "ffn_down_exps",
        ],
        ..plain::layer(
            file,
            MixerSpec::Attention(attention),
            "post_attention_norm",
            ffn,
        )
    })
}
