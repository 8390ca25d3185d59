//! Chooses a type for each tensor.

mod errors;
mod knapsack;
mod names;
mod palette;
mod plan;
mod rules;

pub use names::{is_quantizable, split_name};
pub use palette::{Palette, Quantizer};
pub use plan::{Choice, Planner, Recipe, Subject};
pub use rules::{quantize_command, rules};
