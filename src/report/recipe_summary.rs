//! What a user is told about a recipe: its types, its size, its caveats and the command that
//! applies it.

use std::collections::BTreeMap;

use super::schema::Report;
use crate::quant::GgmlType;
use crate::recipe::{Palette, Recipe, nearest_label, quantize_command};
use crate::stats::Ranking;
use crate::units::format_bytes;

/// A recipe, together with what it was planned from.
pub struct RecipeSummary<'a> {
    pub report: &'a Report,
    pub by: Ranking,
    pub palette: &'a Palette,
    /// The file size that was asked for, in bytes.
    pub limit: u64,
    pub recipe: &'a Recipe<'a>,
    pub bits_per_weight: f64,
}

#[derive(Default)]
struct TypeTotal {
    tensors: usize,
    bytes: u64,
}

impl RecipeSummary<'_> {
    pub fn lines(&self) -> Vec<String> {
        let bytes = self.recipe.file_bytes;
        let mut lines = self.type_table();
        lines.push(format!(
            "size: {} (at most {bytes} bytes), {:.3} bits per weight",
            format_bytes(bytes),
            self.bits_per_weight
        ));
        if self.by == Ranking::Sensitivity {
            lines.push(format!("predicted KL divergence: {:.5}", self.recipe.cost));
            lines.extend(self.rounding_note());
        }
        if let Some(warning) = self.report.incompleteness() {
            lines.push(format!("warning: {warning}"));
        }
        if bytes < self.limit - self.limit / 100 {
            lines.push(format!(
                "warning: the file is {:.1}% smaller than asked, because these types allow no size nearer to it",
                100.0 * (self.limit - bytes) as f64 / self.limit as f64
            ));
        }
        if self.requantizes() {
            lines.push(
                "warning: the calibrated file is quantized; use the original below if you have it"
                    .to_owned(),
            );
        }
        lines.push("With the rules saved as recipe.txt, run:".to_owned());
        lines.push(self.command());
        lines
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
        }
        let mut lines = vec![format!("{:<8} {:>7} {:>11}", "type", "tensors", "size")];
        for (name, TypeTotal { tensors, bytes }) in totals {
            let asked_for = GgmlType::from_name(name).is_some_and(|ty| self.palette.contains(ty));
            let remark = if asked_for {
                ""
            } else {
                "  fallback: no allowed type suits these"
            };
            let size = format_bytes(bytes);
            lines.push(format!("{name:<8} {tensors:7} {size:>11}{remark}"));
        }
        lines
    }

    /// Explains why `evaluate` may find the recipe worse than a stock mix.
    fn rounding_note(&self) -> Option<String> {
        let probes = &self.report.probes;
        let [short_blocks, long_blocks] = probes.iter().find_map(|probe| probe.input_rounding)?;
        let matters = long_blocks - short_blocks > self.recipe.cost / 4.0;
        if !matters {
            return None;
        }
        Some(format!(
            "note: on a CPU, llama.cpp's rounding of the output matrix's input adds up to {long_blocks:.3} to this \
             model's divergence. The recipe allows for that, which `evaluate` does not count; --weights-only \
             leaves it out."
        ))
    }

    fn command(&self) -> String {
        let imatrix = match self.report.calibration.imatrix.as_str() {
            // Shards each name their own imatrix, and the merged one's name is not known here.
            "" => "imatrix.dat",
            name => name,
        };
        quantize_command(
            self.palette.quantizer(),
            imatrix,
            &self.report.model.file,
            self.requantizes(),
            nearest_label(&self.recipe.choices, self.bits_per_weight),
        )
    }
}
