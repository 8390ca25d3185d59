//! Gives each tensor a type, so that the whole file costs least within a given size.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::{Result, anyhow};

use super::costs::{OwnErrors, TensorCosts};
use super::knapsack::{self, Menu, Offer};
use super::{Palette, Quantizer, Recipe, TypeChoice, TypePolicy};
use crate::gguf::DEFAULT_ALIGNMENT;
use crate::quant::{GgmlType, is_quantizable_by_ik};
use crate::stats::{Ranking, Report};
use crate::units::format_bytes;

/// The most that the four `quantize.imatrix.*` keys take: their names (104 bytes in all), each
/// name's length and type, two strings of up to 127 bytes with their lengths, and two counts.
const IMATRIX_KEY_BYTES: u64 = 104 + 4 * (8 + 4) + 2 * (8 + 127) + 2 * 4;

pub struct Planner<'a> {
    pub(super) report: &'a Report,
    by: Ranking,
    quantizer: Quantizer,
    header_bytes: u64,
    /// Bytes of the header and of the tensors that the quantizer copies.
    fixed_bytes: u64,
    weights: u64,
    kept: Vec<TypeChoice<'a>>,
    /// The tensors that the quantizer copies.
    pub(super) copied: Vec<TypeChoice<'a>>,
    /// One per group of tied tensors.
    pub(super) menus: Vec<Menu>,
    /// The choices behind each offer, as `[menu][offer][tensor]`.
    pub(super) choices: Vec<Vec<Vec<TypeChoice<'a>>>>,
}

/// One type for a group of tied tensors.
#[derive(Default)]
struct TypeOffer<'a> {
    choices: Vec<TypeChoice<'a>>,
    offer: Offer,
    /// The sum of the tensors' relative errors.
    error: f64,
}

impl<'a> Planner<'a> {
    /// Fails if the report lacks the score, or a pin cannot be kept.
    pub fn new(report: &'a Report, by: Ranking, policy: &TypePolicy) -> Result<Self> {
        Self::with_errors(report, by, policy, &OwnErrors::new())
    }

    /// The same, with `errors` in place of the types' usual ones.
    pub fn with_errors(
        report: &'a Report,
        by: Ranking,
        policy: &TypePolicy,
        errors: &OwnErrors,
    ) -> Result<Self> {
        Self::of_tensors(report, by, TensorCosts::of_all(report, by)?, policy, errors)
    }

    /// A planner for a report without scores. Its sizes are right, and its choices mean nothing.
    pub fn for_sizes(report: &'a Report, policy: &TypePolicy) -> Result<Self> {
        let tensors = TensorCosts::of_equal_weights(report)?;
        Self::of_tensors(report, Ranking::Layer, tensors, policy, &OwnErrors::new())
    }

