//! Which types the user allows: a palette for all tensors, pins for some, and ties between them.

use anyhow::{Context, Result, anyhow, ensure};
use regex::Regex;

use super::costs::TensorCosts;
use super::{Palette, Quantizer};
use crate::gguf::split_name;
use crate::stats::TensorSummary;

pub struct TypePolicy {
    pub palette: Palette,
    /// The first pin that matches a tensor replaces the palette for it.
    pub pins: Vec<Pin>,
    pub ties: Ties,
    /// The types, pins and ties as they were typed.
    pub text: String,
    /// Bytes of the keys that the file gets beyond those of `llama-quantize`.
    pub further_header_bytes: u64,
}

/// The types for the tensors whose names match a regex.
pub struct Pin {
    /// The pin as it was typed.
    text: String,
    pattern: Regex,
    palette: Palette,
}

impl Pin {
    /// Reads `REGEX=TYPE[,TYPE...]`.
    fn parse(text: &str, quantizer: Quantizer) -> Result<Self> {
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
    fn check_suits(&self, tensor: &TensorCosts) -> Result<()> {
        let types = tensor.types(&self.palette);
        let TensorSummary { name, shape, .. } = tensor.summary;
        let lack = match tensor.summary.has_entry {
            true => "",
            false => " and no imatrix entry",
        };
        ensure!(
            types.iter().any(|&(ty, _)| self.palette.contains(ty)),
            "no type of --pin {} suits {name}, which has rows of {}{lack}; add one that does, such as {}",
            self.text,
            shape[0],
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
            text: String::new(),
            further_header_bytes: 0,
        }
    }

    pub(super) fn palette_for(&self, name: &str) -> &Palette {
        match self.pin_of(name) {
            Some(index) => &self.pins[index].palette,
            None => &self.palette,
        }
    }

    /// Builds a policy from the values of `--types` and `--pin`. No `types` means the standard ones.
    pub fn parse(
        quantizer: Quantizer,
        types: &[String],
        pins: &[String],
        ties: Ties,
    ) -> Result<Self> {
        let palette = match types {
            [] => Palette::standard(quantizer),
            _ => Palette::of(quantizer, types)?,
        };
        let text = format!("{types:?} {pins:?} {ties:?}");
        let pins = pins.iter().map(|pin| Pin::parse(pin, quantizer));
        Ok(Self {
            palette,
            pins: pins.collect::<Result<_>>()?,
            ties,
            text,
            further_header_bytes: 0,
        })
    }

    /// Fails if a pin matches nothing, or has no type that suits a tensor.
    pub(super) fn check_pins(&self, architecture: &str, tensors: &[TensorCosts]) -> Result<()> {
        let mut is_used = vec![false; self.pins.len()];
        for tensor in tensors {
            if self
                .palette
                .quantizer
                .converts(architecture, tensor.summary)
                && let Some(index) = self.pin_of(&tensor.summary.name)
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

/// Which tensors share a type. A runtime can fuse their products only if they do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ties {
    /// Each tensor gets its own type.
    None,
    /// Each FFN's gate and up matrices, which llama.cpp and ik_llama.cpp fuse.
    GateUp,
    /// Also queries, keys and values, which ik_llama.cpp fuses with `-mqkv`.
    All,
}

impl Ties {
    /// Returns a key that the tensors of one tie share, or `None` for a tensor that stands alone.
    pub(super) fn key(self, name: &str) -> Option<(usize, &'static str)> {
        let (layer, kind) = split_name(name);
        let group = match kind {
            _ if self == Self::None => return None,
            "ffn_gate" | "ffn_up" => "dense",
            "ffn_gate_exps" | "ffn_up_exps" => "experts",
            "ffn_gate_shexp" | "ffn_up_shexp" => "shared expert",
            "attn_q" | "attn_k" | "attn_v" if self == Self::All => "attention",
            _ => return None,
        };
        Some((layer?, group))
    }
}
