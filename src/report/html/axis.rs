//! Axes, and the round numbers that label them.

use maud::{Markup, html};

use super::svg::{LEFT, RIGHT, coordinate};
use crate::report::number::significant;

pub struct Axis {
    low: f64,
    high: f64,
    /// Each tick is a value and its label.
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

    /// Covers values that are base-10 logarithms with whole powers of ten.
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
                text class="middle" x=(coordinate(self.x(*value))) y=(y) { (label) } "\n"
            }
            text class="end" x=(LEFT - 16.0) y=(y) { (title) } "\n"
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

/// Returns the lowest and the highest value, or zeros if there is none.
pub fn extent(mut values: impl Iterator<Item = f64>) -> (f64, f64) {
    let mut low = values.next().unwrap_or(0.0);
    let mut high = low;
    for value in values {
        low = low.min(value);
        high = high.max(value);
    }
    (low, high)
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