    /// Lists each tensor's name with each type that it may be converted to.
    pub fn candidates(
        report: &'a Report,
        policy: &TypePolicy,
    ) -> Result<Vec<(&'a str, Vec<GgmlType>)>> {
        let mut tensors = TensorCosts::of_equal_weights(report)?;
        tensors.retain(|it| {
            policy
                .palette
                .quantizer
                .converts(&report.model.architecture, it.summary)
        });
        let of = |tensor: TensorCosts<'a>| {
            let name = tensor.summary.name.as_str();
            let types = tensor
                .types(policy.palette_for(name))
                .into_iter()
                .map(|(ty, _)| ty);
            (name, types.filter(|&ty| ty != tensor.stored).collect())
        };
        Ok(tensors.into_iter().map(of).collect())
    }

    fn of_tensors(
        report: &'a Report,
        by: Ranking,
        tensors: Vec<TensorCosts<'a>>,
        policy: &TypePolicy,
        errors: &OwnErrors,
    ) -> Result<Self> {
        policy.check_pins(&report.model.architecture, &tensors)?;
        let quantizer = policy.palette.quantizer;
        let header_bytes =
            report.model.header_bytes + IMATRIX_KEY_BYTES + policy.further_header_bytes;
        let header_bytes = header_bytes.next_multiple_of(DEFAULT_ALIGNMENT as u64);
        let mut planner = Self {
            report,
            by,
            quantizer,
            header_bytes,
            fixed_bytes: header_bytes,
            weights: report.tensors.iter().map(|tensor| tensor.weights()).sum(),
            kept: vec![],
            copied: vec![],
            menus: vec![],
            choices: vec![],
        };
        let mut groups: Vec<Vec<TensorCosts>> = vec![];
        let mut group_of_tie = HashMap::new();
        for tensor in tensors {
            let (name, shape) = (&tensor.summary.name, &tensor.summary.shape);
            if !quantizer.converts(&report.model.architecture, tensor.summary) {
                let copy = tensor.choice(tensor.stored, &policy.palette);
                planner.fixed_bytes += copy.bytes;
                planner.copied.push(copy);
                if quantizer == Quantizer::Ik && is_quantizable_by_ik(name, shape) {
                    planner.kept.push(copy);
                }
                continue;
            }
            let group = match policy.ties.key(name) {
                Some(tie) => *group_of_tie.entry(tie).or_insert(groups.len()),
                None => groups.len(),
            };
            match groups.get_mut(group) {
                Some(group) => group.push(tensor),
                None => groups.push(vec![tensor]),
            }
        }
        for group in groups {
            planner.add_menu(&group, policy, errors);
        }
        Ok(planner)
    }

    fn add_menu(&mut self, tensors: &[TensorCosts<'a>], policy: &TypePolicy, errors: &OwnErrors) {
        let mut offers = offers(tensors, policy, errors);
        if offers.is_empty() {
            // No type suits them all, so they cannot be tied. A single tensor always has a type.
            return tensors
                .chunks(1)
                .for_each(|one| self.add_menu(one, policy, errors));
        }
        // Drop dominated offers. The weights' error is compared first, so that no type wins only
        // through a rounding that only CPUs do.
        offers.dedup_by(|larger, kept| larger.error >= kept.error);
        offers.dedup_by(|larger, kept| larger.offer.cost >= kept.offer.cost);
        let (menu, choices) = offers.into_iter().map(|it| (it.offer, it.choices)).unzip();
        self.menus.push(menu);
        self.choices.push(choices);
    }

    /// Counts bits per weight as llama.cpp does: over all tensors, without the header.
    pub fn bits_per_weight(&self, file_bytes: u64) -> f64 {
        file_bytes.saturating_sub(self.header_bytes) as f64 * 8.0 / self.weights.max(1) as f64
    }

    /// Computes the inverse of [`Self::bits_per_weight`], rounded down.
    pub fn file_bytes(&self, bits_per_weight: f64) -> u64 {
        self.header_bytes
            .saturating_add((bits_per_weight * self.weights as f64 / 8.0) as u64)
    }

    /// Returns the sizes of the smallest and of the largest file.
    pub fn feasible(&self) -> RangeInclusive<u64> {
        let mut smallest = self.fixed_bytes;
        let mut largest = self.fixed_bytes;
        for menu in &self.menus {
            smallest += menu[0].bytes;
            largest += menu[menu.len() - 1].bytes;
        }
        smallest..=largest
    }

    /// Returns rising file sizes, each with the least cost at that size.
    pub fn frontier(&self) -> Vec<(u64, f64)> {
        let totals = knapsack::frontier(&self.menus).into_iter();
        let totals = totals.map(|total| (self.fixed_bytes + total.bytes, total.cost));
        totals.collect()
    }

    /// Finds the cheapest recipe of at most `limit` bytes. It is within 1% of that unless the types
    /// are too far apart, or the best ones are smaller.
    pub fn plan(&self, limit: u64) -> Result<Recipe<'a>> {
        if limit < *self.feasible().start() {
            return Err(self.out_of_range(limit));
        }
        // Aim above 99%, since the real header may be shorter, and bits per weight leave it out.
        let least = limit - limit / 100;
        let aim = (least + self.header_bytes / 100 + IMATRIX_KEY_BYTES).min(limit);
        let window = aim.saturating_sub(self.fixed_bytes)..=limit - self.fixed_bytes;
        let picks = knapsack::solve(&self.menus, window).expect("the smallest types fit");
        let mut recipe = self.recipe(&picks);
        recipe.is_largest = least > *self.feasible().end();
        if !recipe.is_largest {
            recipe.limit = limit;
        }
        Ok(recipe)
    }

    /// `picks` has an index into each menu.
    pub(super) fn recipe(&self, picks: &[usize]) -> Recipe<'a> {
        let (mut choices, mut file_bytes, mut cost) = (vec![], self.fixed_bytes, 0.0);
        for (menu, &pick) in picks.iter().enumerate() {
            choices.extend(&self.choices[menu][pick]);
            file_bytes += self.menus[menu][pick].bytes;
            cost += self.menus[menu][pick].cost;
        }
        Recipe {
            report: self.report,
            quantizer: self.quantizer,
            choices,
            kept: self.kept.clone(),
            limit: file_bytes,
            is_largest: false,
            placement: None,
            asked_mix: None,
            file_bytes,
            bits_per_weight: self.bits_per_weight(file_bytes),
            divergence: (self.by == Ranking::Sensitivity).then_some(cost),
        }
    }

    fn out_of_range(&self, limit: u64) -> anyhow::Error {
        let (low, high) = self.feasible().into_inner();
        // Both ends are rounded inwards, so that either can be asked for as printed.
        let low_bits = (self.bits_per_weight(low + 1) * 1000.0).ceil() / 1000.0;
        let high_bits = ((self.bits_per_weight(high) * 1000.0).floor() / 1000.0).max(low_bits);
        anyhow!(
            "no recipe has {} ({:.3} bits per weight): with these types the feasible range is {low} to {high} \
             bytes ({} to {}, {low_bits} to {high_bits} bits per weight)",
            format_bytes(limit),
            self.bits_per_weight(limit),
            format_bytes(low),
            format_bytes(high),
        )
    }
}

