//! SmallThinker, which chooses its experts before attention, and gates them with ReLU.

use anyhow::{Context, Result};

use super::architecture::Architecture;
use super::file::ModelFile;
use super::{plain, windows};
use crate::kernels::Activation;
use crate::model::spec::{ExpertsSpec, FeedForwardSpec, LayerSpec, RouterInput, RouterSpec};

pub const ARCHITECTURES: &[Architecture] = &[Architecture::new("smallthinker", smallthinker)];

/// llama.cpp gives every window this length, whatever the key says.
const WINDOW: usize = 4096;
const PERIOD: usize = 4;

fn smallthinker(file: &ModelFile, layer: usize) -> Result<LayerSpec> {
    let keys = file.keys;
    let has_windows = keys
        .tokens("attention.sliding_window")?
        .is_some_and(|len| len > 0);
    let window = windows::after_full_layer(file, layer, PERIOD)?.map(|_| WINDOW);
    // A model with windows has no RoPE at the start of each period, unless one period is all that it has.
    let has_rope = !has_windows || !layer.is_multiple_of(PERIOD) || file.layers == PERIOD;
    let attention = windows::with_stored_rope(file, layer, window)?.with_rope_only_if(has_rope);

    let router = RouterSpec {
        gating: plain::stored_gating(file)?.with_context(|| keys.missing("expert_gating_func"))?,
        ..plain::router(file)?
    };
    let ffn = FeedForwardSpec {
        dense: None,
        experts: Some(ExpertsSpec {
            router_input: RouterInput::LayerStart,
            ..plain::experts(file, layer, router)
        }),
    };
    Ok(plain::block(
        file,
        attention,
        ffn.with_activation(Activation::Relu),
    ))
}
