//! What all figures share: their columns, their frame, and the way SVG is spelled.

use maud::{Markup, PreEscaped, html};

/// Every figure is drawn this wide and scaled to the page.
const WIDTH: f64 = 1000.0;
/// The data of all figures spans the same columns, so that layers line up down the page.
pub const LEFT: f64 = 150.0;
pub const RIGHT: f64 = 976.0;

/// Frames a drawing, with room for a horizontal axis under `bottom`.
pub fn figure(label: &str, bottom: f64, drawing: Markup) -> Markup {
    let view_box = format!("0 0 {WIDTH} {:.0}", bottom + 26.0);
    html! {
        figure { svg viewBox=(view_box) role="img" aria-label=(label) { "\n" (drawing) } } "\n"
    }
}

/// A tenth of a unit is finer than a screen shows, and more digits would only swell the page.
pub fn coordinate(value: f64) -> String {
    format!("{value:.1}")
}

/// Ends a lone tag with `/>`. SVG needs that, and `maud` writes only HTML's `>`.
pub fn self_closing(tag: Markup) -> Markup {
    let mut tag = tag.into_string();
    tag.insert(tag.len() - 1, '/');
    PreEscaped(tag)
}
