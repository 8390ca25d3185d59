//! Axes and lines in SVG.

use std::io::{self, Write};

use crate::report::number::significant;

/// Every figure is drawn this wide and scaled to the page.
pub const WIDTH: f64 = 1000.0;
/// The data of all figures spans the same columns, so that layers line up down the page.
pub const LEFT: f64 = 150.0;
pub const RIGHT: f64 = 976.0;
const TOP: f64 = 10.0;

/// A range of values, and the ones to label.
pub struct Axis {
    low: f64,
    high: f64,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Covers the values with round numbers.
    pub fn linear(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = extent(values);
        let step = round_step((high - low).max(high.abs() * 1e-3).max(1e-9) / 6.0);
        let (first, last) = ((low / step).floor(), (high / step).ceil());
        let steps = ((last - first) as usize).clamp(1, 12);
        let ticks = (0..=steps).map(|index| (first + index as f64) * step + 0.0);
        let ticks = ticks.map(|value| (value, significant(value, 5))).collect();
        Self {
            low: first * step,
            high: (first + steps as f64) * step,
            ticks,
        }
    }

    /// For values that are base-10 logarithms: covers them with whole powers of ten.
    pub fn powers_of_ten(logarithms: impl Iterator<Item = f64>) -> Self {
        let (low, high) = extent(logarithms);
        let (low, high) = (low.floor(), high.ceil().max(low.floor() + 1.0));
        let powers = (low as i32..=high as i32).step_by(((high - low) / 8.0).ceil() as usize);
        let ticks = powers
            .map(|power| (power.into(), significant(10f64.powi(power), 4)))
            .collect();
        Self { low, high, ticks }
    }

    /// One slot per layer or expert.
    pub fn slots(count: usize) -> Self {
        let step = round_step(count as f64 / 32.0).max(1.0) as usize;
        let ticks = (0..count)
            .step_by(step)
            .map(|index| (index as f64, index.to_string()))
            .collect();
        Self {
            low: -0.5,
            high: count.max(1) as f64 - 0.5,
            ticks,
        }
    }

    /// From 0 at the low end to 1 at the high end.
    pub fn fraction(&self, value: f64) -> f64 {
        (value - self.low) / (self.high - self.low)
    }

    pub fn x(&self, value: f64) -> f64 {
        LEFT + self.fraction(value) * (RIGHT - LEFT)
    }

    /// Labels this as the horizontal axis of data that ends at `bottom`.
    pub fn write_below(&self, bottom: f64, title: &str, out: &mut dyn Write) -> io::Result<()> {
        let y = bottom + 17.0;
        for (value, label) in &self.ticks {
            writeln!(
                out,
                r#"<text class="middle" x="{:.1}" y="{y:.1}">{label}</text>"#,
                self.x(*value)
            )?;
        }
        writeln!(
            out,
            r#"<text class="end" x="{}" y="{y:.1}">{title}</text>"#,
            LEFT - 16.0
        )
    }
}

/// The lowest and the highest value, or zeros if there is none.
pub fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values
        .map(|value| (value, value))
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        .unwrap_or_default()
}

/// The smallest of 1, 2 and 5 times a power of ten that reaches `least`.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|digit| digit * power)
        .find(|&step| step >= least)
        .unwrap_or(10.0 * power)
}

/// Starts a figure with room for a horizontal axis under `bottom`.
pub fn open_figure(label: &str, bottom: f64, out: &mut dyn Write) -> io::Result<()> {
    let height = bottom + 26.0;
    writeln!(
        out,
        r#"<figure><svg viewBox="0 0 {WIDTH} {height:.0}" role="img" aria-label="{label}">"#
    )
}

pub fn close_figure(out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "</svg></figure>")
}

/// A legend. Each entry is a colour's class and its meaning.
pub fn write_key(entries: &[(&str, &str)], out: &mut dyn Write) -> io::Result<()> {
    write!(out, r#"<p class="key">"#)?;
    for (class, meaning) in entries {
        write!(out, r#"<span><i class="{class}"></i>{meaning}</span>"#)?;
    }
    writeln!(out, "</p>")
}

pub struct Plot {
    pub x: Axis,
    pub y: Axis,
    pub bottom: f64,
}

impl Plot {
    /// Starts the figure and draws its grid.
    pub fn open(&self, x_title: &str, y_title: &str, out: &mut dyn Write) -> io::Result<()> {
        open_figure(&format!("{y_title} by {x_title}"), self.bottom, out)?;
        for (value, label) in &self.y.ticks {
            let (_, y) = self.place((0.0, *value));
            writeln!(out, r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#)?;
            writeln!(
                out,
                r#"<text class="end" x="{}" y="{:.1}">{label}</text>"#,
                LEFT - 8.0,
                y + 4.0
            )?;
        }
        let (x, y) = (LEFT - 72.0, (TOP + self.bottom) / 2.0);
        writeln!(
            out,
            r#"<text class="middle" transform="translate({x} {y}) rotate(-90)">{y_title}</text>"#
        )?;
        self.x.write_below(self.bottom, x_title, out)
    }

    pub fn place(&self, (x, y): (f64, f64)) -> (f64, f64) {
        (
            self.x.x(x),
            self.bottom - self.y.fraction(y) * (self.bottom - TOP),
        )
    }

    /// The class `line` draws a stroke through the points, and `band` fills their outline.
    pub fn polyline(
        &self,
        class: &str,
        points: impl Iterator<Item = (f64, f64)>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        write!(out, r#"<polyline class="{class}" points=""#)?;
        points
            .map(|point| self.place(point))
            .try_for_each(|(x, y)| write!(out, "{x:.1},{y:.1} "))?;
        writeln!(out, r#""/>"#)
    }

    pub fn dot(
        &self,
        class: &str,
        point: (f64, f64),
        tooltip: &str,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let (x, y) = self.place(point);
        writeln!(
            out,
            r#"<circle class="{class}" cx="{x:.1}" cy="{y:.1}" r="2.6"><title>{tooltip}</title></circle>"#
        )
    }
}
