//! Rotary positions, with linear scaling, YaRN and per-frequency factors.

use std::f64::consts::TAU;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::architectures::{Architecture, Extra, MixerKind, Positions, RopeFactors, Windows};
use super::binder::Binder;
use super::keys::Keys;
use crate::gguf::Value;
use crate::kernels::vectorized;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    None,
    Linear,
    Yarn,
}

/// Settings that replace the model's. As in llama.cpp, windowed layers keep the file's base and scale.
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
    /// Checkpoints hold this text.
    pub fn describe(&self) -> String {
        let Self {
            base,
            frequency_scale,
            extrapolation,
            magnitude,
            beta_fast,
            beta_slow,
            ..
        } = *self;
        let scaling = self
            .scaling
            .map(|scaling| ["none", "linear", "yarn"][scaling as usize].to_owned());
        let numbers = [
            base,
            frequency_scale,
            extrapolation,
            magnitude,
            beta_fast,
            beta_slow,
        ];
        let values = [
            scaling,
            self.original_context.map(|tokens| tokens.to_string()),
        ]
        .into_iter();
        let values = values.chain(numbers.map(|number| number.map(|number| number.to_string())));
        values
            .map(|value| value.unwrap_or("-".into()))
            .collect::<Vec<_>>()
            .join(" ")
    }
}

/// Cosines and sines for each position and pair.
pub struct Rope {
    adjacent: bool,
    frequencies: Vec<f64>,
    magnitude: f64,
    table: Vec<f32>,
}

/// The model's scaling, and the tables made so far, which most layers share.
pub struct RopeTables {
    positions: usize,
    overrides: RopeOverrides,
    /// The factor by which the context is stretched, in the file and after overrides.
    stored_stretch: f64,
    stretch: f64,
    extrapolation: f64,
    /// Without the factor that YaRN's ramp adds.
    magnitude: f64,
    log_multiplier: f64,
    stored_context: usize,
    betas: [f64; 2],
    tables: Vec<Arc<Rope>>,
}

fn yarn_growth(stretch: f64, multiplier: f64) -> f64 {
    1.0 + 0.1 * multiplier * stretch.ln()
}

impl RopeTables {
    pub fn new(
        keys: Keys,
        architecture: &Architecture,
        positions: usize,
        overrides: RopeOverrides,
    ) -> Result<Self> {
        let (is_latent, yarn_keys) = (
            architecture.mixer == MixerKind::Latent,
            architecture.has(Extra::YarnKeys),
        );
        let stored_scaling = match keys.text("rope.scaling.type")? {
            None | Some("linear" | "longrope") => Scaling::Linear,
            Some("none") => Scaling::None,
            Some("yarn") => Scaling::Yarn,
            Some(other) => bail!("RoPE scaling {other:?} is not supported"),
        };
        let scaling = overrides.scaling.unwrap_or(stored_scaling);
        let stored_stretch = keys
            .nonzero("rope.scaling.factor")?
            .or(keys.nonzero("rope.scale_linear")?);
        let stored_stretch = f64::from(stored_stretch.unwrap_or(1.0));
        ensure!(
            stored_stretch > 0.0,
            "key {} is negative",
            keys.full("rope.scaling.factor")
        );
        let stretch = overrides
            .frequency_scale
            .map_or(stored_stretch, |scale| 1.0 / f64::from(scale));
        let stretch = if scaling == Scaling::None {
            1.0
        } else {
            stretch
        };
        let extrapolation = overrides
            .extrapolation
            .map_or(f64::from(scaling == Scaling::Yarn), f64::from);

        let number = |key: &str, read: bool| anyhow::Ok(keys.number(key)?.filter(|_| read));
        let log_multiplier = number("rope.scaling.yarn_log_multiplier", yarn_keys || is_latent)?;
        let log_multiplier = f64::from(log_multiplier.unwrap_or(0.0));
        let growth = |multiplier| yarn_growth(stretch.max(1.0), multiplier);
        let magnitude = match (extrapolation != 0.0, is_latent && log_multiplier != 0.0) {
            (false, _) => f64::from(overrides.magnitude.unwrap_or(1.0)),
            (true, true) => 1.0 / yarn_growth(stretch, 1.0),
            (true, false) => growth(1.0) / growth(log_multiplier) / yarn_growth(stretch, 1.0),
        };
        let stored_context = keys
            .tokens("rope.scaling.original_context_length")?
            .filter(|&tokens| tokens > 0);
        let beta_fast = overrides
            .beta_fast
            .or(number("rope.scaling.yarn_beta_fast", yarn_keys)?);
        let beta_slow = overrides
            .beta_slow
            .or(number("rope.scaling.yarn_beta_slow", yarn_keys)?);
        Ok(Self {
            positions,
            overrides,
            stored_stretch,
            stretch,
            extrapolation,
            magnitude: magnitude
                * f64::from(keys.number("rope.scaling.attn_factor")?.unwrap_or(1.0)),
            log_multiplier,
            stored_context: stored_context
                .or(keys.tokens("context_length")?)
                .unwrap_or(positions)
                .max(1),
            betas: [beta_fast.unwrap_or(32.0), beta_slow.unwrap_or(1.0)].map(f64::from),
            tables: vec![],
        })
    }

