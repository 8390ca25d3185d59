//! Gives each tensor a type, so that the whole file costs least within a given size.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::{Result, anyhow};

use super::knapsack::{self, Menu};
use super::menu;
use super::palette::Quantizer;
use super::pins::TypePolicy;
use super::subject::{ALIGNMENT, Subject, TypeChoice};
use crate::quant::{GgmlType, is_quantizable_by_ik};
use crate::units::format_bytes;

/// The most that the four `quantize.imatrix.*` keys take: their names (104 bytes in all), each
/// name's length and type, two strings of up to 127 bytes with their lengths, and two counts.
const IMATRIX_KEY_BYTES: u64 = 104 + 4 * (8 + 4) + 2 * (8 + 127) + 2 * 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Recipe<'a> {
    /// There is one choice for each tensor that the quantizer converts.
    pub choices: Vec<TypeChoice<'a>>,
    /// Tensors that stay as they are, but need a rule that says so.
    pub kept: Vec<TypeChoice<'a>>,
    /// The real file is smaller by what the imatrix's path and the text's name leave of their 127
    /// bytes.
    pub file_bytes: u64,
    /// The sum of each tensor's sensitivity times its type's relative error, and of the share of its
    /// input's rounding that counts.
    pub cost: f64,
}

pub struct Planner<'a> {
    header_bytes: u64,
    /// The size of the tensors that the quantizer copies.
    copied_bytes: u64,
    /// The size of all other tensors in the largest types allowed, even where those gain nothing.
    most_chosen_bytes: u64,
    weights: u64,
    kept: Vec<TypeChoice<'a>>,
    /// Each group picks from the menu at the same index.
    groups: Vec<TiedGroup<'a>>,
    menus: Vec<Menu>,
}

/// Tensors that take one type together.
struct TiedGroup<'a> {
    tensors: Vec<Subject<'a>>,
    /// The type behind each offer of the group's menu.
    types: Vec<GgmlType>,
}

impl<'a> Planner<'a> {
    /// `header_bytes` is unpadded, and without the keys that name the imatrix.
    pub fn new(header_bytes: u64, tensors: &[Subject<'a>], policy: &TypePolicy) -> Result<Self> {
        policy.check_pins(tensors)?;
        let header_bytes = (header_bytes + IMATRIX_KEY_BYTES).next_multiple_of(ALIGNMENT);
        let mut planner = Self {
            header_bytes,
            copied_bytes: 0,
            most_chosen_bytes: 0,
            weights: 0,
            kept: vec![],
            groups: vec![],
            menus: vec![],
        };
        let quantizer = policy.palette.quantizer();
        let mut groups: Vec<Vec<Subject>> = vec![];
        let mut group_of_tie = HashMap::new();
        for tensor in tensors {
            planner.weights += tensor.weights();
            if !quantizer.chooses_for(tensor.name, tensor.shape) {
                planner.copied_bytes += tensor.bytes_as(tensor.ty);
                if quantizer == Quantizer::Ik && is_quantizable_by_ik(tensor.name, tensor.shape) {
                    planner.kept.push(tensor.choice(tensor.ty));
                }
                continue;
            }
            let group = match policy.ties.key(tensor.name) {
                Some(tie) => *group_of_tie.entry(tie).or_insert(groups.len()),
                None => groups.len(),
            };
            if group == groups.len() {
                groups.push(vec![]);
            }
            groups[group].push(*tensor);
        }
        for group in groups {
            planner.add(group, policy);
        }
        Ok(planner)
    }

    fn add(&mut self, tensors: Vec<Subject<'a>>, policy: &TypePolicy) {
        let mut offers = menu::offers(&tensors, policy);
        let Some(largest) = offers.last() else {
            // No type suits them all, so they cannot be tied. A single tensor always has a type.
            for tensor in tensors {
                self.add(vec![tensor], policy);
            }
            return;
        };
        self.most_chosen_bytes += largest.offer.bytes;
        menu::drop_beaten(&mut offers);
        let types = offers.iter().map(|item| item.ty).collect();
        self.groups.push(TiedGroup { tensors, types });
        self.menus
            .push(offers.iter().map(|item| item.offer).collect());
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
        let mut smallest = self.fixed_bytes();
        let mut largest = self.fixed_bytes();
        for menu in &self.menus {
            smallest += menu[0].bytes;
            largest += menu[menu.len() - 1].bytes;
        }
        smallest..=largest
    }

    /// Returns rising file sizes, each with the least cost at that size.
    pub fn frontier(&self) -> Vec<(u64, f64)> {
        let totals = knapsack::frontier(&self.menus);
        totals
            .into_iter()
            .map(|total| (self.fixed_bytes() + total.bytes, total.cost))
            .collect()
    }

    /// Finds the cheapest recipe of at most `limit` bytes. It is within 1% of that unless the types
    /// are too far apart, or the stored ones are smaller.
    pub fn plan(&self, limit: u64) -> Result<Recipe<'a>> {
        let least = limit - limit / 100;
        if limit < *self.feasible().start() || least > self.fixed_bytes() + self.most_chosen_bytes {
            return Err(self.out_of_range(limit));
        }
        // The aim is high enough for the real file, whose header may be shorter, and for bits per
        // weight, which leave the header out.
        let aim = (least + self.header_bytes / 100 + IMATRIX_KEY_BYTES).min(limit);
        let window = aim.saturating_sub(self.fixed_bytes())..=limit - self.fixed_bytes();
        let picks = knapsack::solve(&self.menus, window).ok_or_else(|| self.out_of_range(limit))?;

        let mut recipe = Recipe {
            choices: vec![],
            kept: self.kept.clone(),
            file_bytes: self.fixed_bytes(),
            cost: 0.0,
        };
        for ((group, menu), pick) in self.groups.iter().zip(&self.menus).zip(picks) {
            for tensor in &group.tensors {
                recipe.choices.push(tensor.choice(group.types[pick]));
            }
            recipe.file_bytes += menu[pick].bytes;
            recipe.cost += menu[pick].cost;
        }
        Ok(recipe)
    }

    fn fixed_bytes(&self) -> u64 {
        self.header_bytes + self.copied_bytes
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::Palette;

    /// The size has room for the output in q8_0 only if the layer is in q2_K, which costs 0.2 more in all.
    fn output_type(rounding: f64) -> GgmlType {
        let subject = |name, sensitivity, input_rounding| Subject {
            name,
            shape: &[256, 4096],
            ty: GgmlType::BF16,
            has_entry: true,
            sensitivity,
            input_rounding,
        };
        let tensors = [
            subject("output.weight", 1.0, [0.0, rounding]),
            subject("blk.0.ffn_down.weight", 0.09, [0.0, 0.0]),
        ];
        let palette = Palette::of(Quantizer::Llama, &["q2_K", "q4_K", "q6_K", "q8_0"]).unwrap();
        let planner = Planner::new(0, &tensors, &TypePolicy::new(palette)).unwrap();
        let recipe = planner.plan(planner.file_bytes(5.57)).unwrap();
        recipe.choices[0].ty
    }

    #[test]
    fn the_layers_pay_for_the_outputs_rounding_only_if_it_costs_twice_as_much() {
        assert_eq!(output_type(0.3), GgmlType::Q6_K);
        assert_eq!(output_type(0.5), GgmlType::Q8_0);
    }
}
