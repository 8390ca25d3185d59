//! Lines and dots between two axes.

use maud::{Markup, html};

use super::axis::Axis;
use super::svg::{self, LEFT, RIGHT, coordinate, self_closing};

const TOP: f64 = 10.0;
const CHARACTER_WIDTH: f64 = 6.5;
const LINE_HEIGHT: f64 = 12.0;

/// Its methods take points as `(x, y)` in the units of the axes.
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
            text class="middle" transform=(upright) { (y_title) } "\n"
            (self.x.labels_below(self.bottom, x_title))
            (marks)
        };
        svg::figure(&format!("{y_title} by {x_title}"), self.bottom, drawing)
    }

    /// The class `line` draws a stroke through the points, and `band` fills their outline.
    pub fn polyline(&self, class: &str, points: impl Iterator<Item = (f64, f64)>) -> Markup {
        let mut places = String::new();
        for point in points {
            let (x, y) = self.place(point);
            places += &format!("{},{} ", coordinate(x), coordinate(y));
        }
        html! {
            (self_closing(html! { polyline class=(class) points=(places); })) "\n"
        }
    }

    pub fn dot(&self, class: &str, point: (f64, f64), tooltip: &str) -> Markup {
        let (x, y) = self.place(point);
        html! {
            circle class=(class) cx=(coordinate(x)) cy=(coordinate(y)) r="2.6" {
                title { (tooltip) }
            } "\n"
        }
    }

    /// A label stands to the upper right of its point, clear of the dot. Near the right edge it goes to the left,
    /// and if a higher label is in its way, below that one.
    pub fn labels(&self, mut labels: Vec<((f64, f64), String)>) -> Markup {
        labels.sort_by(|(a, _), (b, _)| b.1.total_cmp(&a.1));
        let mut placed: Vec<Label> = vec![];
        for (point, text) in labels {
            let mut label = Label::beside(self.place(point), text);
            for higher in &placed {
                if label.shares_columns(higher) {
                    label.y = label.y.max(higher.y + LINE_HEIGHT);
                }
            }
            placed.push(label);
        }
        html! { @for label in placed { (label.draw()) } }
    }

    fn grid_line(&self, value: f64, label: &str) -> Markup {
        let (_, y) = self.place((0.0, value));
        let line = format!("M{LEFT} {}H{RIGHT}", coordinate(y));
        html! {
            (self_closing(html! { path class="grid" d=(line); })) "\n"
            text class="end" x=(LEFT - 8.0) y=(coordinate(y + 4.0)) { (label) } "\n"
        }
    }

    /// Turns a point into the figure's coordinates, where y grows downwards.
    fn place(&self, (x, y): (f64, f64)) -> (f64, f64) {
        let height = self.y.fraction(y) * (self.bottom - TOP);
        (self.x.x(x), self.bottom - height)
    }
}

/// Each entry of the legend is a colour's class and its meaning.
pub fn legend(entries: &[(&str, &str)]) -> Markup {
    html! {
        p class="key" {
            @for (class, meaning) in entries {
                span { i class=(class) {} (meaning) }
            }
        } "\n"
    }
}

/// It has the figure's coordinates.
struct Label {
    text: String,
    left: f64,
    right: f64,
    y: f64,
    is_left_of_point: bool,
}

impl Label {
    fn beside((x, y): (f64, f64), text: String) -> Self {
        let width = CHARACTER_WIDTH * text.chars().count() as f64;
        let is_left_of_point = x + width > RIGHT;
        let left = if is_left_of_point {
            x - 6.0 - width
        } else {
            x + 6.0
        };
        Self {
            text,
            left,
            right: left + width,
            y: y - 3.0,
            is_left_of_point,
        }
    }

    fn shares_columns(&self, other: &Self) -> bool {
        self.left < other.right && other.left < self.right
    }

    /// The width is a guess, so the text is anchored at the end that is next to its point.
    fn draw(&self) -> Markup {
        let x = if self.is_left_of_point {
            self.right
        } else {
            self.left
        };
        html! {
            text class=[self.is_left_of_point.then_some("end")] x=(coordinate(x)) y=(coordinate(self.y)) { (self.text) } "\n"
        }
    }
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
