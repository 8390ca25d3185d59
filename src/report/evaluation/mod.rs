//! What `evaluate` found, in each of its formats.

mod card;
mod findings;
mod table;

pub use card::{CardTable, method};
pub use findings::{EvaluatedFile, EvaluationReport};
