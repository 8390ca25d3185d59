//! RoPE settings that replace the model's own.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    None,
    Linear,
    Yarn,
}

/// As in llama.cpp, layers with a window keep the file's base and scale.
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
