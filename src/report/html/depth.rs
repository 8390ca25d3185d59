//! Layer, attention and FFN importance by depth.

use maud::{Markup, html};

use super::axis::Axis;
use super::plot::{self, Plot};
use crate::report::number::significant;
use crate::report::ranking::{Ranked, Ranking, Scope};
use crate::report::schema::Report;

/// Each series has the class of its colour and a name.
const SERIES: [(&str, &str); 3] = [
    ("first", "whole layer"),
    ("second", "attention"),
    ("third", "FFN"),
];
/// A band reaches this many standard errors to each side of its line.
const BAND_ERRORS: f64 = 2.0;

pub fn section(report: &Report) -> Markup {
    let similarity = [Ranking::Layer, Ranking::Attention, Ranking::Ffn];
    let lim = [Ranking::Lim, Ranking::LimAttention, Ranking::LimFfn];
    html! {
        h2 { "Importance by depth" } "\n"
        p {
            "How far each layer turns its input: above between normed inputs, as in "
            code { "--layer-similarity" }
            ", and below on the residual stream. Higher is more important. "
            "Bands are two standard errors to each side."
        } "\n"
        (plot::legend(&SERIES))
        (chart(report, "1 − |cosine|", similarity, |cosine| 1.0 - cosine.abs()))
        (chart(report, "LIM", lim, |score| score))
    }
}

fn chart(
    report: &Report,
    title: &str,
    rankings: [Ranking; 3],
    importance: fn(f64) -> f64,
) -> Markup {
    let series = rankings.map(|ranking| report.scores(ranking, Scope::AllLayers));
    let height = |row: &Ranked, errors: f64| {
        importance(row.score) + errors * row.standard_error.unwrap_or(0.0)
    };
    let point = |row: &Ranked, errors: f64| (row.layer as f64, height(row, errors));
    let heights = series
        .iter()
        .flatten()
        .flat_map(|row| [height(row, -BAND_ERRORS), height(row, BAND_ERRORS)]);
    let plot = Plot {
        x: Axis::slots(report.layers.len()),
        y: Axis::linear(heights),
        bottom: 170.0,
    };
    let marks = html! {
        // The whole layer is drawn last, on top of its halves.
        @for (rows, (class, name)) in series.iter().zip(SERIES).rev() {
            @let upper = rows.iter().map(|row| point(row, BAND_ERRORS));
            @let lower = rows.iter().map(|row| point(row, -BAND_ERRORS));
            @let middle = rows.iter().map(|row| point(row, 0.0));
            (plot.polyline(&format!("band {class}"), upper.chain(lower.rev())))
            (plot.polyline(&format!("line {class}"), middle))
            @for row in rows {
                @let value = significant(importance(row.score), 4);
                (plot.dot(class, point(row, 0.0), &format!("layer {}, {name}: {value}", row.layer)))
            }
        }
    };
    plot.figure("layer", title, marks)
}
