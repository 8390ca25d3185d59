//! Heat maps with one column per layer.

use maud::{Markup, Render, html};

use super::labels::shortened;
use super::plot::{AXIS_HEIGHT, Axis, coordinate, percent, svg_figure};

/// RGB stops of rising lightness, so that their order shows in both themes and in greyscale.
const RAMP: [[f64; 3]; 5] = [
    [46.0, 30.0, 92.0],
    [52.0, 88.0, 146.0],
    [36.0, 146.0, 142.0],
    [108.0, 200.0, 104.0],
    [250.0, 228.0, 62.0],
];
const LEGEND_SWATCHES: usize = 7;
/// The most that fit the margin.
const LABEL_CHARACTERS: usize = 18;

pub struct HeatMap {
    layers: Axis,
    rows: usize,
    /// A share of the whole width.
    column_width: f64,
    row_height: f64,
}

impl HeatMap {
    pub fn new(layers: usize, rows: usize, row_height: f64) -> Self {
        Self {
            layers: Axis::slots(layers),
            rows,
            column_width: 1.0 / layers.max(1) as f64,
            row_height,
        }
    }

    /// Frames the cells and the labels of their rows, and numbers the layers below them.
    pub fn figure(&self, label: &str, cells: Markup) -> Markup {
        let bottom = self.top_of(self.rows);
        let drawing = html! {
            g class="heat" { (cells) }
            (self.layers.labels_below(bottom, "layer"))
        };
        svg_figure("map", label, bottom + AXIS_HEIGHT, drawing)
    }

    pub fn row_label(&self, row: usize, label: &str) -> Markup {
        let y = self.middle_of(row) + 4.0;
        html! {
            text class="end" x="-8" y=(coordinate(y)) { (shortened(label, LABEL_CHARACTERS)) }
        }
    }

    pub fn cell(&self, layer: usize, row: usize, colour: &str, tooltip: impl Render) -> Markup {
        let x = percent(self.layers.fraction(layer as f64 - 0.5));
        let y = coordinate(self.top_of(row));
        // Cells overlap a little, or the page would show through between them.
        let width = percent(self.column_width + 0.0002);
        let height = coordinate(self.row_height + 0.1);
        html! {
            rect x=(x) y=(y) width=(width) height=(height) fill=(colour) { title { (tooltip) } }
        }
    }

    /// Marks a cell with a ring that is visible however small the cell is.
    pub fn ring(&self, layer: usize, row: usize) -> Markup {
        let x = percent(self.layers.fraction(layer as f64));
        let y = coordinate(self.middle_of(row));
        html! {
            circle class="ring" cx=(x) cy=(y) r="4" {}
        }
    }

    fn top_of(&self, row: usize) -> f64 {
        8.0 + row as f64 * self.row_height
    }

    fn middle_of(&self, row: usize) -> f64 {
        self.top_of(row) + self.row_height / 2.0
    }
}

/// Mixes the colour at this fraction of the scale. Fractions beyond it get its ends.
pub fn colour(fraction: f64) -> String {
    let position = fraction.clamp(0.0, 1.0) * (RAMP.len() - 1) as f64;
    let index = (position as usize).min(RAMP.len() - 2);
    let mix = |channel: usize| {
        let from = RAMP[index][channel];
        let to = RAMP[index + 1][channel];
        (from + (to - from) * (position - index as f64)) as u8
    };
    format!("#{:02x}{:02x}{:02x}", mix(0), mix(1), mix(2))
}

/// Shows the `extra` colours with their meanings, and then the scale, labelled by its fractions.
pub fn legend(extra: &[(&str, &str)], label: impl Fn(f64) -> String) -> Markup {
    html! {
        p class="key" {
            @for (colour, meaning) in extra {
                (swatch(colour, meaning))
            }
            @for index in 0..LEGEND_SWATCHES {
                @let fraction = index as f64 / (LEGEND_SWATCHES - 1) as f64;
                (swatch(&colour(fraction), &label(fraction)))
            }
        }
    }
}

fn swatch(colour: &str, meaning: &str) -> Markup {
    html! {
        span { i style={ "color:" (colour) } {} (meaning) }
    }
}
