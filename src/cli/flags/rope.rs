//! Flags that replace the model's settings for rotary positions. `None` keeps the model's own.

use clap::{Args, ValueEnum};

use super::values::{Unsettable, unset_if_negative, unset_if_zero, unset_if_zero_tokens};
use crate::model::{RopeOverrides, Scaling};

#[derive(Args, Clone, Debug)]
pub struct RopeFlags {
    /// How frequencies are scaled [default: the model's]
    #[arg(long, value_name = "METHOD", hide_short_help = true)]
    rope_scaling: Option<RopeScaling>,
    /// Stretch the context by a factor of N; 0 keeps the model's
    #[arg(long, value_name = "N", default_value = "0", value_parser = unset_if_zero, hide_short_help = true)]
    #[arg(overrides_with = "rope_freq_scale")]
    rope_scale: Unsettable<f32>,
    /// Stretch the context by a factor of 1/N; 0 keeps the model's
    #[arg(long, value_name = "N", default_value = "0", value_parser = unset_if_zero, hide_short_help = true)]
    rope_freq_scale: Unsettable<f32>,
    /// The base frequency; 0 keeps the model's
    #[arg(long, value_name = "N", default_value = "0", value_parser = unset_if_zero, hide_short_help = true)]
    rope_freq_base: Unsettable<f32>,
    /// YaRN's original context length; 0 keeps the model's
    #[arg(long, value_name = "N", default_value = "0", value_parser = unset_if_zero_tokens)]
    #[arg(hide_short_help = true)]
    yarn_orig_ctx: Unsettable<usize>,
    /// YaRN's share of extrapolation; below 0 keeps the model's
    #[arg(long, value_name = "N", default_value = "-1", value_parser = unset_if_negative)]
    #[arg(hide_short_help = true)]
    yarn_ext_factor: Unsettable<f32>,
    /// YaRN's factor on the rotated values; below 0 keeps the model's
    #[arg(long, value_name = "N", default_value = "-1", value_parser = unset_if_negative)]
    #[arg(hide_short_help = true)]
    yarn_attn_factor: Unsettable<f32>,
    /// Turns above which YaRN leaves a frequency alone; below 0 keeps the model's
    #[arg(long, value_name = "N", default_value = "-1", value_parser = unset_if_negative)]
    #[arg(hide_short_help = true)]
    yarn_beta_fast: Unsettable<f32>,
    /// Turns below which YaRN scales a frequency fully; below 0 keeps the model's
    #[arg(long, value_name = "N", default_value = "-1", value_parser = unset_if_negative)]
    #[arg(hide_short_help = true)]
    yarn_beta_slow: Unsettable<f32>,
}

impl RopeFlags {
    pub fn overrides(&self) -> RopeOverrides {
        RopeOverrides {
            scaling: self.rope_scaling.map(|scaling| match scaling {
                RopeScaling::None => Scaling::None,
                RopeScaling::Linear => Scaling::Linear,
                RopeScaling::Yarn => Scaling::Yarn,
            }),
            base: self.rope_freq_base,
            frequency_scale: self.rope_freq_scale.or(self.rope_scale.map(f32::recip)),
            original_context: self.yarn_orig_ctx,
            extrapolation: self.yarn_ext_factor,
            magnitude: self.yarn_attn_factor,
            beta_fast: self.yarn_beta_fast,
            beta_slow: self.yarn_beta_slow,
        }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum RopeScaling {
    None,
    Linear,
    Yarn,
}
