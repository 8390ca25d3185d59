//! The page of a calibration, and the facts at its top.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use maud::{Markup, html};

use super::frame::PageSubject;
use super::name::ShownName;
use super::{depth, experts, frame, sensitivity};
use crate::report::schema::{ModelSummary, Report};
use crate::stats::Perplexity;

pub fn write_html(report: &Report, out: &mut dyn Write) -> Result<()> {
    Ok(out.write_all(page(report).into_string().as_bytes())?)
}

/// Whether the file is the page of a calibration of this model.
pub fn is_page_of(path: &Path, model: &ModelSummary) -> bool {
    subject(model).has_page_at(path)
}

fn subject(model: &ModelSummary) -> PageSubject<'_> {
    let title = if model.name.is_empty() {
        &model.file
    } else {
        &model.name
    };
    PageSubject {
        title: ShownName(title),
        kind: "calibration report",
        fingerprint: &model.fingerprint,
    }
}

fn page(report: &Report) -> Markup {
    let content = html! {
        (facts(report))
        @if let Some(lack) = report.incompleteness() {
            p class="warning" { "Incomplete: " (lack) "." } "\n"
        }
        (depth::section(report))
        (sensitivity::section(report))
        (experts::section(report))
    };
    frame::page(&subject(&report.model), &report.generator, content)
}

fn facts(report: &Report) -> Markup {
    let job = &report.calibration;
    let architecture = &report.model.architecture;
    let layers = report.layers.len();
    let mut facts = vec![
        ("File", report.model.file.clone()),
        ("Architecture", format!("{architecture}, {layers} layers")),
        ("Text", job.texts.join(", ")),
        ("Tokens", format!("{} in {} chunks", job.tokens, job.chunks)),
    ];
    if let Some(loss) = &report.loss {
        let perplexity = Perplexity::from_loss(loss);
        let value = format!("{:.4} ± {:.4}", perplexity.value, perplexity.standard_error);
        facts.push(("Perplexity", value));
    }
    frame::facts(&facts)
}
