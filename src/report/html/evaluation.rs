//! The page of `evaluate`: measured divergence against size, and the full table.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use maud::{Markup, html};

use super::Page;
use super::plot::{self, Axis, Plot, size_unit};
use crate::report::evaluation::{CARD_HEADINGS, EvaluatedFile, EvaluationReport, method};
use crate::report::format::significant;
use crate::stats::EvaluationFigures;
use crate::units::format_bytes;

/// A logarithmic axis has no place for zero, so smaller divergences are drawn at this one.
const LEAST_DIVERGENCE: f64 = 1e-6;

pub fn write_evaluation_html(report: &EvaluationReport, out: &mut dyn Write) -> Result<()> {
    let content = html! {
        p { (method(report)) }
        h2 { "Divergence against size" }
        (size_plot(&report.files[1..]))
        h2 { "All figures" }
        figure {
            table {
                tr { @for heading in CARD_HEADINGS { th { (heading) } } }
                @for row in report.card_rows() {
                    tr { @for cell in row { td { (cell) } } }
                }
            }
        }
    };
    page_of(&report.files[0].name, &report.base_fingerprint).write(&report.generator, content, out)
}

/// Whether the file is the page of an evaluation against the base of this name and fingerprint.
pub fn is_evaluation_page_of(path: &Path, name: &str, fingerprint: &str) -> bool {
    page_of(name, fingerprint).is_at(path)
}

fn page_of<'a>(title: &'a str, fingerprint: &'a str) -> Page<'a> {
    Page {
        title,
        kind: "evaluation",
        fingerprint,
    }
}

fn size_plot(files: &[EvaluatedFile]) -> Markup {
    let (unit, unit_bytes) = size_unit(files.iter().map(|file| file.bytes).max().unwrap_or(0));
    let point = |file: &EvaluatedFile, figures: &EvaluationFigures| {
        let divergence = figures.kl_divergence.mean.max(LEAST_DIVERGENCE);
        (file.bytes as f64 / unit_bytes, divergence.log10())
    };
    // The CSS class, the file and the figures of each dot.
    let mut dots = vec![];
    for file in files {
        let rounded = file.with_8_bit_activations;
        dots.extend(rounded.map(|figures| ("second", file, figures)));
        dots.push(("first", file, file.weights_only));
    }
    let points = || dots.iter().map(|(_, file, figures)| point(file, figures));
    let plot = Plot {
        x: Axis::linear(points().map(|(x, _)| x)),
        y: Axis::powers_of_ten(points().map(|(_, y)| y)),
        bottom: 420.0,
    };
    let label = |file: &EvaluatedFile| (point(file, &file.weights_only), file.name.clone());
    let marks = html! {
        @for (class, file, figures) in &dots {
            @let divergence = significant(figures.kl_divergence.mean, 3);
            @let tooltip = format!("{}, {}: {divergence}", file.name, format_bytes(file.bytes));
            (plot.dot(class, point(file, figures), &tooltip))
        }
        (plot.labels(files.iter().map(label).collect()))
    };
    html! {
        (plot::legend(&[("first", "weights alone"), ("second", "with 8-bit activations")]))
        (plot.figure(&format!("file size, {unit}"), "mean KL divergence", marks))
    }
}
