//! Chooses a type for each tensor.

mod command;
mod costs;
mod errors;
mod fit;
mod knapsack;
mod machine;
mod mixes;
mod palette;
mod plan;
mod policy;
mod rules;
mod targets;

pub use self::command::{model_stem, shell_path};
pub use self::costs::OwnErrors;
pub use self::machine::{CACHE_TYPES, GPU, Host, Machine, Placement, RAM};
pub use self::mixes::Mix;
pub use self::palette::{Palette, Quantizer};
pub use self::plan::{Planner, uniform_recipe};
pub use self::policy::{Ties, TypePolicy};
pub use self::rules::cover_same_tensors;
pub use self::targets::{RecipeFile, SizeTarget};
use crate::gguf::is_routed_experts;
use crate::quant::GgmlType;
use crate::stats::Report;

pub struct Recipe<'a> {
    pub report: &'a Report,
    quantizer: Quantizer,
    /// One for each tensor that the quantizer converts.
    pub choices: Vec<TypeChoice<'a>>,
    /// Tensors that stay as they are, but need a rule that says so.
    kept: Vec<TypeChoice<'a>>,
    /// The file size that was asked for, in bytes. For a machine, and if nothing better can be had, it is the file's.
    pub limit: u64,
    /// Whether more was allowed than the best types take.
    pub is_largest: bool,
    /// Where its bytes go, if it is for a machine.
    pub placement: Option<Placement<'a>>,
    /// The stock mix whose size that is, if it was named.
    asked_mix: Option<Mix>,
    /// The most bytes that the file takes. Its header's two file names may be shorter than assumed.
    pub file_bytes: u64,
    pub bits_per_weight: f64,
    /// The predicted KL divergence in nats, if the recipe was planned from measured sensitivities.
    pub divergence: Option<f64>,
}

/// The type that a recipe gives to one tensor.
#[derive(Clone, Copy)]
pub struct TypeChoice<'a> {
    pub name: &'a str,
    pub ty: GgmlType,
    pub bytes: u64,
    /// Whether the calibrated file has it in another quantized type.
    is_requantized: bool,
    /// Whether `ty` stands in for allowed types, none of which suits the tensor.
    pub is_fallback: bool,
}

impl Recipe<'_> {
    pub fn rules(&self) -> String {
        rules::rules(&[&self.choices[..], &self.kept].concat(), self.quantizer)
    }

    /// Whether the file is over 1% smaller than was asked for.
    pub fn falls_short(&self) -> bool {
        self.file_bytes < self.limit - self.limit / 100
    }

    pub fn requantizes(&self) -> bool {
        self.choices.iter().any(|choice| choice.is_requantized)
    }

    /// Bytes of the routed experts, which people keep on the CPU, if there are any.
    pub fn expert_bytes(&self) -> Option<u64> {
        let experts = self.choices.iter().filter(|it| is_routed_experts(it.name));
        experts.map(|it| it.bytes).reduce(|sum, bytes| sum + bytes)
    }

    /// The KL divergence from rounding the output matrix's input in blocks of 256, if it is large
    /// enough to have shaped the recipe. The weights alone may then be worse than a stock mix's.
    pub fn notable_input_rounding(&self) -> Option<f64> {
        let [short, long] = self.report.probes.iter().find_map(|it| it.input_rounding)?;
        (long - short > self.divergence? / 4.0).then_some(long)
    }
}
