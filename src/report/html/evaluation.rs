//! The page of `evaluate`, and its plot of measured divergence against size.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use maud::{Markup, PreEscaped, html};

use super::labels::{self, LINE_HEIGHT, shortened};
use super::plot::{self, Axis, Plot, size_unit};
use super::{Page, STYLE, visible};
use crate::foreign;
use crate::recipe::model_stem;
use crate::report::evaluation::{EvaluatedFile, EvaluationReport, Table};
use crate::report::format::{extent, significant};
use crate::units::format_bytes;

const TITLE: &str = "KL divergence against file size";
/// A logarithmic axis has no place for zero, so divergences are drawn within these.
const DRAWN_DIVERGENCES: (f64, f64) = (1e-6, 1e3);
/// A longer label would not fit beside a point in the middle of a phone's plot.
const LABEL_CHARACTERS: usize = 18;
/// The image's own width, which is near to a phone's, and the margins beside its data.
const IMAGE_WIDTH: f64 = 420.0;
const IMAGE_MARGINS: (f64, f64) = (60.0, 24.0);

pub fn write_evaluation_html(report: &EvaluationReport, out: &mut dyn Write) -> Result<()> {
    let (height, drawing) = size_plot(report);
    let content = html! {
        (table("short", &report.short_table(None)))
        p { (report.method()) }
        @for caveat in report.caveats() { p class="warning" { (caveat) } }
        (plot::svg_figure("plot", TITLE, height, drawing))
        details {
            summary { "All figures" }
            @for (index, (caption, cells)) in report.further_tables().iter().enumerate() {
                p { (caption) }
                (table(if index == 0 { "full" } else { "short" }, cells))
            }
        }
    };
    page_of(&report.model_name, report.base()).write(&report.generator, content, out)
}

/// Whether the file is the page of an evaluation against this base. The earliest pages have its name as their title.
pub fn is_evaluation_page_of(path: &Path, base: &EvaluatedFile) -> bool {
    page_of(&base.name, base).is_at(path)
}

fn page_of<'a>(title: &'a str, base: &'a EvaluatedFile) -> Page<'a> {
    Page {
        title,
        kind: "evaluation",
        fingerprint: &base.fingerprint,
    }
}

/// Writes the plot as an image. It has its own background, since a site's theme need not be the browser's.
pub fn write_plot(report: &EvaluationReport, out: &mut dyn Write) -> Result<()> {
    let (height, drawing) = size_plot(report);
    let (left, right) = IMAGE_MARGINS;
    let height = height + 12.0;
    let view_box = format!("0 0 {IMAGE_WIDTH} {height}");
    let image = html! {
        svg xmlns="http://www.w3.org/2000/svg" viewBox=(view_box) width=(1.25 * IMAGE_WIDTH) height=(1.25 * height) {
            (visible(plot_marker(&report.base().fingerprint)))
            title { (TITLE) }
            style { (PreEscaped(STYLE)) }
            rect class="ground" width="100%" height="100%" rx="6" {}
            svg x=(left) y="6" width=(IMAGE_WIDTH - left - right) { (visible(drawing)) }
        }
    };
    Ok(writeln!(out, "{}", image.into_string())?)
}

/// Whether the file is the plot of an evaluation against the base of this fingerprint.
pub fn is_plot_of(path: &Path, fingerprint: &str) -> bool {
    let start = foreign::read_start(path, 1024).unwrap_or_default();
    String::from_utf8_lossy(&start).contains(&plot_marker(fingerprint).into_string())
}

fn plot_marker(fingerprint: &str) -> Markup {
    html! { metadata { "lim-imatrix: evaluation of " (fingerprint) } }
}

fn table(class: &str, table: &Table) -> Markup {
    html! {
        div class=(class) {
            table {
                tr { @for heading in &table.headings { th { (heading) } } }
                @for row in &table.rows {
                    tr { @for cell in row { td { (cell) } } }
                }
            }
        }
    }
}

