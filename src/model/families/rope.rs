//! The RoPE keys of a file, and the user's overrides of them.

use anyhow::{Result, bail, ensure};

use super::ModelFile;
use super::file::MAX_SIZE;
use crate::gguf::Value;
use crate::model::spec::{RopeFactors, RopeSpec, RopeType, Sections, Yarn};

pub const DEFAULT_BASE: f32 = 10_000.0;

/// The RoPE settings of a whole model. A family may change them before it asks for a layer's [`RopeSpec`].
pub struct RopeKeys {
    pub base: f32,
    pub scaling_factor: f64,
    pub yarn: Yarn,
    /// The scale of the rotated channels, without the [`mscale`] that [`Self::spec`] adds for YaRN.
    pub magnitude: f64,
    /// The file's base, scaling factor and original context length, before any override.
    pub stored_base: f32,
    pub stored_scaling_factor: f64,
    pub stored_context: usize,
    attention_factor: f64,
}

/// YaRN's attention scale, which keeps attention sharp in an extended context.
pub fn mscale(scaling_factor: f64, multiplier: f64) -> f64 {
    1.0 + 0.1 * multiplier * scaling_factor.ln()
}

impl RopeKeys {
    pub fn read(file: &ModelFile) -> Result<Self> {
        Self::read_with(file, file.options.rope)
    }

