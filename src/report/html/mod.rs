//! Reports as single pages, without scripts or outside files. `maud` escapes all text in them.

mod calibration;
mod evaluation;
mod heat;
mod labels;
mod plot;
mod sensitivity;

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use self::calibration::{is_page_of, write_html};
pub use self::evaluation::{is_evaluation_page_of, is_plot_of, write_evaluation_html, write_plot};
use crate::foreign;

/// Tells the browser to run and fetch nothing, whatever the page holds.
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
const STYLE: &str = include_str!("page.css");
/// Bytes at the start of a page that hold its title and its marker.
const HEAD_BYTES: u64 = 16 << 10;

/// What identifies a page.
struct Page<'a> {
    title: &'a str,
    /// Such as "evaluation".
    kind: &'static str,
    /// The model's fingerprint.
    fingerprint: &'a str,
}

impl Page<'_> {
    fn write(&self, generator: &str, content: Markup, out: &mut dyn Write) -> Result<()> {
        let body = html! { h1 { (self.title) } (content) footer { "Written by " (generator) } };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(CONTENT_POLICY);
                    (visible(html! { title { (self.title) ": " (self.kind) } })) "\n"
                    (visible(self.marker())) "\n"
                    style { (PreEscaped(STYLE)) }
                }
                body { (visible(body)) }
            }
        };
        Ok(writeln!(out, "{}", page.into_string())?)
    }

    fn marker(&self) -> Markup {
        html! { meta name="lim-imatrix" content={ (self.kind) " of " (self.fingerprint) }; }
    }

    /// Whether the file is an earlier copy of this page.
    fn is_at(&self, path: &Path) -> bool {
        let start = foreign::read_start(path, HEAD_BYTES).unwrap_or_default();
        let head = String::from_utf8_lossy(&start);
        // Pages from before the marker are known by their title, which has numeric entities.
        let unescape =
            |text: String, c: char| text.replace(&format!("&#{};", c as u32), &c.to_string());
        let unescaped = "<>\"'&".chars().fold(head.to_string(), unescape);
        let old_title = format!("<title>{}: {}</title>\n<style>", self.title, self.kind);
        head.contains(CONTENT_POLICY)
            && (head.contains(&self.marker().into_string()) || unescaped.contains(&old_title))
    }
}

/// Names from a file may hold control characters, which HTML and SVG do not allow.
fn visible(markup: Markup) -> Markup {
    PreEscaped(markup.0.replace(char::is_control, "\u{fffd}"))
}