/// Gives the height and the drawing.
fn size_plot(report: &EvaluationReport) -> (f64, Markup) {
    let files = report.by_size();
    let (unit, unit_bytes) = size_unit(files.last().map_or(0, |file| file.bytes));
    let point = |file: &EvaluatedFile, errors: f64| {
        let measured = file.weights_only.figures.kl_divergence;
        let (least, most) = DRAWN_DIVERGENCES;
        let divergence = (measured.mean + errors * measured.standard_error).clamp(least, most);
        (file.bytes as f64 / unit_bytes, divergence.log10())
    };
    let bar = |file: &EvaluatedFile| [point(file, 1.0), point(file, -1.0)];
    let ends = || files.iter().flat_map(|file| bar(file));
    // The margins keep the outermost points off the frame, with room for their labels.
    let (smallest, largest) = extent(ends().map(|(x, _)| x));
    let margin = (largest - smallest).max(largest / 10.0) / 8.0;
    let plot = Plot {
        x: Axis::linear([(smallest - margin).max(0.0), largest + margin].into_iter()),
        y: Axis::logarithmic(ends().flat_map(|(_, y)| [y - 0.03, y + 0.03])),
        bottom: (2.0 * LINE_HEIGHT * files.len() as f64).max(300.0),
    };

    let class_of = |is_reference: bool| if is_reference { "second" } else { "first" };
    let mut labels = vec![];
    for (file, text) in files.iter().zip(short_names(&files)) {
        let mut label = plot.label(class_of(file.is_reference), point(file, 0.0), text);
        let [top, bottom] = bar(file).map(|end| plot.place(end).1);
        label.bar = top..bottom;
        // Better files lie below the others, so the two lines' labels face away from each other.
        label.side = if file.is_reference || !report.has_references() {
            1.0
        } else {
            -1.0
        };
        labels.push(label);
    }
    let key_y = plot.bottom + plot::AXIS_HEIGHT + 10.0;
    let marks = html! {
        @for is_reference in [true, false] {
            @let own = files.iter().filter(|file| file.is_reference == is_reference);
            (plot.polyline(&format!("line {}", class_of(is_reference)), own.map(|file| point(file, 0.0))))
        }
        @for file in &files {
            @let class = class_of(file.is_reference);
            @let divergence = significant(file.weights_only.figures.kl_divergence.mean, 3);
            @let tooltip = format!("{}, {}: {divergence}", file.name, format_bytes(file.bytes));
            (plot.error_bar(class, bar(file)))
            (plot.dot(class, point(file, 0.0), &tooltip))
        }
        (labels::draw(&labels, plot::TOP..plot.bottom))
        @if report.has_references() {
            text class="first label end" x="46%" y=(key_y) { "● these files" }
            text class="second label" x="54%" y=(key_y) { "● references" }
        }
    };
    let drawing = plot.drawing(&format!("file size, {unit}"), "mean KL divergence", marks);
    (key_y + 6.0, drawing)
}

/// Leaves out the leading words that all files' names share, which are the model's.
fn short_names(files: &[&EvaluatedFile]) -> Vec<String> {
    fn folder_and_stem<'a>(file: &&'a EvaluatedFile) -> (&'a str, &'a str) {
        let start = file.name.rfind('/').map_or(0, |slash| slash + 1);
        (&file.name[..start], model_stem(&file.name[start..]))
    }
    let names = Vec::from_iter(files.iter().map(folder_and_stem));
    let (_, first) = names[0];
    let is_shared = |&len: &usize| {
        let mut stems = names.iter().map(|(_, stem)| stem);
        stems.all(|stem| stem.len() > len && stem.starts_with(&first[..len]))
    };
    let mut word_ends = first.rmatch_indices('-').map(|(place, _)| place + 1);
    let shared = word_ends.find(is_shared).unwrap_or(0);
    let short = |(folder, stem): &(&str, &str)| format!("{folder}{}", &stem[shared..]);
    names
        .iter()
        .map(|name| shortened(&short(name), LABEL_CHARACTERS))
        .collect()
}
