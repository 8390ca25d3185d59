//! Quantized copies of a base: how they are bound, where their tensors are in the base, and whether they really are
//! copies of it.

pub mod binding;
pub mod errors;
pub mod pairs;
