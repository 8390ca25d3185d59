//! Sliding-window attention: which layers have a window, and which RoPE they use.

use anyhow::{Result, ensure};

use super::rope::RopeKeys;
use super::{ModelFile, plain};
use crate::model::spec::{AttentionSpec, RopeSpec};

const PATTERN: &str = "attention.sliding_window_pattern";

/// Gives a layer's window. Unless keys say otherwise, all layers but every `period`th have one.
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

/// Gives a layer's window, where each period starts with its layer that has none.
pub fn after_full_layer(file: &ModelFile, layer: usize, period: usize) -> Result<Option<usize>> {
    let keys = file.keys;
    let is_windowed = match keys.flag_in_layer(PATTERN, layer)? {
        Some(is_windowed) => is_windowed,
        None => layer.checked_rem(keys.count(PATTERN)?.unwrap_or(period)) != Some(0),
    };
    let len = keys.tokens("attention.sliding_window")?;
    Ok(len.filter(|&len| is_windowed && len > 0))
}

/// Gives a layer's window, where the file must have a flag for each layer.
pub fn listed(file: &ModelFile, layer: usize) -> Result<Option<usize>> {
    ensure!(
        file.keys.flag_in_layer(PATTERN, layer)?.is_some(),
        "key {} must have a flag for each layer",
        file.keys.full(PATTERN)
    );
    before_full_layer(file, layer, 1, 0)
}

/// Describes RoPE in a layer with a window, which has a base and a stretch of its own.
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

/// Describes attention whose layers with a window have the same sizes as the others.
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

/// Describes attention whose windows have the file's own RoPE, unless a key gives them another base.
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

/// Describes attention in which only the layers without a window stretch their RoPE.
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
            // llama.cpp reads these keys for every architecture, so a file with other values cannot be meant for us.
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
