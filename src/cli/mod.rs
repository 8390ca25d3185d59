//! Flags, progress and exit codes.

pub mod flags;
pub mod merge;
pub mod rank;
pub mod recipe;
pub mod tokenize;
