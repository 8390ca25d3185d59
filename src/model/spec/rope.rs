//! Descriptions of rotary position embeddings (RoPE).

use anyhow::{Result, ensure};

#[derive(Clone, Debug)]
pub struct RopeSpec {
    /// Rotated channels of a head.
    pub rotary_dim: usize,
    /// Whether those are the last of the head, and not the first.
    pub is_at_end: bool,
    pub rope_type: RopeType,
    pub base: f64,
    pub factors: RopeFactors,
    /// The ratio of the extended context length to the original one.
    pub scaling_factor: f64,
    pub yarn: Yarn,
    /// The scale of the rotated channels: llama.cpp's `attn_factor` times YaRN's mscale.
    pub magnitude: f64,
    pub sections: Option<Sections>,
}

impl RopeSpec {
    pub fn check_fits(&self, head_dim: usize) -> Result<()> {
        let len = self.rotary_dim;
        ensure!(
            len <= head_dim,
            "RoPE cannot turn {len} of a head's {head_dim} channels"
        );
        ensure!(
            len.is_multiple_of(2),
            "RoPE needs an even number of channels, not {len}"
        );
        Ok(())
    }
}

/// Which channels are rotated as a pair, by llama.cpp's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeType {
    /// Channels 2i and 2i + 1.
    Normal,
    /// Channels i and i + rotary_dim / 2, as in GPT-NeoX.
    Neox,
}

/// The tensor by which each pair's frequency is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeFactors {
    None,
    /// `rope_freqs`, which the file must have.
    Required,
    /// The start of `rope_freqs`, which has `len` values, if the file has it.
    PaddedIfPresent {
        len: usize,
    },
    /// `rope_freqs`, or else LongRoPE's long or short factors, if the file has any.
    IfPresent {
        is_long: bool,
    },
}

/// YaRN keeps the frequencies with more than `beta_fast` rotations in the original context, interpolates those with
/// fewer than `beta_slow`, and blends the ones between.
#[derive(Clone, Copy, Debug)]
pub struct Yarn {
    /// llama.cpp's `ext_factor`: 1 for YaRN, and 0 for linear interpolation of all frequencies.
    pub extrapolation: f64,
    pub original_context: usize,
    pub beta_fast: f64,
    pub beta_slow: f64,
}

/// Multimodal RoPE (M-RoPE), which divides the pairs among four axes: time, height, width and a spare one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sections {
    pub pairs: [usize; 4],
    /// Whether the first three axes alternate pair by pair, instead of each having a contiguous range.
    pub is_interleaved: bool,
}

/// An attention temperature: queries are multiplied by 1 + scale · ln(1 + ⌊position / period⌋).
#[derive(Clone, Copy, Debug)]
pub struct Temperature {
    pub scale: f32,
    pub period: usize,
}
