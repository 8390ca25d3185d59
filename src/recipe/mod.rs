//! Chooses a type for each tensor.

mod errors;
mod knapsack;
mod label;
mod palette;
mod plan;
mod quantizable;
mod rules;
mod ties;

pub use label::nearest_label;
pub use palette::{Palette, Quantizer};
pub use plan::{Choice, Planner, Recipe, Subject};
pub use quantizable::is_quantizable;
pub use rules::{quantize_command, rules};
pub use ties::Ties;