    /// deepseek2 moves YaRN's magnitude into the scores, so that it reaches the unrotated channels too.
    pub fn latent_score_factor(&self) -> f32 {
        let growth =
            yarn_growth(self.stretch, 1.0) * yarn_growth(self.stretch, 10.0 * self.log_multiplier);
        (self.magnitude * growth).powi(2) as f32
    }

    fn table(&mut self, adjacent: bool, frequencies: Vec<f64>, magnitude: f64) -> Arc<Rope> {
        let same =
            |rope: &&Arc<Rope>| rope.frequencies == frequencies && rope.magnitude == magnitude;
        if let Some(rope) = self.tables.iter().find(same) {
            return Arc::clone(rope);
        }
        let mut table = Vec::with_capacity(2 * self.positions * frequencies.len());
        for position in 0..self.positions {
            for function in [f64::cos, f64::sin] {
                table.extend(
                    frequencies
                        .iter()
                        .map(|turn| (magnitude * function(position as f64 * turn)) as f32),
                );
            }
        }
        let rope = Arc::new(Rope {
            adjacent,
            frequencies,
            magnitude,
            table,
        });
        self.tables.push(Arc::clone(&rope));
        rope
    }
}

impl Rope {
    /// For the first `len` channels of a head.
    pub fn bind(binder: &mut Binder, len: usize, windowed: bool) -> Result<Arc<Self>> {
        let (keys, architecture) = (binder.keys, binder.architecture);
        ensure!(
            len.is_multiple_of(2),
            "RoPE needs an even number of channels, not {len}"
        );
        let factors = binder.globally(|binder| bind_factors(binder, len / 2, windowed))?;
        let tables = &mut binder.ropes;
        let stored_base = keys.nonzero("rope.freq_base")?.unwrap_or(10_000.0);
        let (base, stretch) = match architecture.windows {
            Windows::Periodic { plain_rope, .. } if windowed => {
                let (base, stretch) = if plain_rope {
                    (10_000.0, 1.0)
                } else {
                    (stored_base, tables.stored_stretch)
                };
                (keys.nonzero("rope.freq_base_swa")?.unwrap_or(base), stretch)
            }
            _ => (tables.overrides.base.unwrap_or(stored_base), tables.stretch),
        };
        ensure!(base > 0.0, "the RoPE base is negative");

        let (base, context) = (
            f64::from(base),
            tables
                .overrides
                .original_context
                .unwrap_or(tables.stored_context),
        );
        let pair_with_turns =
            |turns: f64| len as f64 * (context as f64 / (TAU * turns)).ln() / (2.0 * base.ln());
        let low = pair_with_turns(tables.betas[0]).floor().max(0.0);
        let high = pair_with_turns(tables.betas[1])
            .ceil()
            .min(len as f64 - 1.0);
        let turning = turning_pairs(keys, architecture.extras, len / 2)?;
        let frequencies = (0..len / 2).map(|pair| {
            let kept = tables.extrapolation
                * (1.0 - ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0));
            let factor = factors
                .as_ref()
                .map_or(1.0, |factors| f64::from(factors[pair]));
            let frequency = base.powf(-2.0 * pair as f64 / len as f64) / factor
                * (kept + (1.0 - kept) / stretch);
            if turning[pair] { frequency } else { 0.0 }
        });
        let frequencies = frequencies.collect();
        let growth = if tables.extrapolation == 0.0 {
            1.0
        } else {
            yarn_growth(stretch, 1.0)
        };
        Ok(tables.table(
            architecture.positions == Positions::Adjacent,
            frequencies,
            tables.magnitude * growth,
        ))
    }

    pub fn apply(&self, head: &mut [f32], position: usize) {
        let pairs = self.frequencies.len();
        let (cosines, sines) = self.table[2 * pairs * position..][..2 * pairs].split_at(pairs);
        let angles = cosines.iter().zip(sines);
        vectorized(
            #[inline(always)]
            || {
                if self.adjacent {
                    for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                    }
                } else {
                    let (first, second) = head.split_at_mut(pairs);
                    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
                    }
                }
            },
        );
    }
}

