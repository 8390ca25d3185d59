//! The frame of the page, and the facts at its top.

use std::io::Write;

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::name::ShownName;
use super::{depth, experts, sensitivity};
use crate::report::schema::Report;
use crate::stats::Perplexity;

/// The browser is told to run and fetch nothing, whatever the page holds.
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

pub fn write_html(report: &Report, out: &mut dyn Write) -> Result<()> {
    Ok(out.write_all(page(report).into_string().as_bytes())?)
}

fn page(report: &Report) -> Markup {
    let title = if report.model.name.is_empty() {
        ShownName(&report.model.file)
    } else {
        ShownName(&report.model.name)
    };
    html! {
        (DOCTYPE) "\n"
        html lang="en" { "\n"
            head { "\n"
                meta charset="utf-8"; "\n"
                meta name="viewport" content="width=device-width, initial-scale=1"; "\n"
                meta http-equiv="Content-Security-Policy" content=(CONTENT_POLICY); "\n"
                title { (title) ": calibration report" } "\n"
                style { "\n" (PreEscaped(include_str!("page.css"))) } "\n"
            } "\n"
            body { "\n"
                h1 { (title) } "\n"
                (facts(report))
                @if let Some(lack) = report.incompleteness() {
                    p class="warning" { "Incomplete: " (lack) "." } "\n"
                }
                (depth::section(report))
                (sensitivity::section(report))
                (experts::section(report))
                footer { "Written by " (ShownName(&report.generator)) } "\n"
            } "\n"
        } "\n"
    }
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
    html! {
        dl { "\n"
            @for (term, value) in &facts {
                div { dt { (term) } dd { (ShownName(value)) } } "\n"
            }
        } "\n"
    }
}