/// Returns the types that suit all of these tensors, by rising size.
fn offers<'a>(
    tensors: &[TensorCosts<'a>],
    policy: &TypePolicy,
    errors: &OwnErrors,
) -> Vec<TypeOffer<'a>> {
    let palette_of = |tensor: &TensorCosts| policy.palette_for(&tensor.summary.name);
    let suitable: Vec<_> = tensors.iter().map(|it| it.types(palette_of(it))).collect();
    let offer_of = |&(ty, _): &(GgmlType, f64)| {
        let mut total = TypeOffer::default();
        for (tensor, types) in tensors.iter().zip(&suitable) {
            let (_, usual) = types.iter().find(|(own, _)| *own == ty)?;
            let error = *errors
                .get(&(tensor.summary.name.as_str(), ty))
                .unwrap_or(usual);
            let choice = tensor.choice(ty, palette_of(tensor));
            total.offer.bytes += choice.bytes;
            total.offer.cost += tensor.cost(ty, error, policy.palette.quantizer);
            total.error += error;
            total.choices.push(choice);
        }
        Some(total)
    };
    let mut offers: Vec<_> = suitable[0].iter().filter_map(offer_of).collect();
    offers.sort_by(|a, b| {
        let by_size = a.offer.bytes.cmp(&b.offer.bytes);
        by_size.then(a.error.total_cmp(&b.error))
    });
    offers
}

/// Returns the file's bytes and predicted KL divergence with `ty` for every tensor that takes it.
pub fn uniform_recipe(report: &Report, ty: GgmlType) -> Option<(u64, f64)> {
    let policy = TypePolicy::new(Palette::of(Quantizer::Llama, &[ty.name()]).ok()?);
    let planner = Planner::new(report, Ranking::Sensitivity, &policy).ok()?;
    planner.frontier().first().copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::{Probe, TensorSummary};

    /// The output fits in q8_0 only if the layer is in q2_K, which costs 0.2 more in all.
    fn output_type(rounding: f64) -> GgmlType {
        let tensor = |name: &str, sensitivity| TensorSummary {
            name: name.into(),
            shape: vec![256, 4096],
            ty: "bf16".into(),
            has_entry: true,
            sensitivity: Some(sensitivity),
            ..TensorSummary::default()
        };
        let mut report = Report::default();
        report.tensors.push(tensor("output.weight", 1.0));
        report.tensors.push(tensor("blk.0.ffn_down.weight", 0.09));
        report.probes.push(Probe {
            tensors: vec!["output.weight".into()],
            divergence: Some(Default::default()),
            input_rounding: Some([0.0, rounding]),
            ..Probe::default()
        });
        let palette = Palette::of(Quantizer::Llama, &["q2_K", "q4_K", "q6_K", "q8_0"]).unwrap();
        let planner =
            Planner::new(&report, Ranking::Sensitivity, &TypePolicy::new(palette)).unwrap();
        let recipe = planner.plan(planner.file_bytes(5.57)).unwrap();
        recipe.choices[0].ty
    }

    #[test]
    fn the_layers_pay_for_the_outputs_rounding_only_if_it_costs_twice_as_much() {
        assert_eq!(output_type(0.3), GgmlType::Q6_K);
        assert_eq!(output_type(0.5), GgmlType::Q8_0);
    }
}
