//! ik_llama.cpp's own types whose rows are stored one after the other.
//!
//! A decoder that takes a `unit` belongs to a type that stores this factor once, before each row.

pub mod k_quants;
pub mod levels;
pub mod simple;
pub mod trellis;
