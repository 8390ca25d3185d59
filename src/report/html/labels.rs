//! Finds places for the labels of a plot's points, at which they cover nothing whatever the plot's width.

use std::ops::Range;

use maud::{Markup, html};

use super::plot::{coordinate, percent};

/// The widths of the data on a phone and on the widest page, in pixels. They follow from the style sheet.
const WIDTHS: [f64; 2] = [290.0, 892.0];
/// Pixels that a character of the figures' font takes, which has a fixed width.
const CHARACTER_WIDTH: f64 = 6.7;
pub const LINE_HEIGHT: f64 = 15.0;
/// Pixels from a point to a label beside it, and to one that needs a line to it.
const NEAR: f64 = 8.0;
const FAR: f64 = 22.0;
const DOT_RADIUS: f64 = 5.0;

pub struct Label {
    /// The point's share of the plot's width.
    pub x: f64,
    /// The point's pixels from the top, and those of the ends of its error bar.
    pub y: f64,
    pub bar: Range<f64>,
    pub text: String,
    /// The CSS class of its colour.
    pub class: &'static str,
    /// 1 if it is best at the upper right of its point, and −1 at the lower left.
    pub side: f64,
}

/// A rectangle whose columns are pixels from a share of the plot's width.
struct Area {
    x: f64,
    columns: Range<f64>,
    rows: Range<f64>,
}

impl Area {
    /// Edges move in step with the width, so what holds at both extremes holds between them.
    fn columns_at_extremes(&self) -> [Range<f64>; 2] {
        WIDTHS.map(|width| self.x * width + self.columns.start..self.x * width + self.columns.end)
    }

    fn is_left_of(&self, other: &Self) -> bool {
        let mut pairs = self
            .columns_at_extremes()
            .into_iter()
            .zip(other.columns_at_extremes());
        pairs.all(|(own, other)| own.end <= other.start)
    }

    fn is_clear_of(&self, other: &Self) -> bool {
        self.rows.end <= other.rows.start
            || other.rows.end <= self.rows.start
            || self.is_left_of(other)
            || other.is_left_of(self)
    }

    fn is_within(&self, rows: &Range<f64>) -> bool {
        let [narrow, _] = self.columns_at_extremes();
        narrow.start >= 0.0
            && narrow.end <= WIDTHS[0] + 2.0 * NEAR
            && self.rows.start >= rows.start
            && self.rows.end <= rows.end
    }
}

/// Gives each label the nearest free place within `rows`. One that finds none is left out.
pub fn draw(labels: &[Label], rows: Range<f64>) -> Markup {
    let area_of_point = |label: &Label| Area {
        x: label.x,
        columns: -DOT_RADIUS..DOT_RADIUS,
        rows: label.bar.start.min(label.y - DOT_RADIUS)..label.bar.end.max(label.y + DOT_RADIUS),
    };
    let mut taken = Vec::from_iter(labels.iter().map(area_of_point));
    let mut drawn = vec![];
    for label in labels {
        let is_free =
            |area: &Area| area.is_within(&rows) && taken.iter().all(|it| it.is_clear_of(area));
        let mut offsets = offsets(label.side, rows.end - rows.start);
        if let Some(offset) = offsets.find(|&offset| is_free(&label.area(offset))) {
            taken.push(label.area(offset));
            drawn.push(label.markup(offset));
        }
    }
    html! { @for label in drawn { (label) } }
}

/// Lists the pixels from a point to the nearer end of its label's middle line, the best first.
fn offsets(side: f64, height: f64) -> impl Iterator<Item = (f64, f64)> {
    /// Steps by which a place on the wrong side, above or below, counts as further away.
    const WRONG_SIDE: usize = 4;
    let step = LINE_HEIGHT / 2.0;
    let at = move |steps: usize, upwards: f64| {
        let x = side * if steps == 1 { NEAR } else { FAR };
        let y = -upwards * steps as f64 * step;
        [(x, y), (-x, y)]
    };
    (1..=(height / step) as usize + WRONG_SIDE).flat_map(move |steps| {
        let wrong = (steps > WRONG_SIDE).then(|| at(steps - WRONG_SIDE, -side));
        at(steps, side)
            .into_iter()
            .chain(wrong.into_iter().flatten())
    })
}

impl Label {
    fn area(&self, (x, y): (f64, f64)) -> Area {
        // Characters of other scripts can be twice as wide.
        let cells: usize = self
            .text
            .chars()
            .map(|c| 2 - usize::from(c.is_ascii()))
            .sum();
        let far_end = x + x.signum() * (CHARACTER_WIDTH * cells as f64 + 2.0);
        let top = self.y + y - LINE_HEIGHT / 2.0;
        Area {
            x: self.x,
            columns: x.min(far_end)..x.max(far_end),
            rows: top..top + LINE_HEIGHT,
        }
    }

    fn markup(&self, (x, y): (f64, f64)) -> Markup {
        html! {
            svg class=(self.class) x=(percent(self.x)) y=(coordinate(self.y)) {
                @if x.abs() > NEAR {
                    line class="leader" x2=(x - 2.0 * x.signum()) y2=(y) {}
                }
                text.label.end[x < 0.0] x=(x) y=(y + 4.0) { (self.text) }
            }
        }
    }
}

/// Cuts out the middle of a text that has more than `most` characters.
pub fn shortened(text: &str, most: usize) -> String {
    let characters = Vec::from_iter(text.chars());
    if characters.len() <= most {
        return text.into();
    }
    let (start, end) = (most / 3, characters.len() + 1 + most / 3 - most);
    [&characters[..start], &['…'], &characters[end..]]
        .concat()
        .into_iter()
        .collect()
}
