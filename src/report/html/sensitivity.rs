//! What quantizing costs: by tensor, and for the whole file by its size.

use std::io::{self, Write};

use super::Escaped;
use super::heat::{HeatMap, colour, write_scale};
use super::plot::{Axis, Plot, close_figure, extent, write_key};
use crate::gguf::split_name;
use crate::quant::GgmlType::{Q2_K, Q3_K, Q4_K, Q5_K, Q6_K};
use crate::recipe::{Palette, Planner, Quantizer, Ties};
use crate::report::number::significant;
use crate::report::tables::by_kind;
use crate::report::{Ranking, Report};
use crate::units::format_bytes;

/// One tensor that costs next to nothing must not squeeze all others into one colour.
const MOST_DECADES: f64 = 4.0;
const MARKED_SIZES: usize = 24;

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "<h2>Sensitivity</h2>")?;
    if report.probes.is_empty() {
        return writeln!(
            out,
            "<p>Not measured. Run with <code>--sensitivity</code> to see what each tensor costs.</p>"
        );
    }
    write_map(report, out)?;
    // A shard's report lacks the other shards' probes, and the page says so at its top.
    match report.planner(
        Ranking::Sensitivity,
        &Palette::standard(Quantizer::Llama),
        Ties::GateUp,
    ) {
        Ok(planner) => write_curve(report, &planner, out),
        Err(_) => Ok(()),
    }
}

fn write_map(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    write!(
        out,
        "<p>The KL divergence from storing one tensor as q3_K and all others exactly."
    )?;
    for tensor in &report.tensors {
        if let ((None, kind), Some(value)) = (split_name(&tensor.name), tensor.sensitivity) {
            write!(
                out,
                " <code>{}</code>: {}.",
                Escaped(kind),
                significant(value, 2)
            )?;
        }
    }
    writeln!(out, "</p>")?;

    let kinds = by_kind(report, |tensor| tensor.sensitivity);
    let values = kinds.values().flatten().map(|&(_, value)| value);
    let (low, high) = extent(values.filter(|&value| value > 0.0).map(f64::log10));
    let span = (high - low).clamp(1.0, MOST_DECADES);
    write_scale(
        &[],
        |fraction| format!("{:.1e}", 10f64.powf(high - span * (1.0 - fraction))),
        out,
    )?;
    let map = HeatMap::open(
        "sensitivity by layer and tensor",
        report.layers.len(),
        kinds.len(),
        19.0,
        out,
    )?;
    for (row, (kind, cells)) in kinds.iter().enumerate() {
        map.label_row(row, &Escaped(kind).to_string(), out)?;
        for &(layer, value) in cells
            .iter()
            .filter(|&&(layer, _)| layer < report.layers.len())
        {
            let tooltip = format!(
                "layer {layer}, {}: {}",
                Escaped(kind),
                significant(value, 3)
            );
            map.cell(
                layer,
                row,
                &colour(1.0 - (high - value.log10()) / span),
                &tooltip,
                out,
            )?;
        }
    }
    map.close(out)
}

fn write_curve(report: &Report, planner: &Planner, out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        "<h2>Predicted divergence against size</h2>\n<p>The sum of each tensor's sensitivity times its type's \
         relative error. It compares recipes; below about 2.5 bits per weight the real divergence grows faster. \
         <code>lim-imatrix evaluate</code> measures it.</p>"
    )?;
    write_key(
        &[
            ("first", "best recipe, llama.cpp's types"),
            ("second", "one type for all tensors"),
        ],
        out,
    )?;
    let mut best = planner.frontier();
    best.retain(|&(_, cost)| cost > 0.0);
    let uniform = [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K].map(|ty| {
        let palette = Palette::of(Quantizer::Llama, &[ty.name()]).ok()?;
        let total = *report
            .planner(Ranking::Sensitivity, &palette, Ties::GateUp)
            .ok()?
            .frontier()
            .first()?;
        (total.1 > 0.0).then_some((ty, total))
    });

    let (unit, unit_bytes) = if *planner.feasible().end() < 1 << 31 {
        ("MiB", 1 << 20)
    } else {
        ("GiB", 1 << 30)
    };
    let point = |(bytes, cost): (u64, f64)| (bytes as f64 / f64::from(unit_bytes), cost.log10());
    let points = || {
        best.iter()
            .chain(uniform.iter().flatten().map(|(_, total)| total))
            .copied()
            .map(point)
    };
    let plot = Plot {
        x: Axis::linear(points().map(|p| p.0)),
        y: Axis::powers_of_ten(points().map(|p| p.1)),
        bottom: 260.0,
    };
    let describe = |(bytes, cost): (u64, f64)| {
        let bits = planner.bits_per_weight(bytes);
        format!(
            "{}, {bits:.2} bits per weight: {}",
            format_bytes(bytes),
            significant(cost, 3)
        )
    };

    plot.open(&format!("file size, {unit}"), "KL divergence", out)?;
    plot.polyline("line first", best.iter().copied().map(point), out)?;
    let spacing = (planner.feasible().end() - planner.feasible().start()) / MARKED_SIZES as u64;
    let mut marked = best.clone();
    marked.dedup_by(|next, last| next.0 - last.0 < spacing);
    marked
        .into_iter()
        .try_for_each(|total| plot.dot("first", point(total), &describe(total), out))?;
    for &(ty, total) in uniform.iter().flatten() {
        plot.dot(
            "second",
            point(total),
            &format!("{ty}: {}", describe(total)),
            out,
        )?;
        let (x, y) = plot.place(point(total));
        writeln!(
            out,
            r#"<text x="{:.1}" y="{:.1}">{ty}</text>"#,
            x + 6.0,
            y - 3.0
        )?;
    }
    close_figure(out)
}
