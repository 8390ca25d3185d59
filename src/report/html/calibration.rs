//! The page of a calibration: its facts, importance by depth, and the coverage of experts.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use maud::{Markup, html};

use super::heat::{self, HeatMap};
use super::plot::{self, Axis, Plot};
use super::{Page, sensitivity};
use crate::report::format::significant;
use crate::stats::{ModelSummary, Perplexity, Ranked, Ranking, Report, Scope};

/// The CSS class and the name of each series by depth.
const SERIES: [(&str, &str); 3] = [
    ("first", "whole layer"),
    ("second", "attention"),
    ("third", "FFN"),
];
/// Standard errors from a line to each edge of its band.
const BAND_ERRORS: f64 = 2.0;
const UNSEEN_COLOUR: &str = "#ff2d6b";
/// Doublings from an even share of tokens to each end of the experts' colour scale.
const DOUBLINGS: f64 = 3.0;
/// The height of a row's label. Of thinner rows, only some are labelled.
const LABEL_HEIGHT: usize = 18;

pub fn write_html(report: &Report, out: &mut dyn Write) -> Result<()> {
    let content = html! {
        (facts(report))
        @if let Some(lack) = report.incompleteness() {
            p class="warning" { "Incomplete: " (lack) "." }
        }
        @if report.probes.is_empty() {
            (depth_section(report)) (sensitivity::section(report))
        } @else {
            (sensitivity::section(report)) (depth_section(report))
        }
        (experts_section(report))
    };
    page_of(&report.model).write(&report.generator, content, out)
}

/// Whether the file is the page of a calibration of this model.
pub fn is_page_of(path: &Path, model: &ModelSummary) -> bool {
    page_of(model).is_at(path)
}

fn page_of(model: &ModelSummary) -> Page<'_> {
    let ModelSummary { name, file, .. } = model;
    Page {
        title: if name.is_empty() { file } else { name },
        kind: "calibration report",
        fingerprint: &model.fingerprint,
    }
}

fn facts(report: &Report) -> Markup {
    let job = &report.calibration;
    let fact = |term: &str, value: &str| html! { div { dt { (term) } dd { (value) } } };
    let (architecture, layers) = (&report.model.architecture, report.layers.len());
    html! {
        dl {
            (fact("File", &report.model.file))
            (fact("Architecture", &format!("{architecture}, {layers} layers")))
            (fact("Text", &job.texts.join(", ")))
            (fact("Tokens", &format!("{} in {} chunks", job.tokens, job.chunks)))
            @if let Some(perplexity) = report.loss.as_ref().map(Perplexity::from_loss) {
                (fact("Perplexity", &format!("{:.4} ± {:.4}", perplexity.value, perplexity.standard_error)))
            }
        }
    }
}

fn depth_section(report: &Report) -> Markup {
    let similarity = [Ranking::Layer, Ranking::Attention, Ranking::Ffn];
    let lim = [Ranking::Lim, Ranking::LimAttention, Ranking::LimFfn];
    html! {
        h2 { "Importance by depth" }
        p {
            "How far each layer turns its input: above between normed inputs, as in "
            code { "--layer-similarity" }
            ", and below on the residual stream. Higher is more important. "
            "Bands are two standard errors to each side."
        }
        (plot::legend(&SERIES))
        (depth_chart(report, "1 − |cosine|", similarity, |cosine| 1.0 - cosine.abs()))
        (depth_chart(report, "LIM", lim, |score| score))
    }
}

fn depth_chart(
    report: &Report,
    title: &str,
    rankings: [Ranking; 3],
    importance: fn(f64) -> f64,
) -> Markup {
    let series = rankings.map(|ranking| report.by_depth(ranking, Scope::AllLayers));
    let height = |row: &Ranked, errors: f64| {
        importance(row.score) + errors * row.standard_error.unwrap_or(0.0)
    };
    let point = |row: &Ranked, errors: f64| (row.layer as f64, height(row, errors));
    let rows = series.iter().flatten();
    let heights = rows.flat_map(|row| [height(row, -BAND_ERRORS), height(row, BAND_ERRORS)]);
    let plot = Plot {
        x: Axis::slots(report.layers.len()),
        y: Axis::linear(heights),
        bottom: 190.0,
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

/// The section is empty for a model without experts.
fn experts_section(report: &Report) -> Markup {
    let layers = report.layers.iter();
    let counts: Vec<_> = layers.flat_map(|layer| &layer.expert_tokens).collect();
    let Some(fewest) = counts.iter().min() else {
        return Markup::default();
    };
    let all = counts.len();
    let unseen = counts.iter().filter(|&&&tokens| tokens == 0).count();
    html! {
        h2 { "Expert coverage" }
        p {
            "Each expert's tokens, against an even share of its layer's. "
            @if unseen == 0 {
                "All " (all) " experts saw tokens; the fewest was " (fewest) "."
            } @else {
                span class="warning" { (unseen) " of " (all) " experts saw no token." }
                " More varied text may reach them."
            }
        }
        (heat::legend(&[(UNSEEN_COLOUR, "no token")], share_at))
        (coverage_map(report))
    }
}

fn coverage_map(report: &Report) -> Markup {
    let layers = &report.layers;
    let experts = layers.iter().map(|layer| layer.expert_tokens.len());
    let rows = experts.max().unwrap_or(1);
    let row_height = (320 / rows).clamp(2, LABEL_HEIGHT);
    let rows_per_label = LABEL_HEIGHT.div_ceil(row_height).next_power_of_two();
    let map = HeatMap::new(layers.len(), rows, row_height as f64);
    let cells = html! {
        @for expert in (0..rows).step_by(rows_per_label) {
            (map.row_label(expert, &format!("expert {expert}")))
        }
        @for (index, layer) in layers.iter().enumerate() {
            (expert_column(&map, index, &layer.expert_tokens))
        }
        // The rings come last, so that no cell covers one.
        @for (index, layer) in layers.iter().enumerate() {
            @for (expert, &tokens) in layer.expert_tokens.iter().enumerate() {
                @if tokens == 0 {
                    (map.ring(index, expert))
                }
            }
        }
    };
    map.figure("tokens by layer and expert", cells)
}

fn expert_column(map: &HeatMap, layer: usize, expert_tokens: &[u64]) -> Markup {
    let even_share = expert_tokens.iter().sum::<u64>() as f64 / expert_tokens.len() as f64;
    html! {
        @for (expert, &tokens) in expert_tokens.iter().enumerate() {
            @let tooltip = format!("layer {layer}, expert {expert}: {tokens}");
            (map.cell(layer, expert, &colour_of(tokens, even_share), tooltip))
        }
    }
}

fn colour_of(tokens: u64, even_share: f64) -> String {
    if tokens == 0 {
        return UNSEEN_COLOUR.to_owned();
    }
    let doublings = (tokens as f64 / even_share).log2();
    heat::colour(0.5 + doublings / (2.0 * DOUBLINGS))
}

/// Names the multiple of an even share that lies at this fraction of the scale.
fn share_at(fraction: f64) -> String {
    let doublings = (2.0 * fraction - 1.0) * DOUBLINGS;
    format!("{}×", significant(doublings.exp2(), 3))
}
