//! The page of a calibration, and the facts at its top.

use std::io::Write;

use anyhow::Result;
use maud::{Markup, html};

use super::name::ShownName;
use super::{depth, experts, frame, sensitivity};
use crate::report::schema::Report;
use crate::stats::Perplexity;

pub fn write_html(report: &Report, out: &mut dyn Write) -> Result<()> {
    Ok(out.write_all(page(report).into_string().as_bytes())?)
}

fn page(report: &Report) -> Markup {
    let title = if report.model.name.is_empty() {
        ShownName(&report.model.file)
    } else {
        ShownName(&report.model.name)
    };
    let content = html! {
        (facts(report))
        @if let Some(lack) = report.incompleteness() {
            p class="warning" { "Incomplete: " (lack) "." } "\n"
        }
        (depth::section(report))
        (sensitivity::section(report))
        (experts::section(report))
    };
    frame::page(&title, "calibration report", &report.generator, content)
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
