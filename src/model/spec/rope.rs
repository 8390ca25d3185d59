//! Descriptions of rotary positions.

#[derive(Clone, Debug)]
pub struct RopeSpec {
    /// This many channels at the start of a head turn.
    pub rotary_dim: usize,
    pub rope_type: RopeType,
    pub base: f64,
    pub factors: RopeFactors,
    /// The context is this many times as long as in training.
    pub scaling_factor: f64,
    pub yarn: Yarn,
    /// The rotated channels are multiplied by this.
    pub magnitude: f64,
    pub sections: Option<Sections>,
}

/// Which two channels turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeType {
    Normal,
    /// They lie half of the rotated length apart, as in GPT-NeoX.
    Neox,
}

/// The tensor by which each pair's frequency is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeFactors {
    None,
    /// The file must have `rope_freqs`.
    Required,
    /// It is the start of `rope_freqs`, which has `len` values, if the file has that.
    PaddedIfPresent {
        len: usize,
    },
    /// It is `rope_freqs` if the file has that, or else its long or its short factors, if it has those.
    IfPresent {
        is_long: bool,
    },
}

/// YaRN leaves pairs that turn more than `beta_fast` times in the original context as they are, stretches
/// those that turn less than `beta_slow` times, and blends the ones between.
#[derive(Clone, Copy, Debug)]
pub struct Yarn {
    /// This is 1 for YaRN, and 0 for stretching all pairs alike.
    pub extrapolation: f64,
    pub original_context: usize,
    pub beta_fast: f64,
    pub beta_slow: f64,
}

/// Models for images divide the pairs among four axes: time, height, width and a spare one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sections {
    pub pairs: [usize; 4],
    /// Whether the first three axes take pairs in turn, and not in runs.
    pub is_interleaved: bool,
}

/// Queries are multiplied by 1 + scale · ln(1 + ⌊position / period⌋).
#[derive(Clone, Copy, Debug)]
pub struct Temperature {
    pub scale: f32,
    pub period: usize,
}
