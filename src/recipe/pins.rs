//! What the user allows each tensor to be: a palette for all, and pins for some.

use anyhow::{Context, Result, anyhow, ensure};
use regex::Regex;

use super::palette::{Palette, Quantizer};
use super::subject::Subject;
use super::ties::Ties;

pub struct TypePolicy {
    pub palette: Palette,
    /// The first that matches a tensor gives it its types, in place of the palette.
    pub pins: Vec<Pin>,
    pub ties: Ties,
}

/// The types of the tensors in whose names a pattern is found.
pub struct Pin {
    /// This is the pin as it was typed.
    text: String,
    pattern: Regex,
    palette: Palette,
}

impl Pin {
    /// Reads `REGEX=TYPE[,TYPE...]`.
    pub fn parse(text: &str, quantizer: Quantizer) -> Result<Self> {
        let parse = || {
            let (pattern, types) = text
                .rsplit_once('=')
                .context("expected REGEX=TYPE, such as attn_v=q6_K,q8_0")?;
            // The crate's message draws the pattern over several lines, and ends with the cause.
            let pattern = Regex::new(pattern).map_err(|error| {
                let message = error.to_string();
                let cause = message.lines().last().unwrap_or_default();
                anyhow!("invalid regex: {}", cause.trim_start_matches("error: "))
            })?;
            anyhow::Ok(Self {
                text: text.to_owned(),
                pattern,
                palette: Palette::of(quantizer, &Vec::from_iter(types.split(',')))?,
            })
        };
        parse().with_context(|| format!("cannot use --pin {text}"))
    }

    /// Fails unless the tensor can take one of the pin's own types. A fallback would defeat the pin.
    fn check_suits(&self, tensor: &Subject) -> Result<()> {
        let types = tensor.types(&self.palette);
        let lack = if tensor.has_entry {
            ""
        } else {
            " and no imatrix entry"
        };
        ensure!(
            types.iter().any(|&(ty, _)| self.palette.contains(ty)),
            "no type of --pin {} suits {}, which has rows of {}{lack}; add one that does, such as {}",
            self.text,
            tensor.name,
            tensor.shape[0],
            types[0].0
        );
        Ok(())
    }
}

impl TypePolicy {
    /// Has no pins, and ties each FFN's gate and up.
    pub fn new(palette: Palette) -> Self {
        Self {
            palette,
            pins: vec![],
            ties: Ties::GateUp,
        }
    }

    pub fn palette_for(&self, name: &str) -> &Palette {
        match self.pin_of(name) {
            Some(index) => &self.pins[index].palette,
            None => &self.palette,
        }
    }

    /// Fails if a pin has no effect, or cannot be kept.
    pub(super) fn check_pins(&self, tensors: &[Subject]) -> Result<()> {
        let mut is_used = vec![false; self.pins.len()];
        for tensor in tensors {
            if self
                .palette
                .quantizer()
                .chooses_for(tensor.name, tensor.shape)
                && let Some(index) = self.pin_of(tensor.name)
            {
                is_used[index] = true;
                self.pins[index].check_suits(tensor)?;
            }
        }
        for (pin, is_used) in self.pins.iter().zip(is_used) {
            ensure!(
                is_used,
                "--pin {} matches no tensor that is quantized and that no earlier pin has",
                pin.text
            );
        }
        Ok(())
    }

    fn pin_of(&self, name: &str) -> Option<usize> {
        self.pins.iter().position(|pin| pin.pattern.is_match(name))
    }
}
