//! Sliding-window attention: which layers have a window, and which RoPE they use.

use anyhow::{Result, ensure};

use super::rope::RopeKeys;
use super::{ModelFile, plain};
use crate::model::spec::{AttentionSpec, RopeSpec};

const PATTERN: &str = "attention.sliding_window_pattern";

/// Gives a layer's window in tokens. Unless keys say otherwise, the last layer of each `period` has full attention.
pub fn before_full_layer(
    file: &ModelFile,
    layer: usize,
    period: usize,
    default_len: usize,
) -> Result<Option<usize>> {
    let keys = file.keys;
    let is_windowed = match keys.flag_in_layer(PATTERN, layer)? {
        Some(is_windowed) => is_windowed,
        None => !(layer + 1).is_multiple_of(keys.count(PATTERN)?.unwrap_or(period)),
    };
    let len = keys
        .tokens("attention.sliding_window")?
        .unwrap_or(default_len);
    Ok((is_windowed && len > 0).then_some(len))
}

/// Gives a layer's window in tokens. Unless keys say otherwise, the first layer of each `period` has full attention.
pub fn after_full_layer(file: &ModelFile, layer: usize, period: usize) -> Result<Option<usize>> {
    let keys = file.keys;
    let is_windowed = match keys.flag_in_layer(PATTERN, layer)? {
        Some(is_windowed) => is_windowed,
        None => layer.checked_rem(keys.count(PATTERN)?.unwrap_or(period)) != Some(0),
    };
    let len = keys.tokens("attention.sliding_window")?;
    Ok(len.filter(|&len| is_windowed && len > 0))
}

/// Gives a layer's window in tokens, from a pattern that must list every layer.
pub fn listed(file: &ModelFile, layer: usize) -> Result<Option<usize>> {
    ensure!(
        file.keys.flag_in_layer(PATTERN, layer)?.is_some(),
        "key {} must have a flag for each layer",
        file.keys.full(PATTERN)
    );
    before_full_layer(file, layer, 1, 0)
}

/// Describes the RoPE of a sliding-window layer, which has its own base and scaling factor.
pub fn rope(
    file: &ModelFile,
    default_base: f32,
    scaling_factor: f64,
    head_dim: usize,
) -> Result<RopeSpec> {
    let mut keys = RopeKeys::read(file)?;
    keys.base = file
        .keys
        .nonzero("rope.freq_base_swa")?
        .unwrap_or(default_base);
    keys.scaling_factor = scaling_factor;
    plain::rope(file, &keys, head_dim)
}

/// Counts the channels that RoPE rotates in a sliding-window layer.
pub fn rotary_dim(file: &ModelFile, head_dim: usize) -> Result<usize> {
    let own = file.keys.count("rope.dimension_count_swa")?;
    Ok(own
        .or(file.keys.count("rope.dimension_count")?)
        .unwrap_or(head_dim))
}

/// Describes attention with `window`. If there is one, RoPE has this scaling factor and by default this base.
pub fn attention(
    file: &ModelFile,
    layer: usize,
    window: Option<usize>,
    default_base: f32,
    scaling_factor: f64,
) -> Result<AttentionSpec> {
    if window.is_none() {
        return plain::attention(file, layer);
    }
    let mut attention = plain::attention_without_positions(file, layer)?;
    let rope = rope(file, default_base, scaling_factor, attention.head_dim)?;
    attention.rope = Some(rope);
    attention.with_window(file, window)
}

/// Describes attention whose sliding-window layers ignore the RoPE flags. A key may give them another base.
pub fn with_stored_rope(
    file: &ModelFile,
    layer: usize,
    window: Option<usize>,
) -> Result<AttentionSpec> {
    let rope = RopeKeys::read(file)?;
    attention(
        file,
        layer,
        window,
        rope.stored_base,
        rope.stored_scaling_factor,
    )
}

/// Describes attention whose sliding-window layers have no RoPE scaling.
pub fn with_unscaled_rope(
    file: &ModelFile,
    layer: usize,
    window: Option<usize>,
) -> Result<AttentionSpec> {
    let mut attention = plain::attention(file, layer)?;
    if window.is_some() {
        let rope = RopeKeys::read(file)?.unscaled();
        attention.rope = Some(plain::rope(file, &rope, attention.head_dim)?);
    }
    attention.with_window(file, window)
}

impl AttentionSpec {
    /// Sets the window, and leaves the sizes and RoPE as they are.
    pub(super) fn with_window(mut self, file: &ModelFile, window: Option<usize>) -> Result<Self> {
        self.window = window;
        if window.is_some() {
            // llama.cpp follows these keys in every architecture, so other values must be refused.
            file.keys
                .check_agrees("attention.key_length_swa", self.head_dim)?;
            if let Some(rope) = &self.rope {
                file.keys
                    .check_agrees("rope.dimension_count_swa", rope.rotary_dim)?;
            }
        }
        Ok(self)
    }
}
