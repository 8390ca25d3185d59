//! Lines and dots between two axes.

use maud::{Markup, html};

use super::axis::Axis;
use super::svg::{self, LEFT, RIGHT, coordinate, self_closing};

const TOP: f64 = 10.0;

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

    /// The label stands to the upper right of the point, clear of its dot. Near the right edge it goes to the left.
    pub fn label(&self, point: (f64, f64), label: &str) -> Markup {
        const CHARACTER_WIDTH: f64 = 6.5;
        let (x, y) = self.place(point);
        let is_left = x + CHARACTER_WIDTH * label.chars().count() as f64 > RIGHT;
        let x = if is_left { x - 6.0 } else { x + 6.0 };
        html! {
            text class=[is_left.then_some("end")] x=(coordinate(x)) y=(coordinate(y - 3.0)) { (label) } "\n"
        }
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
