//! The page of `evaluate`: measured divergence against size, and the full table.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use maud::{Markup, html};

use super::axis::{Axis, size_unit};
use super::frame::{self, PageSubject};
use super::name::ShownName;
use super::plot::{self, Plot};
use crate::report::evaluation::{CardTable, EvaluatedFile, EvaluationReport, method};
use crate::report::number::significant;
use crate::stats::EvaluationFigures;
use crate::units::format_bytes;

/// A logarithmic axis has no place for zero, so smaller divergences are drawn at this one.
const LEAST_DIVERGENCE: f64 = 1e-6;

pub fn write_evaluation_html(report: &EvaluationReport, out: &mut dyn Write) -> Result<()> {
    let content = html! {
        p { (ShownName(&method(report))) } "\n"
        h2 { "Divergence against size" } "\n"
        (size_plot(&report.files[1..]))
        h2 { "All figures" } "\n"
        (table(&CardTable::of(report)))
    };
    let subject = subject(&report.files[0].name, &report.base_fingerprint);
    let page = frame::page(&subject, &report.generator, content);
    Ok(out.write_all(page.into_string().as_bytes())?)
}

/// Whether the file is the page of an evaluation against the base of this name and fingerprint.
pub fn is_evaluation_page_of(path: &Path, name: &str, fingerprint: &str) -> bool {
    subject(name, fingerprint).has_page_at(path)
}

fn subject<'a>(name: &'a str, fingerprint: &'a str) -> PageSubject<'a> {
    PageSubject {
        title: ShownName(name),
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
    // Each dot has its colour's class, its file and its figures.
    let mut dots = vec![];
    for file in files {
        dots.extend(
            file.with_8_bit_activations
                .map(|figures| ("second", file, figures)),
        );
        dots.push(("first", file, file.weights_only));
    }
    let points = || dots.iter().map(|(_, file, figures)| point(file, figures));
    let plot = Plot {
        x: Axis::linear(points().map(|(x, _)| x)),
        y: Axis::powers_of_ten(points().map(|(_, y)| y)),
        bottom: 420.0,
    };
    let label = |file: &EvaluatedFile| {
        (
            point(file, &file.weights_only),
            file.name.escape_debug().to_string(),
        )
    };
    let marks = html! {
        @for (class, file, figures) in &dots {
            @let divergence = significant(figures.kl_divergence.mean, 3);
            @let tooltip = format!("{}, {}: {divergence}", file.name.escape_debug(), format_bytes(file.bytes));
            (plot.dot(class, point(file, figures), &tooltip))
        }
        (plot.labels(files.iter().map(label).collect()))
    };
    html! {
        (plot::legend(&[("first", "weights alone"), ("second", "with 8-bit activations")]))
        (plot.figure(&format!("file size, {unit}"), "mean KL divergence", marks))
    }
}

fn table(table: &CardTable) -> Markup {
    html! {
        figure { table { "\n"
            tr { @for heading in &table.headings { th { (heading) } } } "\n"
            @for row in &table.rows {
                tr { @for cell in row { td { (ShownName(cell)) } } } "\n"
            }
        } } "\n"
    }
}
