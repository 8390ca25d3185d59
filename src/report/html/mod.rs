//! The report as one page, without scripts or outside files.

mod depth;
mod experts;
mod heat;
mod plot;
mod sensitivity;

use std::fmt::{self, Display};
use std::io::Write;

use anyhow::Result;

use super::Report;
use crate::stats::Perplexity;

pub fn write_html(report: &Report, out: &mut dyn Write) -> Result<()> {
    let model = &report.model;
    let title = Escaped(if model.name.is_empty() {
        &model.file
    } else {
        &model.name
    });
    writeln!(
        out,
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}: calibration report</title>\n<style>\n{}</style>\n</head>\n<body>\n<h1>{title}</h1>",
        include_str!("page.css")
    )?;
    write_facts(report, out)?;
    depth::write(report, out)?;
    sensitivity::write(report, out)?;
    experts::write(report, out)?;
    writeln!(
        out,
        "<footer>Written by {}</footer>\n</body>\n</html>",
        Escaped(&report.generator)
    )?;
    Ok(())
}

fn write_facts(report: &Report, out: &mut dyn Write) -> Result<()> {
    let job = &report.calibration;
    let mut facts = vec![
        ("File", report.model.file.clone()),
        (
            "Architecture",
            format!(
                "{}, {} layers",
                report.model.architecture,
                report.layers.len()
            ),
        ),
        ("Text", job.texts.join(", ")),
        ("Tokens", format!("{} in {} chunks", job.tokens, job.chunks)),
    ];
    if let Some(Perplexity {
        value,
        standard_error,
    }) = report.loss.as_ref().map(Perplexity::from_loss)
    {
        facts.push(("Perplexity", format!("{value:.4} ± {standard_error:.4}")));
    }
    writeln!(out, "<dl>")?;
    for (term, value) in facts {
        writeln!(
            out,
            "<div><dt>{term}</dt><dd>{}</dd></div>",
            Escaped(&value)
        )?;
    }
    writeln!(out, "</dl>")?;
    if let Some(warning) = report.incompleteness() {
        writeln!(out, "<p class=\"warning\">Incomplete: {warning}.</p>")?;
    }
    Ok(())
}

/// Text that stays text, in an element or in an attribute.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '<' | '>' | '&' | '"' | '\'' => write!(out, "&#{};", u32::from(c)),
            _ if c.is_control() => out.write_str("\u{FFFD}"),
            _ => write!(out, "{c}"),
        })
    }
}
