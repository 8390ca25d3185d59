//! From tensors and a file size to one type per tensor.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::{Result, anyhow};

use super::knapsack::{self, Menu, Offer};
use super::quantizable::is_quantizable_by_ik;
use super::{Palette, Quantizer, Ties, is_quantizable};
use crate::quant::GgmlType;
use crate::units::format_bytes;

/// The quantizers pad the header and every tensor to this.
const ALIGNMENT: u64 = 32;
/// The most that the four `quantize.imatrix.*` keys take: their names (104 bytes in all), each name's length and
/// type, two strings of up to 127 bytes with their lengths, and two counts.
const IMATRIX_KEY_BYTES: u64 = 104 + 4 * (8 + 4) + 2 * (8 + 127) + 2 * 4;

/// A tensor of the model. Its rows fit its type.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub ty: GgmlType,
    pub has_entry: bool,
    /// What it costs to store this tensor as q3_K.
    pub sensitivity: f64,
    /// What it costs to round its input for a type with blocks of 32, and of 256.
    pub input_rounding: [f64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice<'a> {
    pub name: &'a str,
    pub ty: GgmlType,
    pub bytes: u64,
    /// Whether the calibrated file has it in another quantized type.
    pub requantized: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recipe<'a> {
    /// One for each tensor that the quantizer converts.
    pub choices: Vec<Choice<'a>>,
    /// Tensors that stay as they are, but need a rule that says so.
    pub kept: Vec<Choice<'a>>,
    /// The real file is smaller by what the imatrix's path and the text's name leave of their 127 bytes.
    pub file_bytes: u64,
    /// The sum of each tensor's sensitivity times its type's relative error, and of its input's rounding.
    pub cost: f64,
}

pub struct Planner<'a> {
    header_bytes: u64,
    copied_bytes: u64,
    weights: u64,
    kept: Vec<Choice<'a>>,
    /// For each menu, the tensors that take one type from it together, and the types of its offers.
    converted: Vec<(Vec<Subject<'a>>, Vec<GgmlType>)>,
    menus: Vec<Menu>,
}

impl<'a> Subject<'a> {
    fn bytes_as(&self, ty: GgmlType) -> u64 {
        let Some((&row_len, rest)) = self.shape.split_first() else {
            return 0;
        };
        let rows: u64 = rest.iter().map(|&size| size as u64).product();
        (ty.row_bytes(row_len).unwrap_or(0) as u64 * rows).next_multiple_of(ALIGNMENT)
    }

    /// The types that suit it, with their relative errors.
    fn types(&self, palette: &Palette) -> Vec<(GgmlType, f64)> {
        let mut types = palette.for_tensor(self.shape[0], self.has_entry);
        // A model stored as MXFP4 was published that way, and the quantizer copies such a tensor without loss.
        if self.ty == GgmlType::MXFP4 && palette.contains(self.ty) {
            types.insert(0, (self.ty, 0.0));
        }
        types
    }

    fn cost(&self, ty: GgmlType, error: f64) -> f64 {
        let rounding = if ty.block_len() == 1 {
            0.0
        } else {
            self.input_rounding[usize::from(ty.block_len() == 256)]
        };
        self.sensitivity * error + rounding
    }

    fn choice(&self, ty: GgmlType) -> Choice<'a> {
        let requantized = self.ty.block_len() > 1 && self.ty != ty;
        Choice {
            name: self.name,
            ty,
            bytes: self.bytes_as(ty),
            requantized,
        }
    }
}

/// The types that suit all of these tensors. Leaves out each that another beats in both size and cost.
fn menu(tensors: &[Subject], palette: &Palette) -> (Vec<GgmlType>, Menu) {
    let suitable: Vec<_> = tensors.iter().map(|tensor| tensor.types(palette)).collect();
    let offer = |&(ty, _): &(GgmlType, f64)| {
        let (mut offer, mut errors) = (Offer::default(), 0.0);
        for (tensor, types) in tensors.iter().zip(&suitable) {
            let &(_, error) = types.iter().find(|(own, _)| *own == ty)?;
            offer.bytes += tensor.bytes_as(ty);
            offer.cost += tensor.cost(ty, error);
            errors += error;
        }
        Some((ty, offer, errors))
    };
    let mut offers: Vec<_> = suitable[0].iter().filter_map(offer).collect();
    // By the weights' error first: a type must not win through a rounding that only CPUs do.
    offers.sort_by(|a, b| a.1.bytes.cmp(&b.1.bytes).then(a.2.total_cmp(&b.2)));
    offers.dedup_by(|larger, kept| larger.2 >= kept.2);
    offers.dedup_by(|larger, kept| larger.1.cost >= kept.1.cost);
    offers.into_iter().map(|(ty, offer, _)| (ty, offer)).unzip()
}

