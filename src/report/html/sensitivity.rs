//! What quantizing costs: by tensor, and for the whole file by its size.

use maud::{Markup, html};

use super::heat::{self, HeatMap};
use super::labels;
use super::plot::{self, Axis, Plot, size_unit};
use crate::gguf::split_name;
use crate::quant::GgmlType::{self, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K};
use crate::recipe::{Palette, Planner, Quantizer, TypePolicy, uniform_recipe};
use crate::report::format::{extent, significant};
use crate::report::scores::by_kind;
use crate::stats::{Ranking, Report};
use crate::units::format_bytes;

/// The most powers of ten on the colour scale, so that one tiny value cannot flatten the rest.
const MOST_DECADES: f64 = 4.0;
/// Roughly the number of dots with tooltips on the size curve.
const MARKED_SIZES: u64 = 24;

/// A recipe's file size in bytes, and its predicted KL divergence.
type SizeAndCost = (u64, f64);

pub fn section(report: &Report) -> Markup {
    html! {
        h2 { "Sensitivity" }
        @if report.probes.is_empty() {
            p {
                "Not measured. Run with " code { "--sensitivity" } " to see what each tensor costs."
            }
        } @else {
            (introduction(report))
            (tensor_map(report))
            (size_section(report))
        }
    }
}

/// Tensors outside the layers have no place on the map, so their values are given here.
fn introduction(report: &Report) -> Markup {
    html! {
        p {
            "The KL divergence from storing one tensor as q3_K and all others exactly."
            @for tensor in &report.tensors {
                @if let (None, kind) = split_name(&tensor.name) {
                    @if let Some(value) = tensor.sensitivity {
                        " " code { (kind) } ": " (significant(value, 2)) "."
                    }
                }
            }
        }
    }
}

fn tensor_map(report: &Report) -> Markup {
    let kinds = by_kind(report, |tensor| tensor.sensitivity);
    let values = kinds.values().flatten().map(|&(_, value)| value);
    let (low, high) = extent(values.filter(|&value| value > 0.0).map(f64::log10));
    // The scale is logarithmic, and ends at the highest value.
    let decades = (high - low).clamp(1.0, MOST_DECADES);
    let colour_of = |value: f64| heat::colour(1.0 - (high - value.log10()) / decades);
    let value_at = |fraction: f64| format!("{:.1e}", 10f64.powf(high - decades * (1.0 - fraction)));

    let map = HeatMap::new(report.layers.len(), kinds.len(), 19.0);
    let cells = html! {
        @for (row, (kind, values)) in kinds.iter().enumerate() {
            (map.row_label(row, kind))
            @for &(layer, value) in values {
                @if layer < report.layers.len() {
                    @let tooltip = format!("layer {layer}, {kind}: {}", significant(value, 3));
                    (map.cell(layer, row, &colour_of(value), &tooltip))
                }
            }
        }
    };
    html! {
        (heat::legend(&[], value_at))
        (map.figure("sensitivity by layer and tensor", cells))
    }
}

fn size_section(report: &Report) -> Markup {
    let palette = Palette::standard(Quantizer::Llama);
    // A shard's report lacks the other shards' probes, and the page says so at its top.
    let Ok(planner) = Planner::new(report, Ranking::Sensitivity, &TypePolicy::new(palette)) else {
        return Markup::default();
    };
    let series = [
        ("first", "best recipe, llama.cpp's types"),
        ("second", "one type for all tensors"),
    ];
    html! {
        h2 { "Predicted divergence against size" }
        p {
            "The sum of each tensor's sensitivity times its type's relative error. It compares "
            "recipes; below about 2.5 bits per weight the real divergence grows faster. "
            code { "lim-imatrix evaluate" } " measures it."
        }
        (plot::legend(&series))
        (size_curve(report, &planner))
    }
}

fn size_curve(report: &Report, planner: &Planner) -> Markup {
    let mut best = planner.frontier();
    // A cost of zero has no place on a logarithmic axis.
    best.retain(|&(_, cost)| cost > 0.0);
    let mut uniform = vec![];
    for ty in [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K] {
        if let Some((bytes, cost)) = uniform_recipe(report, ty)
            && cost > 0.0
        {
            uniform.push((ty, (bytes, cost)));
        }
    }

    let sizes = planner.feasible();
    let spacing = (sizes.end() - sizes.start()) / MARKED_SIZES;
    let mut marked = best.clone();
    marked.dedup_by(|(next_bytes, _), (kept_bytes, _)| *next_bytes - *kept_bytes < spacing);

    let (unit, unit_bytes) = size_unit(*sizes.end());
    let point = |(bytes, cost): SizeAndCost| (bytes as f64 / unit_bytes, cost.log10());
    let describe = |(bytes, cost): SizeAndCost| {
        let size = format_bytes(bytes);
        let bits = planner.bits_per_weight(bytes);
        let cost = significant(cost, 3);
        format!("{size}, {bits:.2} bits per weight: {cost}")
    };

    let mut points: Vec<_> = best.iter().copied().map(point).collect();
    points.extend(uniform.iter().map(|&(_, recipe)| point(recipe)));
    let plot = Plot {
        x: Axis::linear(points.iter().map(|&(x, _)| x)),
        y: Axis::logarithmic(points.iter().map(|&(_, y)| y)),
        bottom: 260.0,
    };
    let label = |&(ty, recipe): &(GgmlType, _)| plot.label("second", point(recipe), ty.to_string());
    let labels = Vec::from_iter(uniform.iter().map(label));
    let marks = html! {
        (plot.polyline("line first", best.iter().copied().map(point)))
        @for recipe in marked {
            (plot.dot("first", point(recipe), &describe(recipe)))
        }
        @for &(ty, recipe) in &uniform {
            (plot.dot("second", point(recipe), &format!("{ty}: {}", describe(recipe))))
        }
        (labels::draw(&labels, plot::TOP..plot.bottom))
    };
    plot.figure(&format!("file size, {unit}"), "KL divergence", marks)
}
