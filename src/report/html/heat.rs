//! Heat maps with one column per layer.

use std::io::{self, Write};

use super::plot::{Axis, LEFT, RIGHT, close_figure, open_figure};

/// Evenly lighter from first to last, so the order holds in both themes and without colour vision.
const RAMP: [[f64; 3]; 5] = [
    [46.0, 30.0, 92.0],
    [52.0, 88.0, 146.0],
    [36.0, 146.0, 142.0],
    [108.0, 200.0, 104.0],
    [250.0, 228.0, 62.0],
];
const KEY_SWATCHES: usize = 7;

pub struct HeatMap {
    layers: Axis,
    column_width: f64,
    row_height: f64,
    bottom: f64,
}

impl HeatMap {
    pub fn open(
        label: &str,
        layers: usize,
        rows: usize,
        row_height: f64,
        out: &mut dyn Write,
    ) -> io::Result<Self> {
        let (column_width, bottom) = (
            (RIGHT - LEFT) / layers.max(1) as f64,
            rows as f64 * row_height + 8.0,
        );
        open_figure(label, bottom, out)?;
        writeln!(out, r#"<g class="heat">"#)?;
        Ok(Self {
            layers: Axis::slots(layers),
            column_width,
            row_height,
            bottom,
        })
    }

    /// The label must be escaped already.
    pub fn label_row(&self, row: usize, label: &str, out: &mut dyn Write) -> io::Result<()> {
        let y = self.top_of(row) + self.row_height / 2.0 + 4.0;
        writeln!(
            out,
            r#"<text class="end" x="{}" y="{y:.1}">{label}</text>"#,
            LEFT - 8.0
        )
    }

    /// The tooltip must be escaped already.
    pub fn cell(
        &self,
        layer: usize,
        row: usize,
        colour: &str,
        tooltip: &str,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (x, y) = (self.layers.x(layer as f64 - 0.5), self.top_of(row));
        // Cells overlap a little, or the page would show through between them.
        let (width, height) = (self.column_width + 0.1, self.row_height + 0.1);
        writeln!(
            out,
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill="{colour}"><title>{tooltip}</title></rect>"#
        )
    }

    /// Marks a cell with a ring that is visible however small the cell is.
    pub fn ring(&self, layer: usize, row: usize, out: &mut dyn Write) -> io::Result<()> {
        let (x, y) = (
            self.layers.x(layer as f64),
            self.top_of(row) + self.row_height / 2.0,
        );
        writeln!(
            out,
            r#"<circle class="ring" cx="{x:.1}" cy="{y:.1}" r="4"/>"#
        )
    }

    pub fn close(self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "</g>")?;
        self.layers.write_below(self.bottom, "layer", out)?;
        close_figure(out)
    }

    fn top_of(&self, row: usize) -> f64 {
        8.0 + row as f64 * self.row_height
    }
}

/// The colour at this fraction of the scale. Fractions beyond it get its ends.
pub fn colour(fraction: f64) -> String {
    let position = fraction.clamp(0.0, 1.0) * (RAMP.len() - 1) as f64;
    let index = (position as usize).min(RAMP.len() - 2);
    let mix = |channel: usize| {
        let (from, to) = (RAMP[index][channel], RAMP[index + 1][channel]);
        (from + (to - from) * (position - index as f64)) as u8
    };
    format!("#{:02x}{:02x}{:02x}", mix(0), mix(1), mix(2))
}

/// A legend: `extra` colours with their meanings, then the scale, labelled by its fractions.
pub fn write_scale(
    extra: &[(&str, &str)],
    label: impl Fn(f64) -> String,
    out: &mut dyn Write,
) -> io::Result<()> {
    let fractions = (0..KEY_SWATCHES).map(|swatch| swatch as f64 / (KEY_SWATCHES - 1) as f64);
    let extra = extra
        .iter()
        .map(|&(colour, meaning)| (colour.to_owned(), meaning.to_owned()));
    write!(out, r#"<p class="key">"#)?;
    for (colour, meaning) in
        extra.chain(fractions.map(|fraction| (colour(fraction), label(fraction))))
    {
        write!(
            out,
            r#"<span><i style="color:{colour}"></i>{meaning}</span>"#
        )?;
    }
    writeln!(out, "</p>")
}
