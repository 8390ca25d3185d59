//! SVG figures: their frame, their axes, and lines and dots between two axes.
//!
//! Heights are pixels, and places along the width are percentages. So a figure fits any page, and its text keeps its size.

use maud::{Markup, html};

use super::labels::Label;
use crate::report::format::{extent, significant};

/// The pixels above the data and below them, which hold the axes' titles.
pub const TOP: f64 = 28.0;
pub const AXIS_HEIGHT: f64 = 40.0;
/// The most steps along an axis whose labels fit a phone.
const STEPS: f64 = 5.0;

/// Frames a drawing. The labels of its rows lie in a margin on the left, whose width its `class` sets.
pub fn svg_figure(class: &str, label: &str, height: f64, drawing: Markup) -> Markup {
    html! {
        figure class=(class) { svg height=(coordinate(height)) role="img" aria-label=(label) { (drawing) } }
    }
}

/// A tenth of a pixel is finer than a screen shows, and more digits would only swell the page.
pub fn coordinate(value: f64) -> String {
    format!("{value:.1}")
}

pub fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

/// Points are `(x, y)` in the units of the axes.
pub struct Plot {
    pub x: Axis,
    pub y: Axis,
    pub bottom: f64,
}

impl Plot {
    pub fn figure(&self, x_title: &str, y_title: &str, marks: Markup) -> Markup {
        let drawing = self.drawing(x_title, y_title, marks);
        svg_figure(
            "plot",
            &format!("{y_title} by {x_title}"),
            self.bottom + AXIS_HEIGHT,
            drawing,
        )
    }

    /// Draws the grid and the axes' labels, and `marks` on top of them.
    pub fn drawing(&self, x_title: &str, y_title: &str, marks: Markup) -> Markup {
        html! {
            @for (value, label) in &self.y.ticks {
                @let (_, y) = self.place((0.0, *value));
                line class="grid" x2="100%" y1=(coordinate(y)) y2=(coordinate(y)) {}
                text class="end" x="-8" y=(coordinate(y + 4.0)) { (label) }
            }
            text y=(TOP - 11.0) { (y_title) }
            (self.x.labels_below(self.bottom, x_title))
            (marks)
        }
    }

    /// The class `line` draws a stroke through the points, and `band` fills their outline.
    pub fn polyline(&self, class: &str, points: impl Iterator<Item = (f64, f64)>) -> Markup {
        let mut places = String::new();
        for point in points {
            let (x, y) = self.place(point);
            places += &format!("{},{} ", coordinate(1000.0 * x), coordinate(y));
        }
        // A polyline takes no percentages, so it is stretched.
        let bottom = coordinate(self.bottom);
        html! {
            svg height=(bottom) viewBox={ "0 0 1000 " (bottom) } preserveAspectRatio="none" {
                polyline class=(class) points=(places) {}
            }
        }
    }

    pub fn dot(&self, class: &str, point: (f64, f64), tooltip: &str) -> Markup {
        let (x, y) = self.place(point);
        html! {
            circle class=(class) cx=(percent(x)) cy=(coordinate(y)) r="2.6" {
                title { (tooltip) }
            }
        }
    }

    pub fn error_bar(&self, class: &str, ends: [(f64, f64); 2]) -> Markup {
        let [(x, top), (_, bottom)] = ends.map(|end| self.place(end));
        let outline = format!("M-4 {top:.1}h8m-4 0V{bottom:.1}m-4 0h8");
        html! {
            svg class=(class) x=(percent(x)) { path class="bar" d=(outline) {} }
        }
    }

    pub fn label(&self, class: &'static str, point: (f64, f64), text: String) -> Label {
        let (x, y) = self.place(point);
        Label {
            x,
            y,
            bar: y..y,
            text,
            class,
            side: 1.0,
        }
    }

    /// Gives a point's share of the width, and its pixels from the top.
    pub fn place(&self, (x, y): (f64, f64)) -> (f64, f64) {
        let height = self.y.fraction(y) * (self.bottom - TOP);
        (self.x.fraction(x), self.bottom - height)
    }
}

/// Each entry is a colour's CSS class and its meaning.
pub fn legend(entries: &[(&str, &str)]) -> Markup {
    html! {
        p class="key" {
            @for (class, meaning) in entries {
                span { i class=(class) {} (meaning) }
            }
        }
    }
}

pub struct Axis {
    low: f64,
    high: f64,
    /// The value and the label of each tick.
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Covers the values with a few steps between round numbers.
    pub fn linear(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = extent(values);
        // Values that are all alike still need an axis of some length.
        let span = (high - low).max(high.abs() * 1e-3).max(1e-9);
        let step = round_step(span / STEPS);
        let first = (low / step).floor();
        let last = (high / step).ceil();
        let steps = ((last - first) as usize).clamp(1, 12);
        let mut ticks = vec![];
        for index in 0..=steps {
            // Adding zero turns -0 into 0.
            let value = (first + index as f64) * step + 0.0;
            ticks.push((value, significant(value, 5)));
        }
        Self {
            low: first * step,
            high: (first + steps as f64) * step,
            ticks,
        }
    }

    /// The values are base-10 logarithms. Ticks are at powers of ten, and at 2 and 5 times those if there is room.
    pub fn logarithmic(logarithms: impl Iterator<Item = f64>) -> Self {
        let (lowest, highest) = extent(logarithms);
        let digits: &[f64] = if highest - lowest < 2.5 {
            &[1.0, 2.0, 5.0]
        } else {
            &[1.0]
        };
        let step = ((highest - lowest) / 8.0).ceil().max(1.0) as usize;
        let mut values = vec![];
        for power in (lowest.floor() as i32..).step_by(step).take(10) {
            values.extend(digits.iter().map(|digit| f64::from(power) + digit.log10()));
        }
        let first = values
            .iter()
            .rposition(|&value| value <= lowest)
            .unwrap_or(0);
        let last = values.iter().position(|&value| value > highest);
        let values = &values[first..=last.unwrap_or(values.len() - 1)];
        let tick = |&value: &f64| (value, significant(10f64.powf(value), 4));
        Self {
            low: values[0],
            high: values[values.len() - 1],
            ticks: values.iter().map(tick).collect(),
        }
    }

    /// Gives each of `count` layers a slot, with its index at the centre.
    pub fn slots(count: usize) -> Self {
        let step = round_step(count as f64 / (2.0 * STEPS)).max(1.0) as usize;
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

    /// The fraction is 0 at the low end and 1 at the high end.
    pub fn fraction(&self, value: f64) -> f64 {
        (value - self.low) / (self.high - self.low)
    }

    /// Labels this as the horizontal axis of data that ends at `bottom`.
    pub fn labels_below(&self, bottom: f64, title: &str) -> Markup {
        let y = coordinate(bottom + 18.0);
        html! {
            @for (value, label) in &self.ticks {
                text class="middle" x=(percent(self.fraction(*value))) y=(y) { (label) }
            }
            text class="middle" x="50%" y=(coordinate(bottom + 33.0)) { (title) }
        }
    }
}

/// Chooses the unit for an axis of file sizes, and gives its name and its bytes.
pub fn size_unit(largest_bytes: u64) -> (&'static str, f64) {
    match largest_bytes < 2 << 30 {
        true => ("MiB", f64::from(1 << 20)),
        false => ("GiB", f64::from(1 << 30)),
    }
}

/// Returns the smallest of 1, 2 and 5 times a power of ten that reaches `least`.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|digit| digit * power)
        .find(|&step| step >= least)
        .unwrap_or(10.0 * power)
}
