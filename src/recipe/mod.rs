//! Chooses a type for each tensor.

mod errors;
mod knapsack;
mod label;
mod menu;
mod palette;
mod pins;
mod plan;
mod rules;
mod stakes;
mod subject;
mod ties;

pub use label::nearest_label;
pub use palette::{Palette, Quantizer};
pub use pins::{Pin, TypePolicy};
pub use plan::{Planner, Recipe};
pub use rules::{QuantizeCommand, model_stem, rules, shell_path};
pub use stakes::{measured_stakes, ranked_stakes};
pub use subject::{Subject, TypeChoice};
pub use ties::Ties;