fn bind_factors(binder: &mut Binder, pairs: usize, windowed: bool) -> Result<Option<Vec<f32>>> {
    match binder.architecture.rope_factors {
        RopeFactors::FullLayers if !windowed => binder.vector("rope_freqs.weight", pairs).map(Some),
        RopeFactors::IfPresent => {
            let long = binder.optional_vector("rope_factors_long.weight", pairs)?;
            let short = binder.optional_vector("rope_factors_short.weight", pairs)?;
            // llama.cpp decides by the size of its cache, which it rounds up.
            let is_long =
                binder.ropes.positions.next_multiple_of(256) > binder.ropes.stored_context;
            Ok(binder
                .optional_vector("rope_freqs.weight", pairs)?
                .or(if is_long { long } else { short }))
        }
        _ => Ok(None),
    }
}

/// Text has the position 0 on the fourth of the axes that models for images divide the pairs among.
fn turning_pairs(keys: Keys, extras: &[Extra], pairs: usize) -> Result<Vec<bool>> {
    let mut sections = [0; 4];
    for (axis, section) in sections.iter_mut().enumerate() {
        let stored = keys.in_layer("rope.dimension_sections", axis, Value::as_usize);
        *section = stored.ok().flatten().unwrap_or(0).min(1 << 20);
    }
    let total: usize = sections.iter().sum();
    let turns = |pair: usize| {
        if extras.contains(&Extra::Sections { interleaved: true }) && total > 0 {
            pair % total < 3 * sections[pair % total % 3]
        } else if extras.contains(&Extra::Sections { interleaved: false })
            && sections[0] > 0
            && sections[1] > 0
        {
            pair % total < total - sections[3]
        } else {
            true
        }
    };
    Ok((0..pairs).map(turns).collect())
}

/// Makes queries grow with their position.
#[derive(Clone, Copy)]
pub struct Temperature {
    scale: f32,
    period: usize,
}

impl Temperature {
    pub fn bind(binder: &Binder) -> Result<Self> {
        let scale = binder.keys.number("attention.temperature_scale")?;
        let period = binder.keys.tokens("attention.temperature_length")?;
        let period =
            period.filter(|&period| period > 0 && binder.architecture.mixer == MixerKind::Latent);
        Ok(Self {
            scale: scale
                .filter(|_| binder.architecture.has(Extra::Temperature))
                .unwrap_or(0.0),
            period: period.unwrap_or(binder.ropes.stored_context),
        })
    }

    pub fn factor(self, position: usize) -> f32 {
        if position < self.period {
            1.0
        } else {
            1.0 + self.scale * ((position / self.period) as f32).ln_1p()
        }
    }
}
