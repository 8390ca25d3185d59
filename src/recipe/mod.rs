//! Chooses a type for each tensor.

mod names;

pub use names::{is_quantizable, split_name};