impl<'a> Planner<'a> {
    /// `header_bytes` is unpadded, and without the keys that name the imatrix.
    pub fn new(header_bytes: u64, tensors: &[Subject<'a>], palette: &Palette, ties: Ties) -> Self {
        let header_bytes = (header_bytes + IMATRIX_KEY_BYTES).next_multiple_of(ALIGNMENT);
        let mut planner = Self {
            header_bytes,
            copied_bytes: 0,
            weights: 0,
            kept: vec![],
            converted: vec![],
            menus: vec![],
        };
        let mut groups: Vec<Vec<Subject>> = vec![];
        let mut group_of_tie = HashMap::new();
        for tensor in tensors {
            planner.weights += tensor
                .shape
                .iter()
                .map(|&size| size as u64)
                .product::<u64>();
            if !is_quantizable(tensor.name, tensor.shape) {
                planner.copied_bytes += tensor.bytes_as(tensor.ty);
                if palette.quantizer == Quantizer::Ik
                    && is_quantizable_by_ik(tensor.name, tensor.shape)
                {
                    planner.kept.push(tensor.choice(tensor.ty));
                }
                continue;
            }
            let next = groups.len();
            match ties
                .key(tensor.name)
                .map_or(next, |tie| *group_of_tie.entry(tie).or_insert(next))
            {
                group if group < next => groups[group].push(*tensor),
                _ => groups.push(vec![*tensor]),
            }
        }
        groups
            .into_iter()
            .for_each(|group| planner.add(group, palette));
        planner
    }

    fn add(&mut self, tensors: Vec<Subject<'a>>, palette: &Palette) {
        let (types, menu) = menu(&tensors, palette);
        if types.is_empty() {
            // No type suits them all, so they cannot be tied. A single tensor always has a type.
            return tensors
                .into_iter()
                .for_each(|tensor| self.add(vec![tensor], palette));
        }
        self.converted.push((tensors, types));
        self.menus.push(menu);
    }

    /// Bits per weight as llama.cpp counts them: over all tensors, without the header.
    pub fn bits_per_weight(&self, file_bytes: u64) -> f64 {
        file_bytes.saturating_sub(self.header_bytes) as f64 * 8.0 / self.weights.max(1) as f64
    }

    /// The inverse of [`Self::bits_per_weight`], rounded down.
    pub fn file_bytes(&self, bits_per_weight: f64) -> u64 {
        self.header_bytes
            .saturating_add((bits_per_weight * self.weights as f64 / 8.0) as u64)
    }

    /// The sizes of the smallest and of the largest file.
    pub fn feasible(&self) -> RangeInclusive<u64> {
        let total = |pick: fn(&[Offer]) -> Option<&Offer>| {
            self.fixed_bytes()
                + self
                    .menus
                    .iter()
                    .filter_map(|menu| pick(menu))
                    .map(|o| o.bytes)
                    .sum::<u64>()
        };
        total(<[_]>::first)..=total(<[_]>::last)
    }

    /// File sizes, rising, each with the least cost at that size.
    pub fn frontier(&self) -> Vec<(u64, f64)> {
        let totals = knapsack::frontier(&self.menus);
        totals
            .into_iter()
            .map(|total| (self.fixed_bytes() + total.bytes, total.cost))
            .collect()
    }

    /// The cheapest recipe of at most `limit` bytes. It is within 1% of that unless the types are too far apart.
    pub fn plan(&self, limit: u64) -> Result<Recipe<'a>> {
        let least = limit - limit / 100;
        if limit < *self.feasible().start() || least > *self.feasible().end() {
            return Err(self.out_of_range(limit));
        }
        // Aims high enough for the real file, whose header may be shorter, and for bits per weight, which
        // leave the header out.
        let aim = (least + self.header_bytes / 100 + IMATRIX_KEY_BYTES).min(limit);
        let window = aim.saturating_sub(self.fixed_bytes())..=limit - self.fixed_bytes();
        let picks = knapsack::solve(&self.menus, window).ok_or_else(|| self.out_of_range(limit))?;

        let mut recipe = Recipe {
            choices: vec![],
            kept: self.kept.clone(),
            file_bytes: self.fixed_bytes(),
            cost: 0.0,
        };
        for (((tensors, types), menu), pick) in self.converted.iter().zip(&self.menus).zip(picks) {
            recipe
                .choices
                .extend(tensors.iter().map(|tensor| tensor.choice(types[pick])));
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
        // Rounded inwards, so that either end can be asked for as printed.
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
