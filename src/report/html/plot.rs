//! SVG figures: their frame, their axes, and lines and dots between two axes.

use std::ops::Range;

use maud::{Markup, html};

use crate::report::format::{extent, significant};

/// The width of every figure in SVG units. The page scales it.
const WIDTH: f64 = 1000.0;
/// The edges of the data in every figure, so that layers line up down the page.
pub const LEFT: f64 = 150.0;
pub const RIGHT: f64 = 976.0;
const TOP: f64 = 10.0;
const CHARACTER_WIDTH: f64 = 6.5;
const LINE_HEIGHT: f64 = 12.0;

/// Frames a drawing, with room for a horizontal axis under `bottom`.
pub fn svg_figure(label: &str, bottom: f64, drawing: Markup) -> Markup {
    let view_box = format!("0 0 {WIDTH} {:.0}", bottom + 26.0);
    html! {
        figure { svg viewBox=(view_box) role="img" aria-label=(label) { (drawing) } }
    }
}

/// A tenth of a unit is finer than a screen shows, and more digits would only swell the page.
pub fn coordinate(value: f64) -> String {
    format!("{value:.1}")
}

/// Points are `(x, y)` in the units of the axes.
pub struct Plot {
    pub x: Axis,
    pub y: Axis,
    pub bottom: f64,
}

impl Plot {
    /// Draws the grid and the axes' labels, and `marks` on top of them.
    pub fn figure(&self, x_title: &str, y_title: &str, marks: Markup) -> Markup {
        let middle = (TOP + self.bottom) / 2.0;
        let upright = format!("translate({} {middle}) rotate(-90)", LEFT - 72.0);
        let drawing = html! {
            @for (value, label) in &self.y.ticks {
                (self.grid_line(*value, label))
            }
            text class="middle" transform=(upright) { (y_title) }
            (self.x.labels_below(self.bottom, x_title))
            (marks)
        };
        svg_figure(&format!("{y_title} by {x_title}"), self.bottom, drawing)
    }

    /// The class `line` draws a stroke through the points, and `band` fills their outline.
    pub fn polyline(&self, class: &str, points: impl Iterator<Item = (f64, f64)>) -> Markup {
        let mut places = String::new();
        for point in points {
            let (x, y) = self.place(point);
            places += &format!("{},{} ", coordinate(x), coordinate(y));
        }
        html! {
            polyline class=(class) points=(places) {}
        }
    }

    pub fn dot(&self, class: &str, point: (f64, f64), tooltip: &str) -> Markup {
        let (x, y) = self.place(point);
        html! {
            circle class=(class) cx=(coordinate(x)) cy=(coordinate(y)) r="2.6" {
                title { (tooltip) }
            }
        }
    }

    /// Puts each label to the upper right of its point, or to the left near the right edge. A label
    /// that would overlap a higher one moves below it.
    pub fn labels(&self, mut labels: Vec<((f64, f64), String)>) -> Markup {
        labels.sort_by(|(a, _), (b, _)| b.1.total_cmp(&a.1));
        let mut placed: Vec<(Range<f64>, f64)> = vec![];
        let mut drawn = vec![];
        for (point, text) in labels {
            let (x, y) = self.place(point);
            // The width is a guess, so the text is anchored at the end that is next to its point.
            let width = CHARACTER_WIDTH * text.chars().count() as f64;
            let (class, anchor, columns) = match x + width > RIGHT {
                true => (Some("end"), x - 6.0, x - 6.0 - width..x - 6.0),
                false => (None, x + 6.0, x + 6.0..x + 6.0 + width),
            };
            let mut y = y - 3.0;
            for (taken, higher) in &placed {
                if columns.start < taken.end && taken.start < columns.end {
                    y = y.max(higher + LINE_HEIGHT);
                }
            }
            placed.push((columns, y));
            drawn.push(
                html! { text class=[class] x=(coordinate(anchor)) y=(coordinate(y)) { (text) } },
            );
        }
        html! { @for label in drawn { (label) } }
    }

    fn grid_line(&self, value: f64, label: &str) -> Markup {
        let (_, y) = self.place((0.0, value));
        let line = format!("M{LEFT} {}H{RIGHT}", coordinate(y));
        html! {
            path class="grid" d=(line) {}
            text class="end" x=(LEFT - 8.0) y=(coordinate(y + 4.0)) { (label) }
        }
    }

    /// Turns a point into the figure's coordinates, where y grows downwards.
    fn place(&self, (x, y): (f64, f64)) -> (f64, f64) {
        let height = self.y.fraction(y) * (self.bottom - TOP);
        (self.x.x(x), self.bottom - height)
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
    /// Covers the values with about six steps between round numbers.
    pub fn linear(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = extent(values);
        // Values that are all alike still need an axis of some length.
        let span = (high - low).max(high.abs() * 1e-3).max(1e-9);
        let step = round_step(span / 6.0);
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

    /// A logarithmic axis with ticks at powers of ten. The values are base-10 logarithms.
    pub fn powers_of_ten(logarithms: impl Iterator<Item = f64>) -> Self {
        let (lowest, highest) = extent(logarithms);
        let low = lowest.floor();
        let high = highest.ceil().max(low + 1.0);
        let step = ((high - low) / 8.0).ceil() as usize;
        let ticks = (low as i32..=high as i32)
            .step_by(step)
            .map(|power| (power.into(), significant(10f64.powi(power), 4)))
            .collect();
        Self { low, high, ticks }
    }

    /// Gives each of `count` layers a slot, with its index at the centre.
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

    /// The fraction is 0 at the low end and 1 at the high end.
    pub fn fraction(&self, value: f64) -> f64 {
        (value - self.low) / (self.high - self.low)
    }

    pub fn x(&self, value: f64) -> f64 {
        LEFT + self.fraction(value) * (RIGHT - LEFT)
    }

    /// Labels this as the horizontal axis of data that ends at `bottom`.
    pub fn labels_below(&self, bottom: f64, title: &str) -> Markup {
        let y = coordinate(bottom + 17.0);
        html! {
            @for (value, label) in &self.ticks {
                text class="middle" x=(coordinate(self.x(*value))) y=(y) { (label) }
            }
            text class="end" x=(LEFT - 16.0) y=(y) { (title) }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_labels_that_would_overlap_are_moved() {
        let axis = || Axis::linear([0.0, 6.0].into_iter());
        let plot = Plot {
            x: axis(),
            y: axis(),
            bottom: 610.0,
        };
        let labels = [
            ((1.0, 2.99), "second"),
            ((1.0, 3.0), "first"),
            ((4.0, 3.0), "apart"),
        ];
        let drawn = plot
            .labels(labels.map(|(point, text)| (point, text.to_owned())).into())
            .into_string();
        for end in [r#"307.0">first"#, r#"319.0">second"#, r#"307.0">apart"#] {
            assert!(drawn.contains(end), "{drawn}");
        }
    }
}
