//! Tests of the real binary, on models that they write themselves.
//!
//! Those marked `#[ignore]` need more than Rust; `.ci/run` installs it and runs them.

#[path = "../support/mod.rs"]
mod support;

mod fixtures;
mod harness;
mod llama_cpp;
