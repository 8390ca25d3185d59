//! What a user is told about a recipe: its types, its size, its caveats and the command that
//! applies it.

use std::collections::BTreeMap;

use super::schema::Report;
use crate::gguf::split_name;
use crate::recipe::{QuantizeCommand, Recipe, TypePolicy, model_stem, nearest_label, rules};
use crate::stats::Ranking;
use crate::units::format_bytes;

/// A recipe, together with what it was planned from.
pub struct RecipeSummary<'a> {
    pub report: &'a Report,
    pub by: Ranking,
    pub policy: &'a TypePolicy,
    /// The file size that was asked for, in bytes.
    pub limit: u64,
    pub recipe: Recipe<'a>,
    pub bits_per_weight: f64,
}

#[derive(Default)]
struct TypeTotal {
    tensors: usize,
    bytes: u64,
    has_fallback: bool,
}

impl RecipeSummary<'_> {
    pub fn rules(&self) -> String {
        let choices = [&self.recipe.choices[..], &self.recipe.kept].concat();
        rules(&choices, self.policy.palette.quantizer())
    }

    /// Says all about a recipe whose rules go to stdout.
    pub fn lines(&self) -> Vec<String> {
        let bytes = self.recipe.file_bytes;
        let mut lines = self.type_table();
        lines.push(format!(
            "size: {} (at most {bytes} bytes), {:.3} bits per weight",
            format_bytes(bytes),
            self.bits_per_weight
        ));
        if let Some(experts) = self.expert_bytes() {
            let [experts, rest] = [experts, bytes - experts].map(format_bytes);
            lines.push(format!("routed experts: {experts}; the rest: {rest}"));
        }
        if let Some(divergence) = self.divergence() {
            lines.push(format!("predicted KL divergence: {divergence:.5}"));
        }
        lines.extend(self.caveats());
        lines.push("With the rules saved as recipe.txt, run:".to_owned());
        let output = format!("{}-recipe.gguf", model_stem(&self.report.model.file));
        lines.push(self.command("recipe.txt", &output));
        lines
    }

    /// Only sensitivities predict one.
    pub(super) fn divergence(&self) -> Option<f64> {
        match self.by {
            Ranking::Sensitivity => Some(self.recipe.cost),
            _ => None,
        }
    }

    /// Gives the size of the routed experts' weights, if there are any. People keep those on the CPU.
    pub(super) fn expert_bytes(&self) -> Option<u64> {
        let choices = self.recipe.choices.iter();
        let experts = choices.filter(|choice| split_name(choice.name).1.ends_with("_exps"));
        experts
            .map(|choice| choice.bytes)
            .reduce(|sum, bytes| sum + bytes)
    }

    pub(super) fn label(&self) -> &'static str {
        nearest_label(&self.recipe.choices, self.bits_per_weight)
    }

    /// Gives the notes and warnings.
    pub fn caveats(&self) -> Vec<String> {
        let bytes = self.recipe.file_bytes;
        let mut lines = Vec::from_iter(self.rounding_note());
        if let Some(warning) = self.report.incompleteness() {
            lines.push(format!("warning: {warning}"));
        }
        if bytes < self.limit - self.limit / 100 {
            lines.push(format!(
                "warning: the file is {:.1}% smaller than asked, because these types allow no size nearer to {} that is any better",
                100.0 * (self.limit - bytes) as f64 / self.limit as f64,
                format_bytes(self.limit)
            ));
        }
        if self.requantizes() {
            lines.push(
                "warning: the calibrated file is quantized, and is taken to be the original; if it is a Q8_0 copy, \
                 use the original below"
                    .to_owned(),
            );
        }
        lines
    }

    pub fn command(&self, rules_file: &str, output: &str) -> String {
        let imatrix = match self.report.calibration.imatrix.as_str() {
            // Shards each name their own imatrix, and the merged one's name is not known here.
            "" => "imatrix.dat",
            name => name,
        };
        let command = QuantizeCommand {
            quantizer: self.policy.palette.quantizer(),
            imatrix,
            rules_file,
            model: &self.report.model.file,
            output,
            requantizes: self.requantizes(),
            label: self.label(),
        };
        command.to_string()
    }

    fn requantizes(&self) -> bool {
        self.recipe.choices.iter().any(|choice| choice.requantized)
    }

    fn type_table(&self) -> Vec<String> {
        let mut totals = BTreeMap::<&str, TypeTotal>::new();
        for choice in &self.recipe.choices {
            let total = totals.entry(choice.ty.name()).or_default();
            total.tensors += 1;
            total.bytes += choice.bytes;
            total.has_fallback |= !self.policy.palette_for(choice.name).contains(choice.ty);
        }
        let mut lines = vec![format!("{:<8} {:>7} {:>11}", "type", "tensors", "size")];
        for (name, total) in totals {
            let remark = match total.has_fallback {
                true => "  fallback: no allowed type suits these",
                false => "",
            };
            let size = format_bytes(total.bytes);
            lines.push(format!("{name:<8} {:7} {size:>11}{remark}", total.tensors));
        }
        lines
    }

    /// Explains why the recipe's weights alone may be worse than a stock mix's.
    fn rounding_note(&self) -> Option<String> {
        let probes = &self.report.probes;
        let [short_blocks, long_blocks] = probes.iter().find_map(|probe| probe.input_rounding)?;
        let matters = long_blocks - short_blocks > self.divergence()? / 4.0;
        if !matters {
            return None;
        }
        Some(format!(
            "note: on a CPU, llama.cpp's rounding of the output matrix's input adds up to {long_blocks:.3} to this \
             model's divergence. The recipe counts half of that, and with --weights-only none. `evaluate` \
             measures it as part of the figure with 8-bit activations."
        ))
    }
}