    /// Reads with these `overrides` in place of the user's, for a family whose keys supply some of them.
    pub fn read_with(file: &ModelFile, overrides: RopeOverrides) -> Result<Self> {
        let keys = file.keys;
        let stored_scaling = match keys.text("rope.scaling.type")? {
            None | Some("linear" | "longrope") => Scaling::Linear,
            Some("none") => Scaling::None,
            Some("yarn") => Scaling::Yarn,
            Some(other) => bail!("RoPE scaling {other:?} is not supported"),
        };
        let scaling = overrides.scaling.unwrap_or(stored_scaling);

        let stored_scaling_factor = keys
            .nonzero("rope.scaling.factor")?
            .or(keys.nonzero("rope.scale_linear")?);
        let stored_scaling_factor = f64::from(stored_scaling_factor.unwrap_or(1.0));
        keys.check(
            "rope.scaling.factor",
            stored_scaling_factor > 0.0,
            "is negative",
        )?;
        let scaling_factor = match overrides.frequency_scale {
            _ if scaling == Scaling::None => 1.0,
            Some(scale) => 1.0 / f64::from(scale),
            None => stored_scaling_factor,
        };

        let original = keys
            .tokens("rope.scaling.original_context_length")?
            .filter(|&tokens| tokens > 0);
        let stored_context = original
            .or(keys.tokens("context_length")?)
            .unwrap_or(file.options.context)
            .max(1);
        let stored_base = keys.nonzero("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
        let attention_factor = f64::from(keys.number("rope.scaling.attn_factor")?.unwrap_or(1.0));
        let mut rope = Self {
            base: overrides.base.unwrap_or(stored_base),
            scaling_factor,
            yarn: Yarn {
                extrapolation: overrides
                    .extrapolation
                    .map_or(f64::from(scaling == Scaling::Yarn), f64::from),
                original_context: overrides.original_context.unwrap_or(stored_context),
                beta_fast: overrides.beta_fast.unwrap_or(32.0).into(),
                beta_slow: overrides.beta_slow.unwrap_or(1.0).into(),
            },
            magnitude: f64::from(overrides.magnitude.unwrap_or(1.0)) * attention_factor,
            stored_base,
            stored_scaling_factor,
            stored_context,
            attention_factor,
        };
        rope.set_mscale(mscale(scaling_factor.max(1.0), 1.0));
        Ok(rope)
    }

    /// Removes all context extension.
    pub fn unscaled(mut self) -> Self {
        self.scaling_factor = 1.0;
        self.yarn.extrapolation = 0.0;
        self.magnitude = 1.0;
        self
    }

    pub fn is_yarn(&self) -> bool {
        self.yarn.extrapolation != 0.0
    }

    /// With YaRN, makes `factor` the total scale of the rotated channels, apart from the file's `attn_factor`.
    pub fn set_mscale(&mut self, factor: f64) {
        if self.is_yarn() {
            self.magnitude = factor / mscale(self.scaling_factor, 1.0) * self.attention_factor;
        }
    }

    /// With YaRN, sets the scale to mscale(1) / mscale(`multiplier`).
    pub fn divide_mscale(&mut self, multiplier: f64) {
        let scaling_factor = self.scaling_factor.max(1.0);
        self.set_mscale(mscale(scaling_factor, 1.0) / mscale(scaling_factor, multiplier));
    }

    /// Describes RoPE without frequency factors or M-RoPE sections.
    pub fn spec(&self, rotary_dim: usize, rope_type: RopeType) -> Result<RopeSpec> {
        ensure!(self.base > 0.0, "the RoPE base is negative");
        let mscale = if self.is_yarn() {
            mscale(self.scaling_factor, 1.0)
        } else {
            1.0
        };
        Ok(RopeSpec {
            rotary_dim,
            is_at_end: false,
            rope_type,
            base: self.base.into(),
            factors: RopeFactors::None,
            scaling_factor: self.scaling_factor,
            yarn: self.yarn,
            magnitude: self.magnitude * mscale,
            sections: None,
        })
    }

    /// Selects the file's frequency factors, and for LongRoPE the long or the short ones.
    pub fn factors_if_present(&self, file: &ModelFile) -> RopeFactors {
        // llama.cpp compares the size of its KV cache, which it pads to a multiple of 256.
        let is_long = file.options.context.next_multiple_of(256) > self.stored_context;
        RopeFactors::IfPresent { is_long }
    }
}

/// Reads the sections of interleaved M-RoPE, as in Qwen3-VL.
pub fn interleaved_sections(file: &ModelFile) -> Option<Sections> {
    let pairs = section_lens(file);
    (pairs != [0; 4]).then_some(Sections {
        pairs,
        is_interleaved: true,
    })
}

/// Reads the sections of contiguous M-RoPE, as in Qwen2-VL.
pub fn contiguous_sections(file: &ModelFile) -> Option<Sections> {
    let pairs = section_lens(file);
    (pairs[0] > 0 && pairs[1] > 0).then_some(Sections {
        pairs,
        is_interleaved: false,
    })
}

/// Files may list fewer than four axes.
fn section_lens(file: &ModelFile) -> [usize; 4] {
    std::array::from_fn(|axis| {
        let stored = file
            .keys
            .element("rope.dimension_sections", axis, Value::as_usize);
        stored.ok().flatten().unwrap_or(0).min(MAX_SIZE)
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    None,
    Linear,
    Yarn,
}

/// The values of the `--rope-*` and `--yarn-*` flags. As in llama.cpp, sliding-window layers keep the file's base and
/// scale.
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeOverrides {
    pub scaling: Option<Scaling>,
    pub base: Option<f32>,
    pub frequency_scale: Option<f32>,
    pub original_context: Option<usize>,
    pub extrapolation: Option<f32>,
    pub magnitude: Option<f32>,
    pub beta_fast: Option<f32>,
    pub beta_slow: Option<f32>,
}

impl RopeOverrides {
    /// Checkpoints hold this text, so it must never change.
    pub fn describe(&self) -> String {
        let scaling = self.scaling.map(|scaling| match scaling {
            Scaling::None => "none",
            Scaling::Linear => "linear",
            Scaling::Yarn => "yarn",
        });
        let words = [
            word(scaling),
            word(self.original_context),
            word(self.base),
            word(self.frequency_scale),
            word(self.extrapolation),
            word(self.magnitude),
            word(self.beta_fast),
            word(self.beta_slow),
        ];
        words.join(" ")
    }
}

fn word(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}
