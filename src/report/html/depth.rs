//! Layer, attention and FFN importance by depth.

use std::io::{self, Write};

use super::plot::{Axis, Plot, close_figure, write_key};
use crate::report::number::significant;
use crate::report::{Ranked, Ranking, Report, Scope};

const SERIES: [(&str, &str); 3] = [
    ("first", "whole layer"),
    ("second", "attention"),
    ("third", "FFN"),
];

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    writeln!(
        out,
        "<h2>Importance by depth</h2>\n<p>How far each layer turns its input: above between normed inputs, as \
         in <code>--layer-similarity</code>, and below on the residual stream. Higher is more important. \
         Bands are two standard errors to each side.</p>"
    )?;
    write_key(&SERIES, out)?;
    let similarity = [Ranking::Layer, Ranking::Attention, Ranking::Ffn];
    write_chart(
        report,
        "1 − |cosine|",
        similarity,
        |cosine| 1.0 - cosine.abs(),
        out,
    )?;
    write_chart(
        report,
        "LIM",
        [Ranking::Lim, Ranking::LimAttention, Ranking::LimFfn],
        |lim| lim,
        out,
    )
}

fn write_chart(
    report: &Report,
    title: &str,
    rankings: [Ranking; 3],
    importance: fn(f64) -> f64,
    out: &mut dyn Write,
) -> io::Result<()> {
    let series = rankings.map(|by| report.scores(by, Scope::AllLayers));
    let point = |row: &Ranked, errors: f64| {
        (
            row.layer as f64,
            importance(row.score) + errors * row.standard_error.unwrap_or(0.0),
        )
    };
    let heights = series
        .iter()
        .flatten()
        .flat_map(|row| [point(row, -2.0).1, point(row, 2.0).1]);
    let plot = Plot {
        x: Axis::slots(report.layers.len()),
        y: Axis::linear(heights),
        bottom: 170.0,
    };
    plot.open("layer", title, out)?;
    // The whole layer is drawn last, on top of its halves.
    for (rows, (class, name)) in series.iter().zip(SERIES).rev() {
        let upper = rows.iter().map(|row| point(row, 2.0));
        plot.polyline(
            &format!("band {class}"),
            upper.chain(rows.iter().rev().map(|row| point(row, -2.0))),
            out,
        )?;
        plot.polyline(
            &format!("line {class}"),
            rows.iter().map(|row| point(row, 0.0)),
            out,
        )?;
        for row in rows {
            let tooltip = format!(
                "layer {}, {name}: {}",
                row.layer,
                significant(importance(row.score), 4)
            );
            plot.dot(class, point(row, 0.0), &tooltip, out)?;
        }
    }
    close_figure(out)
}
